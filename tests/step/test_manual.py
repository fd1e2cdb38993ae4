"""Manual mode: its keys, its guard, and all that works as in automatic mode."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import Optimizer, create_optimizer
from substrax_eqx.testing import assert_max_compiles, assert_resumes
from tests.common import Regression, Stateful, assert_same_run, batches, slow, squared_error
from tests.schedules.probes import (
    Players,
    T,
    adamw,
    assert_descended,
    assert_same_state,
    fixes,
    group,
    ramp,
    refusal,
    sgd,
)

CONFIG = adamw(learning_rate=0.01, gradient_clip_norm=0.5)


class ByHand(Regression):
    def optimizers(self, model):
        return {"all": create_optimizer(model, CONFIG)}

    def train_step(self, model, optimizers, batch):
        value, grads = eqx.filter_value_and_grad(self.loss)(model, batch)
        model, optimizer = optimizers["all"].update(model, grads)
        return sx.Step(model, {"all": optimizer}, value)


class StatefulByHand(ByHand, Stateful):
    def train_step(self, model, optimizers, batch, *, key, state, step):
        def objective(model):
            loss = self.loss(model, batch, state=state, key=key)
            return loss.value, loss.state

        (value, state), grads = eqx.filter_value_and_grad(objective, has_aux=True)(model)
        model, optimizer = optimizers["all"].update(model, grads)
        return sx.Step(model, {"all": optimizer}, value, terms={"step": step}, state=state)


def test_it_equals_automatic_mode_with_keys_state_schedules_and_validation():
    schedules = {"scale": ramp(0.25), "learning_rate": ramp(0.001), "max_norm": ramp(0.1)}
    schedules["eps"] = 0.1  # Else Adam amplifies the rounding in the bias that feeds BatchNorm.
    settings = {"val": batches(2, seed=1), "val_every": 3, "schedules": schedules, "ema": 0.5}
    manual = sx.train(StatefulByHand(), batches(), **settings)
    automatic = sx.train(Stateful(), batches(), optimizer=CONFIG, **settings)

    def arrays(run):
        trees = eqx.filter((run.model, run.state, run.ema_model), eqx.is_array)
        return *jax.tree.leaves(trees), run.history["loss"], run.history["val/loss"]

    chex.assert_trees_all_close(arrays(manual), arrays(automatic), atol=1e-6)
    np.testing.assert_array_equal(manual.history["loss/step"], T)
    np.testing.assert_array_equal(manual.history["learning_rate/all"], np.float32(0.001 * T))
    assert isinstance(manual.optimizer["all"], Optimizer) and manual.optimizer["all"].step == 8


def test_it_resumes_to_the_bit():
    assert_resumes(ByHand(), batches(), at=3, schedules={"opt.all.learning_rate": ramp(0.001)})


def test_val_loss_exists_only_where_loss_does():
    class Measured(Players):
        def metrics(self, model, batch):
            return {"solo": model["solo"][0]}

    run = sx.train(Measured(), val=[np.zeros(2)])
    assert [name for name in run.history if name.startswith("val/")] == ["val/solo"]
    assert run.history["val/solo"][-1] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("opt", "solo", "left", "fast", "slow"),
    [
        ({}, 0.1, 0.2, 0.3, 0.15),
        ({"learning_rate": ramp(0.1)}, 0.1 * T, 0.1 * T, 0.1 * T, 0.05 * T),
        ({"solo": {"learning_rate": ramp(0.1)}}, 0.1 * T, 0.2, 0.3, 0.15),
        ({"pair": {"learning_rate": 0.5}}, 0.1, 0.5, 0.5, 0.25),
        ({"pair.left.learning_rate": 1, "pair.learning_rate": 2, "learning_rate": 3}, 3, 1, 2, 1),
        ({"pair.right.slow.learning_rate": ramp(1), "learning_rate": 2}, 2, 2, 2, T),
        ({"pair.right.default.learning_rate": 2}, 0.1, 0.2, 2, 0.15),
        ({"momentum": 0.5}, 0.1, 0.4 * (1 - 0.5**T), 0.3, 0.15),
    ],
)
def test_the_most_specific_key_wins(opt, solo, left, fast, slow):
    sx.train(Players())
    with assert_max_compiles(0):
        run = sx.train(Players(), schedules={"opt": opt}, steps_per_call=3)
    assert_descended(run.model["solo"], solo)
    assert_descended(run.model["left"], left)
    assert_descended(run.model["right"]["fast"], fast)
    assert_descended(run.model["right"]["slow"], slow)
    for path, rates in {"solo": solo, "pair/right": fast, "pair/right/slow": slow}.items():
        np.testing.assert_allclose(run.history[f"learning_rate/{path}"], rates, rtol=1e-6)


def test_a_bare_number_sets_a_fixed_field_of_one_optimizer():
    def final(config, **schedules):
        run = sx.train(Players(solo=config), schedules={"weight": ramp(1)} | schedules)
        return run.model["solo"][0]

    assert final(adamw(), opt={"solo": {"b1": 0.5}}) == final(adamw(b1=0.5)) != final(adamw())


def test_a_path_that_is_too_deep_is_shown_corrected():
    message = refusal(Players(), schedules={"opt.pair.right.slow.w.learning_rate": 1})
    assert "too deep" in message
    assert_descended(sx.train(Players(), schedules=fixes(message, 2)[0]).model["right"]["slow"], 2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accum": 2}, "cannot be combined with accum > 1"),
        ({"optimizer": sgd()}, "cannot be combined with optimizer="),
        ({"schedules": {"opt.pair.lift.learning_rate": 1}}, "Did you mean 'pair.left'"),
        ({"schedules": {"opt.solo.momentum": 1}}, "'solo' (sgd) has no field 'momentum'"),
        ({"schedules": {"solo": {"learning_rate": 1}}}, '{"opt": {"solo": {"learning_rate"'),
    ],
)
def test_a_wrong_setting_is_named(settings, words):
    assert words in refusal(Players(), **settings)


def test_a_key_cannot_replace_the_schedule_in_a_config():
    experiment = Players(solo=sgd(learning_rate=optax.constant_schedule(0.1)))
    assert "bound twice" in refusal(experiment, schedules={"opt.solo.learning_rate": 1})


def altered(change):
    def train_step(self, model, optimizers, batch):
        return change(Players.train_step(self, model, optimizers, batch), model, optimizers)

    return {"train_step": train_step}


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"param_groups": lambda self: group("solo")}, "cannot be combined with param_groups"),
        ({"optimizers": sx.Experiment.optimizers}, "must define optimizers()"),
        ({"train_step": sx.Experiment.train_step}, "define train_step() too"),
        ({"optimizers": lambda self, m: create_optimizer(m, sgd())}, "Optimizer on its own"),
        ({"optimizers": lambda self, m: {"a": {"b": sgd()}}}, "OptimizerConfig at 'a.b'"),
        ({"optimizers": lambda self, m: {0: create_optimizer(m, sgd())}}, "strings without dots"),
        ({"optimizers": lambda self, m: {"a.b": create_optimizer(m, sgd())}}, "key 'a.b'"),
        ({"optimizers": lambda self, m: {"a": create_optimizer(m, sgd(), group("x"))}}, "is empty"),
        (altered(lambda s, m, o: (s.model, s.optimizers, s.loss)), "must return sx.Step"),
        (altered(lambda s, m, o: sx.Step(s.model, s.optimizers, m["solo"])), "shape (2,)"),
        (altered(lambda s, m, o: sx.Step(s.model, s.optimizers["pair"], s.loss)), "structure"),
        (altered(lambda s, m, o: sx.Step(s.model, o, s.loss)), "the optimizers that it was given"),
        (altered(lambda s, m, o: sx.Step(m, s.optimizers, s.loss)), "the model that it was given"),
        (
            altered(lambda s, m, o: sx.Step(m | {"solo": jnp.ones(3)}, s.optimizers, s.loss)),
            "changed solo from float32[2] to float32[3]",
        ),
    ],
)
def test_a_wrong_hook_is_named(hooks, words):
    assert words in refusal(type("Wrong", (Players,), hooks)())


def test_layer_state_must_come_back():
    class Forgetful(StatefulByHand):
        def train_step(self, *arguments, **keywords):
            step = super().train_step(*arguments, **keywords)
            return sx.Step(step.model, step.optimizers, step.loss)

    assert "sx.Step(model, optimizers, loss, state=state)" in refusal(Forgetful(), batches())


def test_a_step_needs_no_optimizer_and_may_carry_an_infinite_mask():
    class Counting(Players):
        def optimizers(self, model):
            return {}

        def train_step(self, model, optimizers, batch):
            return sx.Step(model | {"count": model["count"] + 1}, {}, model["mask"][0])

    run = sx.train(Counting(), model={"count": jnp.int32(0), "mask": jnp.array([0, -jnp.inf])})
    assert run.model["count"] == 8 and "No optimizers." in str(run)


class Poisoned(ByHand):
    """A batch marks which of the loss and the parameters it spoils."""

    def train_step(self, model, optimizers, batch):
        value, grads = eqx.filter_value_and_grad(squared_error)(model, batch)
        grads = jax.tree.map(lambda g: g + batch["spoils"][0], grads)
        model, optimizer = optimizers["all"].update(model, grads)
        return sx.Step(model, {"all": optimizer}, value + batch["spoils"][1])


def poisoned(bad, what=0, count=8):
    spoils = np.zeros((count, 8), np.float32)
    spoils[[t - 1 for t in bad], what] = [np.nan, np.inf][what]
    return [batch | {"spoils": row} for batch, row in zip(batches(count), spoils, strict=True)]


@pytest.mark.parametrize("what", [0, 1], ids=["parameters", "loss"])
@pytest.mark.parametrize(
    "bad", [{3, 4, 5}, *slow({1}, {2}, {4}, {5}, {8}, {1, 2, 4, 6, 7, 8})], ids=str
)
def test_the_guard_keeps_a_bad_step_out_wherever_it_falls_in_a_call(bad, what):
    def train(loader, steps, size=None, until=None, **settings):
        schedules = {"learning_rate": lambda total: lambda t: 0.01 * steps[t - 1]}
        settings |= {"schedules": schedules, "steps_per_call": size, "ema": 0.5}
        return sx.setup(Poisoned(), loader, **settings).train(until)

    good = [t for t in T if t not in bad]
    without = train([poisoned(())[t - 1] for t in good], good)
    last_good = train(poisoned(()), T, until=min(bad) - 1)
    runs = {size: train(poisoned(bad, what), T, size, on_nonfinite="skip") for size in (1, 4, 8)}
    for size, run in runs.items():
        assert (run.step, run.skipped) == (8, len(bad))
        assert_same_run(run, runs[1])
        assert_same_state(run, without)
        with pytest.raises(sx.DivergenceError) as caught:
            train(poisoned(bad, what), T, size)
        assert caught.value.step == min(bad)
        assert_same_state(caught.value.run, last_good)


@pytest.mark.parametrize("size", [7, 128])
def test_skipping_gives_up_after_a_hundred_in_a_row(size):
    def train(bad):
        loader = poisoned(bad, count=104)
        return sx.train(Poisoned(), loader, on_nonfinite="skip", steps_per_call=size, ema=0.5)

    assert train([*range(2, 101), 102, 103]).skipped == 101
    with pytest.raises(sx.DivergenceError, match="100 skipped") as caught:
        train(range(3, 103))
    assert caught.value.step == 102 and caught.value.run.optimizer["all"].step == 2
