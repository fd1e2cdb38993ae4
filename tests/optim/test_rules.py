import dataclasses
import functools
import math
from typing import get_args

import jax
import jax.numpy as jnp
import optax
import pytest

from substrax_eqx.optim import (
    EXCLUDE_BIAS_AND_NORM_SCALE,
    OptimizerConfig,
    OptimizerType,
    Rule,
    create_optimizer,
    nonschedulable,
)
from substrax_eqx.optim._state import hyperparameters
from tests.optim.helpers import (
    assert_close,
    config,
    distance,
    fit,
    fit_optax,
    net,
    wavy,
)

MOMENTS = {"b1": 0.8, "b2": 0.99, "eps": 1e-5}
ARGUMENTS = {
    "adam": MOMENTS,
    "adamw": MOMENTS | {"weight_decay": 0.1},
    "sgd": {"momentum": 0.8},
    "rmsprop": {"momentum": 0.5, "eps": 1e-5},
    "adagrad": {"eps": 1e-2},
    "lamb": MOMENTS | {"weight_decay": 0.1},
    "radam": MOMENTS,
    "nadam": MOMENTS,
}


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def injected(rule):
    return {found.field for found in hyperparameters(create_optimizer(net(), rule).opt_state)}


# At ten times this rate rmsprop is chaotic: a change of one bit in the start grows to 0.02.
@pytest.mark.parametrize(
    "rate", [1e-3, optax.cosine_decay_schedule(2e-3, 100)], ids=["constant", "schedule"]
)
@pytest.mark.parametrize("name", get_args(OptimizerType))
def test_each_type_follows_its_optax_alias(name, rate):
    model = net()
    ours, _ = fit(model, create_optimizer(model, config(name, rate, **ARGUMENTS[name])), 100)
    assert_close(ours, fit_optax(model, getattr(optax, name)(rate, **ARGUMENTS[name]), 100))
    assert distance(ours, model) > 1e-3


@pytest.mark.parametrize(
    ("factory", "fields", "mask"),
    [
        (optax.lion, {"b1": 0.8, "weight_decay": 0.5}, "mask"),
        (optax.adafactor, {"min_dim_size_to_factor": 2}, None),
        (optax.adafactor, {"weight_decay_rate": 0.01}, "weight_decay_mask"),
        (optax.contrib.muon, {"weight_decay": 0.5, "ns_steps": 3}, "weight_decay_mask"),
    ],
    ids=["lion", "adafactor", "adafactor-decay", "muon"],
)
def test_a_rule_follows_its_factory(factory, fields, mask):
    model = net()
    chosen = EXCLUDE_BIAS_AND_NORM_SCALE if mask else None
    rule = Rule(factory, learning_rate=0.01, weight_decay_filter=chosen, **fields)
    plain = factory(0.01, **fields, **({mask: matrices} if mask else {}))
    ours, _ = fit(model, create_optimizer(model, rule), 10, wavy)
    assert_close(ours, fit_optax(model, plain, 10, wavy))


def test_any_float_of_a_rule_can_be_an_optax_schedule():
    model, b1 = net(), optax.linear_schedule(0.9, 0.1, 10)
    rule = Rule(optax.adam, learning_rate=0.1, b1=b1)
    plain = optax.inject_hyperparams(optax.adam, ("b2", "eps"))(0.1, b1=b1)
    ours, _ = fit(model, create_optimizer(model, rule), 10, wavy)
    assert_close(ours, fit_optax(model, plain, 10, wavy))


def test_only_the_floats_given_live_in_the_state():
    rule = Rule(
        optax.adamw,
        learning_rate=1,
        b1=0.8,
        b2=0.9,
        nesterov=True,
        mu_dtype=jnp.float32,
        mask=matrices,
        nonschedulable=["b2"],
    )
    assert injected(rule) == {"learning_rate", "b1"}
    fixed = {"b2", "eps", "eps_root", "mu_dtype", "weight_decay", "mask", "nesterov", "anchor"}
    assert nonschedulable(rule) == fixed


@pytest.mark.parametrize("name", get_args(OptimizerType))
def test_nonschedulable_decides_what_a_type_keeps_in_its_state(name):
    varying = {"learning_rate"} | (ARGUMENTS[name].keys() - MOMENTS.keys())
    assert injected(config(name, **ARGUMENTS[name])) == varying
    assert nonschedulable(name) >= MOMENTS.keys()
    assert not nonschedulable(name) & varying


def test_a_factory_that_branches_on_a_float_must_declare_it():
    def factory(learning_rate, damping):
        return optax.sgd(learning_rate, momentum=damping if damping > 0 else None)

    with pytest.raises(ValueError, match="nonschedulable"):
        create_optimizer(net(), Rule(factory, learning_rate=0.1, damping=0.5))
    rule = Rule(factory, learning_rate=0.1, damping=0.5, nonschedulable="damping")
    assert injected(rule) == {"learning_rate"}


def test_a_factory_can_be_a_partial_or_an_object():
    class Factory:
        def __call__(self, learning_rate):
            return optax.sgd(learning_rate)

    with pytest.raises(ValueError, match="Factory has no argument 'b1'"):
        Rule(Factory(), b1=0.9)
    with pytest.raises(ValueError, match="lion has no argument 'lr'"):
        Rule(functools.partial(optax.lion, b1=0.8), lr=0.1)


def test_a_config_is_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        config().b1 = 0.5
    with pytest.raises(TypeError, match="positional"):
        OptimizerConfig("adam", learning_rate=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_type": "lion"}, "Unknown optimizer type 'lion'.*Rule"),
        ({"gradient_clip_norm": 1.0, "gradient_clip_value": 1.0}, "not both"),
        *(
            ({name: value}, f"{name} must be positive")
            for name in ("learning_rate", "gradient_clip_norm", "gradient_clip_value")
            for value in (0, -1.0, math.nan)
        ),
        ({"optimizer_type": "adamw", "weight_decay": -0.1}, "weight_decay must be"),
        ({"b2": 1.0}, "below 1"),
        *(
            ({"optimizer_type": name, "weight_decay": 0.1}, "has no weight_decay")
            for name in ARGUMENTS
            if name not in ("adamw", "lamb")
        ),
        *(
            ({"optimizer_type": name, "momentum": 0.9}, "has no momentum")
            for name in ARGUMENTS
            if name not in ("sgd", "rmsprop")
        ),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        config(**options)


@pytest.mark.parametrize("build", [config, functools.partial(Rule, optax.adamw)])
@pytest.mark.parametrize("option", ["wrt", "weight_decay_filter"])
def test_a_string_is_not_a_filter(build, option):
    with pytest.raises(TypeError, match=r"PathContains\('encoder'\)"):
        build(**{option: "encoder"})


@pytest.mark.parametrize(
    ("factory", "fields", "error", "message"),
    [
        (optax.adam(0.1), {}, TypeError, "factory itself"),
        (optax.adam, {"nonschedulable": ["beta"]}, ValueError, "no argument 'beta'"),
        (optax.adam, {"learning_rate": math.nan}, ValueError, "must be positive"),
        (optax.adam, {"gradient_clip_norm": 1, "gradient_clip_value": 1}, ValueError, "not both"),
        (optax.adam, {"weight_decay_filter": True}, ValueError, "no decay mask"),
        (optax.lion, {"weight_decay_filter": True, "mask": matrices}, ValueError, "not both"),
        (optax.adam, {}, ValueError, "adam needs learning_rate"),
    ],
)
def test_a_bad_rule_is_refused(factory, fields, error, message):
    with pytest.raises(error, match=message):
        create_optimizer(net(), Rule(factory, **fields))
