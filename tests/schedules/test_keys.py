"""What each schedule key resolves to, and the mistakes that setup refuses."""

import jax
import numpy as np
import optax
import pytest
from jaxtyping import PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import Rule
from tests.schedules.probes import (
    Probe,
    T,
    adamw,
    assert_descended,
    fixes,
    group,
    ramp,
    refusal,
    sgd,
)

GROUPED = Probe(groups=group("backbone", ratio=0.1) | group("stem", ratio=0))


@pytest.mark.parametrize("schedules", [{"weight": ramp(2)}, {"device": {"weight": ramp(2)}}])
def test_a_device_key_writes_the_field(schedules):
    run = sx.train(Probe(), schedules=schedules)
    np.testing.assert_array_equal(run.history["loss/weight"], 2 * T)
    np.testing.assert_array_equal(run.history["device/weight"], 2 * T)
    assert_descended(run.model["head"], 0.1 * 2 * T)
    assert run.experiment.weight == 16.0 and type(run.experiment.weight) is float


@pytest.mark.parametrize(
    "schedules",
    [
        {"learning_rate": ramp(0.01)},
        {"opt": {"learning_rate": ramp(0.01)}},
        {"opt": {"default": {"learning_rate": ramp(0.01)}}},
        {"opt.default.learning_rate": ramp(0.01)},
    ],
)
def test_each_spelling_reaches_the_rate(schedules):
    run = sx.train(Probe(), schedules=schedules)
    assert_descended(run.model["head"], 0.01 * T)
    np.testing.assert_array_equal(run.history["learning_rate"], np.float32(0.01 * T))


def test_a_name_is_ambiguous_only_where_the_rule_has_it_too():
    assert sx.train(Probe(), schedules={"momentum": 0.25}).history["loss/momentum"][0] == 0.25
    optimizer = sgd(momentum=0.0)
    message = refusal(Probe(), optimizer=optimizer, schedules={"momentum": 0.25})
    assert "'momentum' names both" in message
    field, rule = (
        sx.train(Probe(), optimizer=optimizer, schedules=fix) for fix in fixes(message, 0.25)
    )
    assert field.history["loss/momentum"][0] == 0.25
    assert_descended(field.model["head"], 0.1)
    assert rule.history["loss/momentum"][0] == 0.5
    assert_descended(rule.model["head"], 0.1 * (1 - 0.25**T) / 0.75)


def test_both_qualified_forms_work_together():
    schedules = {"device": {"momentum": ramp(1)}, "opt": {"momentum": ramp(0.1)}}
    run = sx.train(Probe(), optimizer=sgd(momentum=0.0), schedules=schedules)
    velocities = [0.0]
    for t in T:
        velocities.append(0.1 * t * velocities[-1] + 1)
    assert_descended(run.model["head"], 0.1 * np.array(velocities[1:]))
    np.testing.assert_array_equal(run.history["opt/momentum"], np.float32(0.1 * T))
    np.testing.assert_array_equal(run.history["loss/momentum"], T)


def test_host_fields_take_no_part_and_reserved_names_can_be_fields():
    class Clashing(Probe):
        learning_rate: float = 5.0
        opt: sx.Device[float] = 0.0

    run = sx.train(Clashing(), schedules={"learning_rate": 0.01, "device": {"opt": 2.0}})
    assert_descended(run.model["head"], 0.01)
    assert (run.experiment.learning_rate, run.experiment.opt) == (5.0, 2.0)


def test_the_keyword_replaces_the_hook_whole():
    class Hooked(Probe):
        def schedules(self):
            return {"weight": 2.0, "learning_rate": 0.01}

    assert_descended(sx.train(Hooked()).model["head"], 0.02)
    assert_descended(sx.train(Hooked(), schedules={"weight": 3.0}).model["head"], 0.3)
    assert_descended(sx.train(Hooked(), schedules={}).model["head"], 0.1)
    merged = Hooked().schedules() | {"weight": 3.0}
    assert_descended(sx.train(Hooked(), schedules=merged).model["head"], 0.03)


@pytest.mark.parametrize(
    ("schedules", "backbone", "default"),
    [
        ({}, 0.01, 0.1),
        ({"learning_rate": ramp(0.01)}, 0.001 * T, 0.01 * T),
        ({"learning_rate": 0.5}, 0.05, 0.5),
        ({"opt": {"backbone": {"learning_rate": 1e-2}}}, 1e-3, 0.1),
        ({"opt.backbone.learning_rate": ramp(0.2), "learning_rate": 0.5}, 0.02 * T, 0.5),
        ({"learning_rate": ramp(0.01), "opt.default.learning_rate": 0.5}, 0.001 * T, 0.5),
    ],
)
def test_a_curve_is_the_path_key_then_the_bare_key_then_the_base(schedules, backbone, default):
    run = sx.train(GROUPED, schedules=schedules)
    assert_descended(run.model["backbone"], backbone)
    assert_descended(run.model["head"], default)
    np.testing.assert_array_equal(run.model["stem"], 1)
    np.testing.assert_allclose(run.history["learning_rate/backbone"], backbone, rtol=1e-6)
    np.testing.assert_allclose(run.history["learning_rate"], default, rtol=1e-6)
    assert "learning_rate/stem" not in run.history


def test_a_path_key_takes_one_group_off_the_configs_schedule():
    optimizer = sgd(learning_rate=optax.linear_schedule(0.0, 0.8, 8))
    run = sx.train(GROUPED, optimizer=optimizer, schedules={"opt.backbone.learning_rate": ramp(1)})
    assert_descended(run.model["backbone"], 0.1 * T)
    assert_descended(run.model["head"], 0.1 * (T - 1))


def decayed(rate, decays):
    value = 1.0
    for decay in np.broadcast_to(decays, T.shape):
        value -= rate * (1 + decay * value)
    return pytest.approx(value, abs=2e-5)  # Adam's bias correction is in float32.


def test_only_the_rate_is_multiplied_by_the_ratio():
    run = sx.train(GROUPED, optimizer=adamw(), schedules={"weight_decay": ramp(0.1)})
    assert run.model["backbone"][0] == decayed(0.01, 0.1 * T) != decayed(0.01, 0.01 * T).expected
    assert run.model["head"][0] == decayed(0.1, 0.1 * T)
    np.testing.assert_array_equal(run.history["opt/weight_decay"], np.float32(0.1 * T))


def test_a_groups_own_decay_conflicts_with_a_key_that_reaches_it():
    experiment = Probe(groups=GROUPED.groups | group("backbone", ratio=0.1, weight_decay=0.3))
    by_path = refusal(experiment, optimizer=adamw(), schedules={"opt.backbone.weight_decay": 0.5})
    assert "'opt.backbone.weight_decay' conflicts" in by_path and "group 'backbone'" in by_path
    bare = refusal(experiment, optimizer=adamw(), schedules={"weight_decay": 0.5})
    assert "'weight_decay' conflicts" in bare and "group 'backbone'" in bare
    run = sx.train(experiment, optimizer=adamw(), schedules=fixes(bare, 0.5)[0])
    assert run.model["backbone"][0] == decayed(0.01, 0.3)
    assert run.model["head"][0] == decayed(0.1, 0.5)
    assert "opt/weight_decay/default" in run.history


def test_a_bare_key_skips_the_groups_whose_rule_lacks_the_field():
    experiment = Probe(groups=group("backbone", rule="sgd"))
    run = sx.train(experiment, optimizer=adamw(), schedules={"weight_decay": 0.5})
    assert_descended(run.model["backbone"], 0.1)
    assert run.model["head"][0] == decayed(0.1, 0.5)
    message = refusal(experiment, optimizer=adamw(), schedules={"opt.backbone.weight_decay": 0.5})
    assert "'backbone' (sgd) has no field 'weight_decay'" in message
    fixed = sx.train(experiment, optimizer=adamw(), schedules=fixes(message, 0.5)[0])
    np.testing.assert_array_equal(fixed.model["head"], run.model["head"])


@pytest.mark.parametrize(
    ("option", "key", "share"),
    [
        ("gradient_clip_norm", "max_norm", 6**-0.5),
        ("gradient_clip_norm", "gradient_clip_norm", 6**-0.5),
        ("gradient_clip_value", "max_delta", 1),
        ("gradient_clip_value", "gradient_clip_value", 1),
    ],
)
def test_a_clip_goes_by_either_name(option, key, share):
    run = sx.train(Probe(), optimizer=sgd(**{option: 100.0}), schedules={key: ramp(0.1)})
    assert_descended(run.model["head"], 0.1 * 0.1 * T * share)


def test_a_bare_number_sets_a_fixed_field():
    def final(optimizer, **schedules):
        run = sx.train(Probe(), optimizer=optimizer, schedules={"weight": ramp(1)} | schedules)
        return run.model["head"][0]

    assert final(adamw(), b1=np.float32(0.5)) == final(adamw(b1=0.5)) != final(adamw())


def test_a_float_given_to_a_rule_can_vary():
    rule = Rule(optax.adam, learning_rate=0.1, b1=0.9)
    run = sx.train(Probe(), optimizer=rule, schedules={"b1": ramp(0.1), "weight": ramp(1)})
    value, mean, square = 1.0, 0.0, 0.0
    for t in T:
        mean, square = 0.1 * t * mean + (1 - 0.1 * t) * t, 0.999 * square + 0.001 * t**2
        value -= 0.1 * mean / (1 - (0.1 * t) ** t) / (square / (1 - 0.999**t)) ** 0.5
    assert run.model["head"][0] == pytest.approx(value, abs=2e-5)


SCHEDULED = sgd(learning_rate=optax.constant_schedule(0.1))
FIXED_RULE = Rule(optax.lion, learning_rate=0.1, b1=0.5, nonschedulable=["b1"])


@pytest.mark.parametrize(
    ("schedules", "optimizer", "words"),
    [
        ({"wieght": 1.0}, None, ["'wieght' matches no", "Did you mean 'weight'"]),
        ({"lr": 1.0}, None, ["'lr'", "Did you mean 'learning_rate'"]),
        ({"eta": 1.0}, None, ["'eta'", "Did you mean 'learning_rate'"]),
        ({"lambda": 1.0}, adamw(), ["'lambda'", "Did you mean 'weight_decay'"]),
        ({"max_steps": 1}, None, ["Probe.max_steps, a Host field", "sx.Device"]),
        ({"depth": 1}, None, ["Probe.depth, a GraphConst field", "sx.Device"]),
        ({"device": {"depth": 1}}, None, ["Probe.depth, a GraphConst field"]),
        ({"weight_decay": 0.1}, None, ["'weight_decay' matches no", "config or Rule sets it"]),
        ({"opt": {"momentum": 0.1}}, None, ["'opt.momentum'", "config or Rule sets it"]),
        ({"max_norm": 0.1}, None, ["'max_norm' matches no", "config or Rule sets it"]),
        ({"b1": ramp(0.1)}, adamw(), ["'b1' is nonschedulable", "Rule(optax.adamw, b1=...)"]),
        ({"b1": ramp(0.1)}, FIXED_RULE, ["'b1' is nonschedulable"]),
        ({"nesterov": ramp(1)}, adamw(), ["'nesterov' is nonschedulable"]),
        ({"mask": 1.0}, adamw(), ["'mask' is nonschedulable"]),
        ({"anchor": "init"}, adamw(), ["'anchor' is nonschedulable"]),
        ({"b2": 1.0}, adamw(), ["'b2' is 1.0", "below 1"]),
        ({"eps": float("nan")}, adamw(), ["'eps' is nan"]),
        ({"opt.backbne.learning_rate": 1.0}, None, ["unknown group", "Did you mean 'backbone'"]),
        ({"opt.stem.learning_rate": 1.0}, None, ["frozen group 'stem'", "ratio above 0"]),
        ({"weight": 1.0, "device": {"weight": 1.0}}, None, ["'weight' and 'device.weight'"]),
        ({"learning_rate": 1.0, "opt.learning_rate": 1.0}, None, ["bind learning_rate twice"]),
        ({"opt": {"default.learning_rate": 1}, "opt.default.learning_rate": 1}, None, ["twice"]),
        ({"max_norm": 1, "gradient_clip_norm": 1}, sgd(gradient_clip_norm=1), ["twice"]),
        ({"learning_rate": 1.0}, SCHEDULED, ["bound twice", "the optimizer's config"]),
        ({"weight": lambda t: 0.5}, None, ["'weight' returned 0.5", "lambda total: lambda t"]),
        ({"weight": optax.constant_schedule(1.0)}, None, ["lambda total: schedule"]),
        ({"weight": lambda t, total: 1}, None, ["'weight' cannot be called with `total`"]),
        ({"weight": lambda total: lambda: 1}, None, ["'weight'", "`t` alone"]),
        ({"weight": "0.5"}, None, ["'weight' gave '0.5'"]),
        ({"weight": None}, None, ["'weight' gave None"]),
        ({"count": 2.5}, None, ["'count' gave 2.5", "int32"]),
        ({"learning_rate": -0.1}, None, ["'learning_rate' gave -0.1", "not negative"]),
        ({"vector": ramp(1)}, None, ["'vector' cannot be scheduled", "None"]),
        ({"opt": 1.0}, None, ["'opt' is reserved"]),
        ({"device": ramp(1)}, None, ["'device' is reserved"]),
        ({1: 1.0}, None, ["strings", "1 is not"]),
        ([("weight", 1.0)], None, ["must be a dict"]),
    ],
)
def test_a_mistake_is_named(schedules, optimizer, words):
    message = refusal(GROUPED, schedules=schedules, optimizer=optimizer)
    for word in words:
        assert word in message


def test_a_random_key_cannot_be_scheduled():
    class Keyed(Probe):
        noise: sx.Device[PRNGKeyArray]

    message = refusal(Keyed(noise=jax.random.key(0)), schedules={"noise": 1})
    assert "'noise' cannot be scheduled" in message


@pytest.mark.parametrize(
    ("schedules", "offender", "backbone"),
    [
        ({"backbone.learning_rate": 1}, "'backbone.learning_rate' is a path", 0.05),
        ({"backbone": {"learning_rate": 1}}, "'backbone.learning_rate' is a path", 0.05),
        ({"opt.backbone.layer.learning_rate": 1}, "too deep", 0.05),
        ({"device.weight": 1}, "'device.weight' is a path", 0.005),
        ({"device": {"weight": {"x": 1}}}, "'device.weight.x' is a path", 0.005),
        ({"opt": {"weight": 1}}, "'opt.weight' matches no", 0.005),
        ({"device": {"learning_rate": 1}}, "'device.learning_rate' matches no", 0.05),
    ],
)
def test_the_corrected_dict_in_a_message_runs(schedules, offender, backbone):
    message = refusal(GROUPED, schedules=schedules)
    assert offender in message
    (fix,) = fixes(message, 0.5)
    assert_descended(sx.train(GROUPED, schedules=fix).model["backbone"], backbone)
