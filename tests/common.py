"""Small experiments that many tests share, so that they also share compiled programs."""

import contextlib

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig


def slow(*cases):
    """Further cases of a test, which only `nox -s slow` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def dataset(rows=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3), np.float32)
    return {"x": x, "y": np.tanh(x @ np.float32([1, -2, 0.5]))}


def batches(count=8, size=8, seed=0):
    data = dataset(count * size, seed)
    return [{k: v[i * size : (i + 1) * size] for k, v in data.items()} for i in range(count)]


def mlp(key, width=8):
    return eqx.nn.MLP(3, "scalar", width, 1, jnp.tanh, key=key)


def squared_error(model, batch):
    return ((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2).mean()


class Regression(sx.Experiment):
    width: sx.GraphConst[int] = 8
    scale: sx.Device[float] = 1.0

    def build_model(self, key):
        return mlp(key, self.width)

    def loss(self, model, batch):
        return self.scale * squared_error(model, batch)

    def forward(self, model, batch):
        return jax.vmap(model)(batch["x"])

    def optimizer(self):
        return OptimizerConfig(optimizer_type="sgd", learning_rate=0.1)


class NormDropout(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.first = eqx.nn.Linear(3, 8, key=keys[0])
        self.norm = eqx.nn.BatchNorm(8, "batch", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(0.25)
        self.last = eqx.nn.Linear(8, "scalar", key=keys[1])

    def __call__(self, x, state, key):
        h, state = self.norm(self.first(x), state)
        return self.last(self.dropout(jnp.tanh(h), key=key)), state


def run_batched(model, x, state, key):
    batched = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
    return batched(x, state, jax.random.split(key, len(x)))


class Stateful(Regression):
    """BatchNorm and dropout."""

    def build_model(self, key):
        return eqx.nn.make_with_state(NormDropout)(key)

    def loss(self, model, batch, *, state, key):
        predictions, state = run_batched(model, batch["x"], state, key)
        return sx.Loss(self.scale * ((predictions - batch["y"]) ** 2).mean(), state=state)

    def forward(self, model, batch, *, state, key):
        return run_batched(model, batch["x"], state, key)[0]


def assert_same_run(one, other):
    """To the bit: the model, layer state, optimizer, moving average and history."""

    def arrays(run):
        return jax.tree.leaves(
            eqx.filter((run.model, run.state, run.optimizer, run.ema_model), eqx.is_array)
        )

    assert one.step == other.step
    chex.assert_trees_all_equal(arrays(one), arrays(other), strict=True)
    chex.assert_trees_all_equal(one.history, other.history, strict=True)


@contextlib.contextmanager
def xla_compiles():
    """Collects the name of all that XLA compiles, as JAX itself reports it."""
    names = []

    def listener(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
