"""A GAN on a ring of eight Gaussians, in manual mode."""

from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import Optimizer, OptimizerConfig, create_optimizer

Players = dict[str, eqx.nn.MLP]
Points = Float[Array, "rows 2"]
Schedule = Callable[[int], float]

_ANGLES = np.arange(8) * np.pi / 4
MODES = 2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)  # The Gaussians' centres.
SPREAD = 0.1  # Their standard deviation.
LATENT = 8  # The size of the noise that the generator turns into a point.
PACK = 4  # The critic judges this many points at once, so it sees a lack of variety.
BATCHES_PER_EPOCH = 100
DRAWN_POINTS = 2000


def sample(generator: eqx.nn.MLP, rows: int, key: PRNGKeyArray) -> Points:
    """Fake points."""
    return jax.vmap(generator)(jax.random.normal(key, (rows, LATENT)))


class GAN(sx.Experiment):
    """Two players with their own rates. The critic sees points through noise that fades out."""

    width: sx.GraphConst[int] = 64
    critic_steps: sx.GraphConst[int] = 3
    """Updates of the critic for each of the generator."""
    noise: sx.Device[float] = 0.3
    generator_rate: float = 2e-3
    critic_rate: float = 4e-3
    batch_size: int = 256
    max_steps: int = 4000
    picture: Path = Path("gan.png")
    """Where the samples are drawn."""

    def build_model(self, key: PRNGKeyArray) -> Players:
        keys = jax.random.split(key)
        return {
            "generator": eqx.nn.MLP(LATENT, 2, self.width, depth=2, key=keys[0]),
            "critic": eqx.nn.MLP(2 * PACK, "scalar", self.width, depth=2, key=keys[1]),
        }

    def optimizers(self, model: Players) -> dict[str, Optimizer]:
        rates = {"generator": self.generator_rate, "critic": self.critic_rate}
        return {
            name: create_optimizer(model[name], OptimizerConfig(learning_rate=rate, b1=0.5))
            for name, rate in rates.items()
        }

    def schedules(self) -> dict[str, object]:
        def generator_rate(total: int) -> Schedule:
            return sx.one_cycle(total, self.generator_rate, pct_start=0.1)

        def critic_rate(total: int) -> Schedule:
            return lambda t: self.critic_rate * (1 - 0.9 * t / total)

        def noise(total: int) -> Schedule:
            return lambda t: self.noise * max(0, 1 - 2 * t / total)  # It is gone halfway.

        return {
            "noise": noise,
            "opt": {
                "generator": {"learning_rate": generator_rate},
                "critic": {"learning_rate": critic_rate},
            },
        }

    def scores(self, critic: eqx.nn.MLP, points: Points, key: PRNGKeyArray) -> Array:
        """For each pack of points, the critic's logit that they are real."""
        noisy = points + self.noise * jax.random.normal(key, points.shape)
        return jax.vmap(critic)(noisy.reshape(-1, 2 * PACK))

    def critic_loss(
        self, critic: eqx.nn.MLP, generator: eqx.nn.MLP, real: Points, key: PRNGKeyArray
    ) -> Array:
        """Low where the critic tells real points from fake ones."""
        real_key, sample_key, fake_key = jax.random.split(key, 3)
        on_real = self.scores(critic, real, real_key)
        on_fake = self.scores(critic, sample(generator, len(real), sample_key), fake_key)
        return (jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake)).mean()

    def generator_loss(
        self, generator: eqx.nn.MLP, critic: eqx.nn.MLP, rows: int, key: PRNGKeyArray
    ) -> Array:
        """Low where the critic takes fake points for real."""
        sample_key, fake_key = jax.random.split(key)
        on_fake = self.scores(critic, sample(generator, rows, sample_key), fake_key)
        return jax.nn.softplus(-on_fake).mean()

    def train_step(
        self, model: Players, optimizers: dict[str, Optimizer], batch: Points, *, key: PRNGKeyArray
    ) -> sx.Step:
        model = dict(model)  # Copies, which `update` changes.
        optimizers = dict(optimizers)
        losses = {}

        def update(name: str, loss: Callable[..., Array], *arguments: object) -> None:
            losses[name], grads = eqx.filter_value_and_grad(loss)(model[name], *arguments)
            model[name], optimizers[name] = optimizers[name].update(model[name], grads)

        reals = batch.reshape(self.critic_steps, -1, 2)
        *critic_keys, generator_key = jax.random.split(key, self.critic_steps + 1)
        for real, critic_key in zip(reals, critic_keys, strict=True):
            update("critic", self.critic_loss, model["generator"], real, critic_key)
        update("generator", self.generator_loss, model["critic"], reals.shape[1], generator_key)
        return sx.Step(model, optimizers, losses["generator"], terms=losses)


def mixture(rows: int) -> np.ndarray:
    """Real points, the same at each call."""
    rng = np.random.default_rng(0)
    return rng.normal(MODES[rng.integers(len(MODES), size=rows)], SPREAD).astype(np.float32)


def data(experiment: GAN) -> sx.ArrayLoader:
    """Each batch holds the real points of all the critic's updates in one step."""
    if experiment.batch_size % PACK:
        raise sx.SetupError(f"batch_size must be a multiple of {PACK}.")
    rows = experiment.critic_steps * experiment.batch_size
    return sx.ArrayLoader(mixture(BATCHES_PER_EPOCH * rows), rows, shuffle=True)


def draw(run: sx.Run) -> None:
    """Saves a picture of real and generated points, side by side."""
    from matplotlib.figure import Figure  # Slow to import, and not needed for --help.

    generated = sample(run.model["generator"], DRAWN_POINTS, jax.random.key(0))
    clouds = {"data": mixture(DRAWN_POINTS), f"generator at step {run.step:,}": generated}
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    for i, (title, points) in enumerate(clouds.items(), start=1):
        axes = figure.add_subplot(1, 2, i, title=title, xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
        axes.scatter(*np.transpose(points), s=4, color=f"C{i - 1}", alpha=0.4, linewidths=0)
    run.experiment.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(run.experiment.picture, dpi=120)
    print(f"\nSamples are drawn in {run.experiment.picture}.")


if __name__ == "__main__":
    draw(sx.cli(GAN, data))
