"""Experiments for comparing device counts. They use SGD, as Adam amplifies rounding."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains, create_optimizer
from tests.common import Regression, Stateful, dataset, run_batched, squared_error

MOMENTUM = OptimizerConfig(optimizer_type="sgd", learning_rate=0.05, momentum=0.9)


class Everything(Stateful):
    """BatchNorm, dropout, groups, clipping, schedules and each kind of metric."""

    def optimizer(self):
        return OptimizerConfig(
            optimizer_type="sgd", learning_rate=0.05, momentum=0.9, gradient_clip_norm=0.5
        )

    def param_groups(self):
        return {"head": ParamGroup(PathContains("last"), ratio=0.5)}

    def schedules(self):
        return {"scale": lambda total: lambda t: 1 + t / total}

    def metrics(self, model, batch, *, state, key):
        errors = abs(run_batched(model, batch["x"], state, key)[0] - batch["y"])
        return {"error": errors, "worst": sx.Max(errors), "rows": sx.Sum(jnp.ones_like(errors))}


class Manual(Regression):
    def optimizers(self, model):
        return {"net": create_optimizer(model, MOMENTUM)}

    def train_step(self, model, optimizers, batch):
        loss, grads = eqx.filter_value_and_grad(squared_error)(model, batch)
        grads = jax.tree.map(lambda g: self.scale * g, grads)
        model, net = optimizers["net"].update(model, grads)
        return sx.Step(model, {"net": net}, loss)


class Wide(Regression):
    """Its middle layer is large enough for a checkpoint to store it shard by shard."""

    scale: sx.Device[float] = 0.01

    def build_model(self, key):
        return eqx.nn.MLP(3, "scalar", 300, 2, jnp.tanh, key=key)

    def optimizer(self):
        return MOMENTUM


def validation_loader():
    """Its last batch has 3 rows, which no mesh divides."""
    return sx.ArrayLoader(dataset(19, seed=1), 8)


def everything(**settings):
    settings = {"max_epochs": 2, "accum": 2, "ema": 0.9, "val": validation_loader()} | settings
    return sx.setup(Everything(), sx.ArrayLoader(dataset(), 8, shuffle=True), **settings)


@functools.cache
def on_one_device():
    return everything().train()


def on_host(array):
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def numbers(run):
    """A run's arrays and history, on the host."""
    tree = eqx.filter((run.model, run.state, run.optimizer, run.ema_model), eqx.is_array)
    arrays = {f"leaf {i}": on_host(x) for i, x in enumerate(jax.tree.leaves(tree))}
    return arrays | {name: run.history[name] for name in run.history}


def assert_close(one, other):
    one, other = (x if isinstance(x, dict) else numbers(x) for x in (one, other))
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], rtol=1e-5, atol=1e-5, err_msg=name)
