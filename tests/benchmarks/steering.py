"""What steering costs: DQN against a bare `lax.scan`, and a small MLP with and without."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import substrax_eqx as sx
from tests.benchmarks.timing import race, show
from tests.step.methods import Dqn, acted, first_dqn_state, mapped, td_error

ROWS = 1_000_000
STEPS = 30_000


def bare_dqn():
    net, _ = Dqn(rows=1).build_model(jax.random.key(0))
    start, static = eqx.partition(
        (net, first_dqn_state(net, ROWS) | {"size": jnp.int32(1)}), eqx.is_array
    )
    sgd = optax.sgd(0.01)

    def step(carry, inputs):
        arrays, opt_state = carry
        sampling, acting, count = inputs
        net, state = eqx.combine(arrays, static)
        loss, grads = eqx.filter_value_and_grad(td_error)(net, state, sampling)
        updates, opt_state = sgd.update(grads, opt_state)
        net = eqx.apply_updates(net, updates)
        state = acted(net, state, acting, count)
        return (eqx.filter((net, state), eqx.is_array), opt_state), loss

    @jax.jit
    def run(arrays):
        keys = jax.random.split(jax.random.key(1), (2, STEPS))
        inputs = (keys[0], keys[1], jnp.arange(1, STEPS + 1))
        return lax.scan(step, (arrays, sgd.init(arrays[0])), inputs)

    return lambda: jax.block_until_ready(run(start))


class Plain(sx.Experiment):
    """It records `grad_norm`, as every automatic step does."""

    def build_model(self, key):
        return eqx.nn.MLP(16, 4, 64, 2, key=key)

    def loss(self, model, batch):
        return self.result(jax.vmap(model)(batch["x"]), batch["y"])

    def result(self, logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Measured(Plain):
    def result(self, logits, labels):
        metrics = {"accuracy": logits.argmax(1) == labels, "largest": sx.Max(logits)}
        return sx.Loss(super().result(logits, labels), metrics=metrics)


class Steered(Measured):
    def after_update(self, model):
        return mapped(lambda x: jnp.clip(x, -1, 1), model)


def main():
    entrants = {
        "bare scan": bare_dqn(),
        "sx.train": sx.setup(Dqn(rows=ROWS), max_steps=STEPS).train,
    }
    results = race({name: (function, STEPS) for name, function in entrants.items()}, rounds=3)
    show(f"DQN with a buffer of {ROWS:,} rows", results)

    x = np.random.default_rng(0).standard_normal((4096, 16), np.float32)
    loader = sx.ArrayLoader({"x": x, "y": x[:, :4].argmax(1)}, batch_size=32, shuffle=True)
    kinds = {"plain": Plain, "two metrics": Measured, "two metrics and after_update": Steered}
    runs = {name: sx.setup(kind(), loader, max_steps=STEPS) for name, kind in kinds.items()}
    show("A small MLP", race({name: (run.train, STEPS) for name, run in runs.items()}))
