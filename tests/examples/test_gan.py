import chex
import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.examples import gan


class Recorded(gan.GAN):
    """Its terms give away each step's key, a byte at a time."""

    def train_step(self, model, optimizers, batch, *, key):
        step = super().train_step(model, optimizers, batch, key=key)
        terms = {str(i): byte for i, byte in enumerate(jax.random.key_data(key).view(np.uint8))}
        return sx.Step(step.model, step.optimizers, step.loss, terms=terms)


@pytest.mark.slow
def test_the_first_steps_equal_a_hand_written_loop():
    experiment = Recorded(width=8, critic_steps=2, batch_size=16, max_steps=20)
    loader = list(gan.mixture(20 * 32).reshape(20, 32, 2))
    start = sx.setup(experiment, loader)
    run = start.train(until=6)
    adam = optax.scale_by_adam(b1=0.5)

    def scores(critic, points, noise, key):
        points = points + noise * jax.random.normal(key, points.shape)
        return jax.vmap(critic)(points.reshape(-1, 2 * gan.PACK))

    def descend(model, grads, state, rate):
        updates, state = adam.update(grads, state)
        return eqx.apply_updates(model, optax.tree.scale(-rate, updates)), state

    @eqx.filter_jit
    def critic_step(critic, generator, state, real, noise, rate, key):
        keys = jax.random.split(key, 3)
        fake = gan.sample(generator, 16, keys[1])

        def loss(critic):
            entropy = optax.sigmoid_binary_cross_entropy
            on_real = entropy(scores(critic, real, noise, keys[0]), np.ones(1))
            return (
                on_real.mean() + entropy(scores(critic, fake, noise, keys[2]), np.zeros(1)).mean()
            )

        return descend(critic, eqx.filter_grad(loss)(critic), state, rate)

    @eqx.filter_jit
    def generator_step(generator, critic, state, noise, rate, key):
        keys = jax.random.split(key)

        def loss(generator):
            fake = gan.sample(generator, 16, keys[0])
            return -jax.nn.log_sigmoid(scores(critic, fake, noise, keys[1])).mean()

        return descend(generator, eqx.filter_grad(loss)(generator), state, rate)

    critic, generator = start.model["critic"], start.model["generator"]
    of_critic, of_generator = (adam.init(eqx.filter(m, eqx.is_array)) for m in (critic, generator))
    cycle = sx.one_cycle(20, experiment.generator_rate, pct_start=0.1)
    key_bits = np.stack([run.history[f"loss/{i}"] for i in range(8)], 1).astype(np.uint8)
    for t, bits in enumerate(key_bits.view(np.uint32), start=1):
        keys = jax.random.split(jax.random.wrap_key_data(bits), 3)
        noise = np.float32(experiment.noise * (1 - t / 10))
        rate = np.float32(experiment.critic_rate * (1 - 0.9 * t / 20))
        for real, key in zip(np.split(loader[t - 1], 2), keys, strict=False):
            critic, of_critic = critic_step(critic, generator, of_critic, real, noise, rate, key)
        generator, of_generator = generator_step(
            generator, critic, of_generator, noise, np.float32(cycle(t)), keys[2]
        )

    for name, player in {"critic": critic, "generator": generator}.items():
        chex.assert_trees_all_close(run.model[name].layers, player.layers, atol=1e-6)
        assert abs(start.model[name].layers[0].weight - player.layers[0].weight).max() > 1e-3
    assert (run.optimizer["critic"].step, run.optimizer["generator"].step) == (12, 6)


@pytest.mark.slow
def test_it_covers_every_mode_and_draws_its_picture(tmp_path):
    picture = tmp_path / "new" / "ring.png"
    run = sx.cli(gan.GAN, gan.data, ["--picture", str(picture)])
    gan.draw(run)
    assert picture.read_bytes().startswith(b"\x89PNG")
    points = gan.sample(run.model["generator"], 4000, jax.random.key(1))
    near = np.linalg.norm(points[:, None] - gan.MODES, axis=-1) < 3 * gan.SPREAD
    assert near.mean(axis=0).min() > 1 / 16  # Half of a fair share.
    assert near.any(axis=1).mean() > 0.7
