import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, Stateful, batches, squared_error
from tests.step.reference import distance, joined, plain_loop

ADAM = OptimizerConfig(learning_rate=0.01)


def poisoned(*positions, count=8):
    data = batches(count)
    for i in positions:
        data[i] = data[i] | {"x": np.full((8, 3), np.nan, np.float32)}
    return data


def everything(run):
    return run.model, run.state, run.optimizer, run.ema_model


@pytest.mark.parametrize("steps_per_call", [1, 8])
@pytest.mark.parametrize("bad", [0, 4, 7])
def test_raise_carries_the_last_good_run(bad, steps_per_call):
    start = sx.setup(Regression(), poisoned(bad), steps_per_call=steps_per_call)
    with pytest.raises(sx.DivergenceError, match=f"loss is nan at step {bad + 1}") as caught:
        start.train()
    run = caught.value.run
    assert (caught.value.step, run.step, run.stop_reason) == (bad + 1, bad, "diverged")
    assert distance(run.model, plain_loop(start.model, batches()[:bad])[0]) < 1e-6
    assert len(run.history["loss"]) == bad
    assert pickle.loads(pickle.dumps(caught.value)).step == bad + 1


@pytest.mark.parametrize("accum", [1, 2])
def test_skip_advances_the_step_but_no_state(accum):
    start = sx.setup(
        Stateful(), poisoned(2), accum=accum, on_nonfinite="skip", optimizer=ADAM, ema=0.5
    )
    before = start.train(2 // accum)
    after = before.train(before.step + 1)
    assert distance(everything(before), everything(after)) == 0
    assert (before.skipped, after.skipped) == (0, 1) and np.isnan(after.history["loss"][-1])
    assert distance(everything(after.train()), everything(start.train())) == 0
    assert distance(after.train().model, after.model) > 0


def test_skipping_equals_leaving_the_whole_step_out():
    start = sx.setup(Regression(), poisoned(3), accum=2, on_nonfinite="skip")
    kept = joined(batches()[:2] + batches()[4:], 2)
    assert distance(start.train().model, plain_loop(start.model, kept)[0]) < 1e-6


def test_schedules_go_on_through_a_skip():
    schedules = {"learning_rate": lambda total: lambda t: t / 100}
    start = sx.setup(Regression(), poisoned(0, count=2), on_nonfinite="skip", schedules=schedules)
    expected, _ = plain_loop(start.model, batches(2)[1:], optimizer=optax.sgd(0.02))
    assert distance(start.train().model, expected) < 1e-6


@pytest.mark.parametrize("steps_per_call", [None, 7])
def test_100_skips_in_a_row_raise(steps_per_call):
    good, bad = poisoned(1, count=2)
    settings = {"on_nonfinite": "skip", "steps_per_call": steps_per_call}
    assert sx.train(Regression(), ([bad] * 99 + [good]) * 2, **settings).skipped == 198
    with pytest.raises(sx.DivergenceError, match="100 skipped steps in a row") as caught:
        sx.train(Regression(), [good] + [bad] * 100 + [good] * 5, **settings)
    assert caught.value.step == 101
    assert distance(caught.value.run.model, sx.train(Regression(), [good]).model) == 0


def test_an_infinite_loss_with_finite_gradients():
    class FailedSolve(Regression):
        def loss(self, model, batch, *, step):
            return squared_error(model, batch) + jnp.where(step == 3, jnp.inf, 0)

    with pytest.raises(sx.DivergenceError, match="loss is inf at step 3"):
        sx.train(FailedSolve(), batches())


def test_a_finite_loss_with_a_nan_gradient():
    class Root(Regression):
        def loss(self, model, batch):
            return jnp.sqrt(0 * squared_error(model, batch))

    with pytest.raises(sx.DivergenceError, match=r"loss is 0, but the gradient .* at step 1"):
        sx.train(Root(), batches())


def test_a_gradient_whose_norm_overflows_is_still_finite():
    config = OptimizerConfig(optimizer_type="sgd", learning_rate=1e-31)
    start = sx.setup(Regression(scale=1e30), batches(), optimizer=config)
    assert distance(start.train().model, plain_loop(start.model, batches())[0]) < 1e-5


def test_apply_if_finite_never_runs_out_of_patience():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=2)
    data = poisoned(2, 3, 4, 5)
    start = sx.setup(Regression(), data, optimizer=optimizer, on_nonfinite="skip")
    assert np.isnan(plain_loop(start.model, data, optimizer=optimizer)[0].layers[0].bias).all()
    assert distance(start.train().model, plain_loop(start.model, data[:2] + data[6:])[0]) < 1e-6
