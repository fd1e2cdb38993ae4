"""Experiments with a gradient of one everywhere, so that a parameter's path shows its rates."""

import json
import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains, create_optimizer

STEPS = 8
T = np.arange(1, STEPS + 1)


def sgd(**fields):
    return OptimizerConfig(**{"optimizer_type": "sgd", "learning_rate": 0.1} | fields)


def adamw(**fields):
    return sgd(**{"optimizer_type": "adamw", "weight_decay": 0.01} | fields)


def group(name, **fields):
    return {name: ParamGroup(PathContains(name), **fields)}


def ramp(slope):
    return lambda total: lambda t: slope * t


class Probe(sx.Experiment):
    """Its terms are the Device values as the loss saw them."""

    weight: sx.Device[float] = 1.0
    momentum: sx.Device[float] = 0.5
    count: sx.Device[int] = 1
    flag: sx.Device[bool] = False
    vector: sx.Device[Float[Array, " 2"] | None] = None
    depth: sx.GraphConst[int] = 1
    groups: dict | None = None
    max_steps: int = STEPS

    def build_model(self, key):
        return {name: jnp.ones(2) for name in ("backbone", "head", "stem")}

    def loss(self, model, batch, *, step):
        terms = {name: getattr(self, name) for name in ("weight", "momentum", "count", "flag")}
        terms |= {"step": step} | ({} if self.vector is None else {"vector": self.vector[1]})
        return sx.Loss(self.weight * sum(part.sum() for part in model.values()), terms=terms)

    def optimizer(self):
        return sgd()

    def param_groups(self):
        return self.groups or {}


class Players(sx.Experiment):
    """Manual mode, with optimizers at `solo`, `pair.left` and `pair.right`, which has groups."""

    weight: sx.Device[float] = 1.0
    solo: OptimizerConfig | None = None
    max_steps: int = STEPS

    def build_model(self, key):
        right = {"slow": jnp.ones(2), "fast": jnp.ones(2)}
        return {"solo": jnp.ones(2), "left": jnp.ones(2), "right": right}

    def optimizers(self, model):
        left = create_optimizer(model["left"], sgd(learning_rate=0.2, momentum=0.0))
        right = create_optimizer(model["right"], sgd(learning_rate=0.3), group("slow", ratio=0.5))
        solo = create_optimizer(model["solo"], self.solo or sgd())
        return {"solo": solo, "pair": {"right": right, "left": left}}

    def train_step(self, model, optimizers, batch):
        grad, pair = jnp.full(2, self.weight), optimizers["pair"]
        solo = optimizers["solo"].update(model["solo"], grad)
        left = pair["left"].update(model["left"], grad)
        right = pair["right"].update(model["right"], {"slow": grad, "fast": grad})
        return sx.Step(
            {"solo": solo[0], "left": left[0], "right": right[0]},
            {"solo": solo[1], "pair": {"left": left[1], "right": right[1]}},
            model["solo"].sum(),
        )


def assert_descended(parameter, rates):
    """From one, by SGD at these rates."""
    expected = 1 - np.broadcast_to(rates, STEPS).sum()
    np.testing.assert_allclose(parameter, expected, rtol=1e-6, atol=1e-6)


def assert_same_state(*runs):
    """To the bit, whatever their histories."""
    trees = (eqx.filter((run.model, run.optimizer, run.ema_model), eqx.is_array) for run in runs)
    chex.assert_trees_all_equal(*map(jax.tree.leaves, trees), strict=True)


def refusal(experiment, loader=None, **settings):
    with pytest.raises(sx.SetupError) as caught:
        sx.setup(experiment, loader, **settings)
    return str(caught.value)


def fixes(message, value):
    """Each dict that a message shows, with `value` for its dots."""
    shown = re.findall(r'(?:\{"\w+": )+\.\.\.\}+', message)
    return [json.loads(text.replace("...", json.dumps(value))) for text in shown]
