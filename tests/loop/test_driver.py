"""What the caller holds stays valid, and what fails mid-run loses nothing."""

import copy
import pickle

import equinox as eqx
import jax
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._compile.program import DONATED_BYTES
from tests.common import Regression, assert_same_run, batches, mlp, squared_error
from tests.step.reference import distance
from tests.store.scenarios import Manual

WIDE = DONATED_BYTES // 16  # A smaller state is never donated.
GENTLE = {"schedules": {"learning_rate": 1e-4}}


def is_alive(tree):
    """Without `np.asarray`, whose live view would block donation and so hide its faults."""
    return not any(x.is_deleted() for x in jax.tree.leaves(eqx.filter(tree, eqx.is_array)))


def test_nothing_that_the_caller_holds_is_donated():
    model, kept = mlp(jax.random.key(0), WIDE), []
    opposite = [b | {"y": -b["y"]} for b in batches(2)]
    start = sx.setup(
        Regression(),
        batches(),
        model=model,
        val=opposite,
        val_every=1,
        callbacks=[sx.every(3, kept.append)],
        **GENTLE,
    )
    middle = start.train(4)
    end = middle.train()
    best = end.best()
    assert [run.step for run in kept] == [3, 6] and best.step < 8
    assert is_alive([model, *(run.model for run in (start, middle, end, best, *kept))])
    assert distance(model, mlp(jax.random.key(0), WIDE)) == 0
    for run in (best, middle, *kept[:2]):
        assert_same_run(run, start.train(run.step))
    assert_same_run(start.train(), end)


class Checked(Regression):
    def loss(self, model, batch, *, step):
        loss = self.scale * squared_error(model, batch)
        return eqx.error_if(loss, (step == 11) & (self.scale == 1), "step eleven")


class CheckedManual(Manual):
    def train_step(self, model, optimizers, batch, *, key, step):
        def check(step):
            if step == 11:
                raise ValueError("step eleven")

        jax.debug.callback(check, step)
        return super().train_step(model, optimizers, batch, key=key)


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [(Checked(width=WIDE), {"accum": 3, **GENTLE}), (CheckedManual(), {})],
    ids=["accum", "manual"],
)
def test_an_error_inside_a_step_leaves_the_run_at_the_step_before(experiment, settings):
    start = sx.setup(experiment, batches(), max_steps=16, steps_per_call=8, **settings)
    with pytest.raises(Exception, match="step eleven") as caught:
        start.train()
    assert caught.value.step == 11 and is_alive(caught.value.run.model)
    assert_same_run(caught.value.run, start.train(10))
    assert "step eleven" in str(pickle.loads(pickle.dumps(caught.value)))


def test_an_error_inside_a_step_of_a_stacked_sweep():
    with pytest.raises(Exception, match="step eleven") as caught:
        sx.sweep(Checked(), batches(), {"scale": [0.5, 1.0]}, parallel=2, max_steps=16)
    assert (caught.value.step, caught.value.run.step) == (11, 10)


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(2, "gone", "shard"), ImportError("no", name="x"), KeyboardInterrupt()],
    ids=repr,
)
def test_an_error_that_carries_a_run_pickles_and_copies(error):
    def fail(run):
        raise error

    with pytest.raises((type(error), sx.Interrupted)) as caught:
        sx.train(Regression(), batches(), callbacks=[sx.every(3, fail)])
    raised = caught.value
    for twin in (pickle.loads(pickle.dumps(raised)), copy.copy(raised), copy.deepcopy(raised)):
        assert (type(twin), str(twin)) == (type(raised), str(raised))
    assert raised.run.step == 3


class Flaky:
    """Fails once, in place of the batch at `position`."""

    def __init__(self, position):
        self.position = position

    def __len__(self):
        return 8

    def __iter__(self):
        for i, batch in enumerate(batches()):
            if i == self.position:
                self.position = None
                raise OSError("disk")
            yield batch


@pytest.mark.parametrize(("accum", "steps_per_call"), [(1, None), (1, 2), (2, 8)])
def test_a_loader_that_raises(accum, steps_per_call):
    with pytest.raises(OSError, match="disk") as caught:
        sx.train(Regression(), Flaky(5), accum=accum, steps_per_call=steps_per_call)
    run = caught.value.run
    assert (run.step, run.stop_reason) == (5 // accum, "error")
    assert f"at step {run.step}" in caught.value.__notes__[0]
    assert_same_run(run.train(), sx.train(Regression(), batches(), accum=accum))


def test_a_schedule_that_raises():
    schedules = {"scale": lambda total: lambda t: 1 / (6 - t)}
    start = sx.setup(Regression(), batches(), schedules=schedules)
    with pytest.raises(ZeroDivisionError) as caught:
        start.train()
    assert_same_run(caught.value.run, start.train(5))


def test_a_callback_that_raises():
    with pytest.raises(ZeroDivisionError) as caught:
        sx.train(Regression(), batches(), callbacks=[sx.every(3, lambda run: 1 / 0)])
    assert_same_run(caught.value.run, sx.setup(Regression(), batches()).train(3))


def test_a_validation_that_raises_is_repeated_by_the_run_that_it_leaves():
    with pytest.raises(OSError, match="disk") as caught:
        sx.train(Regression(), batches(), val=Flaky(5), val_every=3)
    assert caught.value.run.step == 3
    whole = sx.train(Regression(), batches(), val=batches(), val_every=3)
    assert_same_run(caught.value.run.train(), whole)


def test_a_later_batch_that_the_loss_refuses():
    data = [*batches(5), {"x": batches()[0]["x"]}]
    with pytest.raises(KeyError, match="y") as caught:
        sx.train(Regression(), data, steps_per_call=2)
    assert_same_run(caught.value.run, sx.setup(Regression(), batches()).train(4))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"max_epochs": 3}, [8, 16, 24]),
        ({"max_epochs": 2, "accum": 2}, [4, 8]),
        ({"max_steps": 20}, [8, 16, 20]),
        ({"max_steps": 7, "accum": 3}, [3, 6, 7]),
        ({"max_steps": 12, "val_every": 5, "steps_per_call": 3}, [5, 10, 12]),
    ],
)
def test_validations_fall_on_their_steps(settings, steps):
    start = sx.setup(Regression(), batches(), val=batches(2, seed=1), **settings)
    history = start.train().history
    np.testing.assert_array_equal(history.steps("val/loss"), steps)
    expected = [start.train(step).evaluate(batches(2, seed=1))["loss"] for step in steps]
    np.testing.assert_array_equal(history["val/loss"], expected)


def test_a_callback_can_stop_the_run():
    stop = sx.every(3, lambda run: sx.STOP if run.step == 6 else None)
    run = sx.train(Regression(), batches(), callbacks=[stop])
    assert (run.step, run.stop_reason, run.train().step) == (6, "callback", 8)


def test_until():
    run = sx.setup(Regression(), batches()).train(3)
    assert (run.step, run.stop_reason, run.train(3).step) == (3, "until", 3)
    for until in (2, 9, 4.0):
        with pytest.raises(sx.SetupError, match="from 3 to the horizon, 8"):
            run.train(until)
