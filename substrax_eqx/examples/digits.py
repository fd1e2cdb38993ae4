"""Classifies scikit-learn's 8x8 digits, which need no download."""

from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import EXCLUDE_BIAS_AND_NORM_SCALE, OptimizerConfig

Batch = dict[str, Array]
Schedule = Callable[[int], float]  # From the step, which counts from 1, to a value.

PIXELS = 8 * 8
CLASSES = 10
BRIGHTEST = 16
HELD_OUT = 360  # A fifth of the digits.


class Digits(sx.Experiment):
    """An MLP on 8x8 digits, with a one-cycle rate and label smoothing that fades out."""

    width: sx.GraphConst[int] = 128  # A GraphConst shapes the compiled program.
    smoothing: sx.Device[float] = 0.1  # A Device field can change at each step, without a compile.
    learning_rate: float = 1e-2  # An unmarked field stays on the host.
    batch_size: int = 32
    max_epochs: int = 30

    def build_model(self, key: PRNGKeyArray) -> eqx.nn.MLP:
        return eqx.nn.MLP(PIXELS, CLASSES, self.width, depth=2, key=key)

    def forward(self, model: eqx.nn.MLP, batch: Batch) -> Array:
        return jax.vmap(model)(batch["x"])

    def loss(self, model: eqx.nn.MLP, batch: Batch) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(batch["y"], CLASSES), self.smoothing)
        return optax.softmax_cross_entropy(self.forward(model, batch), targets).mean()

    def metrics(self, model: eqx.nn.MLP, batch: Batch) -> dict[str, Array]:
        return {"accuracy": self.forward(model, batch).argmax(-1) == batch["y"]}

    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            optimizer_type="adamw",
            learning_rate=self.learning_rate,
            weight_decay=0.05,
            weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE,
        )

    def schedules(self) -> dict[str, Callable[[int], Schedule]]:
        # Each function is told how many steps the run has, and returns a schedule for that many.
        def learning_rate(total: int) -> Schedule:
            return sx.one_cycle(total, self.learning_rate)

        def smoothing(total: int) -> Schedule:
            return lambda t: self.smoothing * (1 - t / total)

        return {"learning_rate": learning_rate, "smoothing": smoothing}


def data(experiment: Digits) -> tuple[sx.ArrayLoader, sx.ArrayLoader]:
    """The training loader, and a random fifth of the digits held out."""
    from sklearn.datasets import load_digits  # Slow to import, and not needed for --help.

    images, labels = map(np.asarray, load_digits(return_X_y=True))
    order = np.random.default_rng(0).permutation(len(labels))
    held_out, kept = np.split(order, [HELD_OUT])
    train = {"x": images[kept] / BRIGHTEST, "y": labels[kept]}
    val = {"x": images[held_out] / BRIGHTEST, "y": labels[held_out]}
    return sx.ArrayLoader(train, experiment.batch_size, shuffle=True), sx.ArrayLoader(val, HELD_OUT)


if __name__ == "__main__":
    sx.cli(Digits, data)
