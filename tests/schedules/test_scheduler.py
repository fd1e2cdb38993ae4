"""When schedules are called, and what becomes of their values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx._schedules.scheduler import Scheduler
from substrax_eqx.testing import assert_max_compiles
from tests.common import Regression, assert_same_run, batches, dataset, xla_compiles
from tests.schedules.probes import STEPS, Probe, T, adamw, assert_descended, ramp


class Spy:
    def __init__(self):
        self.totals, self.steps = [], []

    def __call__(self, total):
        self.totals.append(total)
        return lambda t: self.steps.append(t) or 1 / t


def seen(schedule, **settings):
    """The values that the loss read."""
    run = sx.train(Probe(), schedules={"weight": lambda total: schedule}, **settings)
    return run.history["loss/weight"]


@pytest.mark.parametrize("accum", [1, 2])
@pytest.mark.parametrize("steps_per_call", [1, 5, None])
def test_the_factory_is_called_once_and_the_schedule_once_a_step(accum, steps_per_call):
    spy, total = Spy(), 3 * 8 // accum
    settings = {"max_epochs": 3, "accum": accum, "steps_per_call": steps_per_call}
    run = sx.setup(Regression(), batches(), schedules={"scale": spy}, **settings)
    assert (spy.totals, spy.steps) == ([total], [])
    run = run.train(until=7)
    assert spy.steps == list(range(1, 8))
    run = run.train()
    assert (spy.totals, spy.steps) == ([total], list(range(1, total + 1)))
    assert {type(number) for number in spy.totals + spy.steps} == {int}
    expected = np.float32(1 / np.arange(1, total + 1))
    np.testing.assert_array_equal(run.history["device/scale"], expected)


def test_all_micro_batches_of_a_step_see_its_value():
    loader = sx.ArrayLoader(dataset(), 4)
    run = sx.train(Probe(), loader, accum=2, steps_per_call=3, schedules={"weight": ramp(1)})
    np.testing.assert_array_equal(run.history["loss/weight"], T)
    np.testing.assert_array_equal(run.history["loss/step"], T)
    assert_descended(run.model["head"], 0.1 * T)


def test_a_schedule_never_runs_past_a_validation_or_a_callback():
    spy, reached = Spy(), []

    class Watched(Regression):
        def finalize_metrics(self, metrics):
            reached.append(len(spy.steps))
            return metrics

    sx.train(
        Watched(),
        batches(),
        max_epochs=2,
        val=batches(1),
        val_every=6,
        steps_per_call=2,
        callbacks=[sx.every(5, lambda run: reached.append(len(spy.steps)))],
        schedules={"scale": spy},
    )
    # At 12 and at 16 the best is validated again, under the new scale.
    assert reached == [5, 6, 10, 12, 12, 15, 16, 16]


def test_validation_sees_the_values_of_the_last_step():
    class Reporting(Regression):
        def metrics(self, model, batch):
            return {"scale": self.scale}

    schedules = {"scale": ramp(0.125)}
    run = sx.train(Reporting(), batches(), val=batches(1), val_every=3, schedules=schedules)
    np.testing.assert_array_equal(run.history["val/scale"], [0.375, 0.75, 1.0])
    assert run.evaluate(batches(1))["scale"] == 1.0


def test_ints_bools_and_arrays_take_the_fields_type():
    buffer = np.zeros(2)

    def refilled(t):
        buffer[:] = 0, t / 4
        return buffer

    schedules = {
        "count": lambda total: lambda t: float(t // 2),
        "flag": lambda total: lambda t: t % 2,
        "vector": lambda total: refilled,
    }
    run = sx.train(Probe(vector=jnp.zeros(2)), schedules=schedules, steps_per_call=5)
    expected = {"count": np.int32(T // 2), "flag": T % 2 == 1, "vector": np.float32(T / 4)}
    for name, values in expected.items():
        np.testing.assert_array_equal(run.history[f"loss/{name}"], values)
        assert run.history[f"device/{name}"].dtype == values.dtype
    assert run.history["device/vector"].shape == (STEPS, 2)
    assert (run.experiment.count, run.experiment.flag) == (4, False)


def test_a_scalar_that_a_schedule_refills_is_read_at_each_step():
    buffer = np.zeros(())

    def refilled(t):
        buffer[...] = t
        return buffer

    np.testing.assert_array_equal(seen(refilled, steps_per_call=STEPS), T)


def test_no_kind_of_value_and_no_change_of_schedule_compiles():
    sx.train(Probe(), schedules={"weight": 2.0})
    kinds = [float, int, np.float64, np.int8, np.array, jnp.float32, jnp.bfloat16, jnp.asarray]
    tables = [[kind(t) for t in range(STEPS + 1)] for kind in kinds]
    tables.append([table[t] for t, table in enumerate([tables[0], *tables])])
    with xla_compiles() as compiled:
        for table in tables:
            np.testing.assert_array_equal(seen(table.__getitem__, steps_per_call=STEPS), T)
            constants = {"weight": table[3], "learning_rate": table[1]}
            assert_descended(sx.train(Probe(), schedules=constants).model["head"], 3)
        sx.train(Probe(), max_steps=3, schedules={"learning_rate": ramp(1), "count": ramp(1)})
        sx.train(Probe())
    assert not compiled
    with pytest.raises(AssertionError), assert_max_compiles(0):
        sx.train(Probe(), model={"other": jnp.ones(7)})


@pytest.mark.parametrize("schedules", [{}, {"weight": 0.5}, {"weight": ramp(0.5)}])
def test_a_scheduled_scalar_stays_weakly_typed(schedules):
    dtypes = set()

    class Narrow(Probe):
        def loss(self, model, batch):
            product = self.weight * model["head"].astype(jnp.bfloat16)
            dtypes.add(product.dtype)
            return product.sum()

    sx.train(Narrow(), schedules=schedules)
    assert dtypes == {jnp.dtype(jnp.bfloat16)}


def test_only_what_varies_is_sent_again():
    schedules = {"weight": 2.0, "learning_rate": 0.5, "momentum": ramp(1)}
    plan = sx.setup(Probe(), schedules=schedules)._plan
    scheduler = Scheduler(plan.schedules, plan.horizon.total, plan.placement)
    first, second = (scheduler.tables(scheduler.values(done, 4, {})) for done in (0, 4))
    fresh = [b for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True) if a is not b]
    assert [table[:4].tolist() for table in fresh] == [[5, 6, 7, 8]]
    assert sum(not isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(second)) == 1


def test_a_constant_equals_a_flat_schedule_to_the_bit():
    values = {"weight": 0.3, "learning_rate": 0.07, "weight_decay": 0.11}
    flat = {name: lambda total, x=x: lambda t: x for name, x in values.items()}
    assert_same_run(*(sx.train(Probe(), optimizer=adamw(), schedules=s) for s in (values, flat)))


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("count", 2, 2.5),
        ("count", 2, 2**40),
        ("flag", True, 2),
        ("weight", 1.0, float("nan")),
        ("weight", 1.0, 1e300),
        ("weight", 1.0, None),
        ("weight", 1.0, "1"),
        ("weight", 1.0, 1j),
        ("weight", 1.0, [1.0, 2.0]),
        ("learning_rate", 0.1, -0.1),
        ("learning_rate", 0.1, float("inf")),
        ("weight_decay", 0.1, -0.1),
        ("max_norm", float("inf"), -1.0),
    ],
)
@pytest.mark.parametrize("step", [1, 6])
def test_an_unfit_value_stops_the_run_just_before_its_step(key, good, bad, step):
    schedules = {"momentum": ramp(1), key: lambda total: lambda t: bad if t == step else good}
    optimizer = adamw(gradient_clip_norm=1.0)
    with pytest.raises(sx.SetupError, match=f"'{key}' gave .* at step {step}\\.") as caught:
        sx.train(Probe(), optimizer=optimizer, schedules=schedules, steps_per_call=4)
    assert caught.value.run.step == step - 1


def test_an_array_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(sx.SetupError, match=r"'vector' gave .* step 1.*shape \(2,\)"):
        sx.train(Probe(vector=jnp.zeros(2)), schedules={"vector": ramp(1)})


def test_a_schedule_that_raises_leaves_the_steps_before():
    with pytest.raises(ZeroDivisionError) as caught:
        seen(lambda t: 1 / (6 - t), steps_per_call=4)
    assert caught.value.run.step == 5
    values = iter([1, 2, 3])
    with pytest.raises(sx.SetupError, match="StopIteration at step 4"):
        seen(lambda t: next(values))


LINEAR = optax.linear_schedule(0.0, 8.0, 8)


def test_only_an_optax_schedule_returned_as_it_is_counts_from_zero():
    np.testing.assert_array_equal(seen(LINEAR), T - 1)
    np.testing.assert_array_equal(seen(lambda t: LINEAR(t)), T)
    np.testing.assert_array_equal(seen(functools.wraps(LINEAR)(lambda t: LINEAR(t - 1))), T - 1)
    np.testing.assert_array_equal(seen(optax.constant_schedule(3.0)), 3)


def test_an_optax_schedule_gives_the_same_rates_as_a_key_and_in_the_config():
    curve = optax.warmup_cosine_decay_schedule(0.0, 0.1, 3, STEPS)
    inside = sx.train(Probe(), optimizer=adamw(learning_rate=curve))
    outside = sx.train(Probe(), optimizer=adamw(), schedules={"learning_rate": lambda total: curve})
    rates = outside.history["learning_rate"]
    np.testing.assert_allclose(rates, inside.history["learning_rate"], rtol=1e-6)
    assert rates[5] == pytest.approx(0.05 * (1 + np.cos(0.4 * np.pi)))


def test_an_optax_schedule_under_on_plateau_still_counts_from_zero():
    schedules = {"scale": sx.on_plateau(lambda total: LINEAR)}
    run = sx.train(Regression(), batches(), val=batches(1), schedules=schedules | {"opt": {}})
    np.testing.assert_array_equal(run.history["device/scale"], T - 1)


def test_optax_values_do_not_depend_on_where_calls_are_cut():
    def start(**settings):
        schedules = {"weight": lambda total: optax.cosine_decay_schedule(1.0, total)}
        return sx.setup(Probe(), max_steps=5000, schedules=schedules, **settings)

    whole = start().train()
    assert_same_run(whole, start(steps_per_call=333).train(until=1).train(until=4100).train())
    exact = (1 + np.cos(np.pi * np.arange(5000) / 5000)) / 2
    np.testing.assert_allclose(whole.history["loss/weight"], exact, atol=2e-7)


@pytest.mark.parametrize(
    "piece",
    [
        lambda count: 5.0 if count < 2 else 7.0,
        lambda count: max(count, 2),
        lambda count: jnp.max(jnp.array([2.0 + 0 * count, count])),
        lambda count: np.max(count),
    ],
    ids=["if", "max", "jax reduction", "numpy reduction"],
)
def test_any_python_works_inside_join_schedules(piece):
    joined = optax.join_schedules([LINEAR, piece], [3])
    np.testing.assert_array_equal(seen(joined), [0, 1, 2, *(piece(count) for count in range(5))])


def test_an_optax_schedule_is_called_in_blocks():
    calls = []
    seen(optax.join_schedules([LINEAR, lambda count: calls.append(0) or count], [3]))
    assert len(calls) == 1
