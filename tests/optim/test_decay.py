import functools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from equinox import nn

from substrax_eqx.optim import (
    EXCLUDE_BIAS_AND_NORM_SCALE,
    PARAMETERS,
    ParamGroup,
    PathContains,
    Rule,
    create_optimizer,
    create_transformation,
    mask_callable,
    mask_from_filter,
    weight_decay_mask,
)
from tests.optim.helpers import (
    ALL,
    ENCODER,
    WEIGHTS,
    arrays,
    assert_close,
    config,
    filled,
    named,
    net,
    taken,
    values,
)

KEY = jax.random.key(0)
DECAYING = config("adamw", 0.1, weight_decay=0.5, weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE)


def linear():
    return nn.Linear(2, 2, key=KEY)


def tied():
    return nn.Shared((linear(), linear()), lambda p: p[1].weight, lambda p: p[0].weight)


def layer(cls, *args, **kwargs):
    return lambda: cls(*args, **kwargs)


PROJECTIONS = ("query", "key", "value", "output")
# Each layer: how to build it, the leaves that are decayed, and the leaves that are not.
LAYERS = {
    "Linear": (linear, "weight", "bias"),
    "Embedding": (layer(nn.Embedding, 3, 2, key=KEY), "weight", ""),
    **{
        f"{name}{rank}d": (layer(getattr(nn, f"{name}{rank}d"), 2, 2, 1, key=KEY), "weight", "bias")
        for name in ("Conv", "ConvTranspose")
        for rank in (1, 2, 3)
    },
    "Conv": (layer(nn.Conv, 2, 2, 2, 1, key=KEY), "weight", "bias"),
    "ConvTranspose": (layer(nn.ConvTranspose, 2, 2, 2, 1, key=KEY), "weight", "bias"),
    "GRUCell": (layer(nn.GRUCell, 2, 2, key=KEY), "weight_ih weight_hh", "bias bias_n"),
    "LSTMCell": (layer(nn.LSTMCell, 2, 2, key=KEY), "weight_ih weight_hh", "bias"),
    "LayerNorm": (layer(nn.LayerNorm, (2, 2)), "", "weight bias"),
    "RMSNorm": (layer(nn.RMSNorm, (2, 2)), "", "weight bias"),
    "GroupNorm": (layer(nn.GroupNorm, 1, 2), "", "weight bias"),
    "BatchNorm": (layer(nn.BatchNorm, 2, "batch", mode="batch"), "", "weight bias"),
    "PReLU": (layer(nn.PReLU, np.ones((2, 2), "float32")), "", "negative_slope"),
    "WeightNorm": (lambda: nn.WeightNorm(linear()), "layer.weight", "layer.bias g"),
    "SpectralNorm": (
        lambda: nn.SpectralNorm(linear(), "weight", key=KEY),
        "layer.weight",
        "layer.bias",
    ),
    "MultiheadAttention": (
        layer(nn.MultiheadAttention, 1, 2, key=KEY, **{f"use_{p}_bias": True for p in PROJECTIONS}),
        " ".join(f"{p}_proj.weight" for p in PROJECTIONS),
        " ".join(f"{p}_proj.bias" for p in PROJECTIONS),
    ),
    "MLP": (
        lambda: nn.MLP(2, 2, 2, 1, activation=nn.PReLU(), key=KEY),
        "layers.0.weight layers.1.weight",
        "layers.0.bias layers.1.bias activation.negative_slope",
    ),
    "Sequential": (
        lambda: nn.Sequential([linear(), nn.LayerNorm(2)]),
        "layers.0.weight",
        "layers.0.bias layers.1.weight layers.1.bias",
    ),
    "Shared": (tied, "pytree.0.weight", "pytree.0.bias pytree.1.bias"),
    "Lambda": (lambda: nn.Lambda(linear()), "fn.weight", "fn.bias"),
    "Dropout": (nn.Dropout, "", ""),
    "Identity": (nn.Identity, "", ""),
    "RotaryPositionalEmbedding": (layer(nn.RotaryPositionalEmbedding, 2), "", ""),
    "StateIndex": (lambda: nn.StateIndex(linear()), "", ""),
    "State": (lambda: nn.State(nn.StateIndex(linear())), "", ""),
    "Pool": (layer(nn.Pool, 0, jax.lax.add, 1, 2), "", ""),
    "AdaptivePool": (layer(nn.AdaptivePool, 2, 1, np.mean), "", ""),
    **{
        f"{name}{rank}d": (layer(getattr(nn, f"{name}{rank}d"), 2), "", "")
        for name in ("AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
        for rank in (1, 2, 3)
    },
}


def test_every_layer_of_equinox_is_known():
    classes = {name for name, item in vars(nn).items() if isinstance(item, type)}
    assert classes - {"StatefulLayer"} == LAYERS.keys()  # That one is abstract.


@pytest.mark.parametrize("stack", [(), (3,), (3, 2)], ids=["single", "stacked", "stacked-twice"])
@pytest.mark.parametrize("name", LAYERS)
def test_what_each_layer_decays(name, stack):
    build, decayed, kept = LAYERS[name]
    model = jax.tree.map(
        lambda x: np.ones(stack + x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x,
        eqx.filter_eval_shape(build),
    )
    parameters = taken(mask_from_filter(model, PARAMETERS))
    assert parameters == {*decayed.split(), *kept.split()}
    if parameters:
        mask = mask_from_filter(model, EXCLUDE_BIAS_AND_NORM_SCALE)
        assert taken(mask) & parameters == set(decayed.split())


def test_users_own_layers():
    class ScaleNorm(eqx.Module):
        weight: np.ndarray
        gate: nn.Linear

    class Renamed(nn.LayerNorm):
        pass

    class Block(eqx.Module):
        norm: ScaleNorm
        renamed: Renamed
        table: np.ndarray
        biases: list
        temperature: np.ndarray

    matrix = np.ones((2, 2), "float32")
    model = Block(ScaleNorm(matrix, linear()), Renamed(2), matrix, [matrix], matrix[0])
    assert taken(weight_decay_mask(model, DECAYING)) == {"norm.gate.weight", "table"}


def test_the_mask_is_python_bools_over_wrt_alone():
    chosen = config(wrt=PathContains("head"), weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE)
    mask = weight_decay_mask(net(), chosen)
    assert mask.head.weight is True
    assert mask.head.bias is False
    assert len(named(mask)) == 2


@pytest.mark.parametrize("build", [weight_decay_mask, create_optimizer, create_transformation])
def test_a_filter_that_selects_nothing_is_refused(build):
    chosen = config("adamw", wrt=PathContains("head"), weight_decay_filter=PathContains("norm"))
    with pytest.raises(ValueError, match="selects none"):
        build(net(), chosen)


def shrunk(model, names, factor=0.95):
    return {name: x * factor if name in names else x for name, x in values(model).items()}


def test_mask_callable_serves_plain_optax():
    params = arrays(net())
    plain = optax.adamw(0.1, weight_decay=0.5, mask=mask_callable(DECAYING))
    updates, _ = plain.update(filled(params, 0), plain.init(params), params)
    assert_close(optax.apply_updates(params, updates), shrunk(params, WEIGHTS))
    assert taken(mask_callable(config())(params)) == ALL


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


adamw = functools.partial(Rule, learning_rate=0.1, weight_decay=0.5)
MASKED = {
    "filter": DECAYING,
    "callable tree as filter": adamw(optax.adamw, weight_decay_filter=matrices(arrays(net()))),
    "mask function": adamw(optax.adamw, mask=matrices),
    "callable tree as mask": adamw(optax.adamw, mask=matrices(arrays(net()))),
    "mask in a partial": adamw(functools.partial(optax.adamw, mask=matrices)),
}


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.parametrize("rule", MASKED.values(), ids=MASKED)
def test_the_mask_holds_in_every_group_however_it_is_given(rule, anchored):
    model = net()
    anchor = filled(model, 0) if anchored else "zero"
    groups = {"encoder": ParamGroup(PathContains("encoder"), anchor=anchor)}
    stepped, _ = create_optimizer(model, rule, groups).update(model, filled(model, 0))
    assert_close(stepped, shrunk(model, WEIGHTS))
    assert taken(weight_decay_mask(model, rule)) == WEIGHTS


def test_a_state_saved_under_one_filter_loads_under_another(tmp_path):
    model, zeros = net(), filled(net(), 0)
    _, saved = create_optimizer(model, DECAYING).update(model, zeros)
    eqx.tree_serialise_leaves(tmp_path / "state", saved)
    for chosen, expected in [(PathContains("encoder"), ENCODER), (None, ALL)]:
        fresh = create_optimizer(model, adamw(optax.adamw, weight_decay_filter=chosen))
        assert jax.tree.structure(fresh.opt_state) == jax.tree.structure(saved.opt_state)
        stepped, loaded = eqx.tree_deserialise_leaves(tmp_path / "state", fresh).update(
            model, zeros
        )
        assert loaded.step == 2
        assert_close(stepped, shrunk(model, expected))
