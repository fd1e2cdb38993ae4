import math

import chex
import equinox as eqx
import jax
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run, batches, squared_error
from tests.store.helpers import plain, saved_steps, scripted


def test_on_plateau_follows_its_rule():
    # 0.99995 is within the threshold of 1, so it is no gain.
    scores = [1, 0.99995, 1, 0.5, math.nan, 0.6, 0.6, 0.6, 0.6]
    schedules = {
        "learning_rate": sx.on_plateau(0.08, factor=0.5, patience=1),
        "scale": sx.on_plateau(lambda total: lambda t: t, factor=0.25, patience=3),
    }
    history = scripted(scores, schedules=schedules).train().history
    rates = np.float32([0.08] * 3 + [0.04] * 3 + [0.02] * 2 + [0.01])
    np.testing.assert_array_equal(history["learning_rate"], rates)
    assert history["device/scale"].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9 / 4]


@pytest.mark.parametrize("patience", [0, 2])
@pytest.mark.parametrize("offset", [5, -5])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_on_plateau_equals_pytorch(mode, offset, patience):
    torch = pytest.importorskip("torch")
    scores = offset + np.random.default_rng(0).normal(0, 5e-4, 60).cumsum()
    scores[7] = math.nan
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.1, patience)
    rates = []
    for score in scores:
        rates.append(optimizer.param_groups[0]["lr"])
        reference.step(score)
    schedules = {"learning_rate": sx.on_plateau(0.1, patience=patience)}
    run = scripted(scores, mode, schedules=schedules).train()
    assert len(set(rates)) > 2
    np.testing.assert_array_equal(run.history["learning_rate"], np.float32(rates))


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_patience_counts_validations_without_gain(mode, sign):
    scores = [sign * x for x in (3, 4, 2, 2, math.nan, 5, 1, 1)]
    run = scripted(scores, mode, patience=3).train()
    assert (run.step, run.stop_reason) == (6, "patience")
    assert_same_run(run.best(), scripted(scores, mode).train(until=3))
    assert run.train().step == 6


def test_numpy_scores_and_factors_can_be_saved(tmp_path):
    scores = np.float32([2, 1, 3, 3, 3, 3])
    schedules = {"learning_rate": sx.on_plateau(0.1, factor=np.float32(0.3), patience=0)}
    settings = {"schedules": schedules, "patience": 3}
    for until in (3, None):
        run = scripted(scores, run_dir=tmp_path, resume=True, **settings).train(until)
    assert_same_run(run, scripted(scores, **settings).train())
    assert (run.step, run.best().step) == (5, 2)


def test_the_best_run_trains_on_as_it_did():
    run = scripted([3, 1, 2, 2]).train()
    assert_same_run(run.best().train(), run)


def test_there_is_no_best_without_a_finite_validation():
    for run in (plain().train(), scripted([math.nan, math.inf]).train()):
        with pytest.raises(sx.SetupError, match="no best"):
            run.best()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 2}, "patience needs val="),
        ({"monitor": "loss"}, "monitor needs val="),
        ({"schedules": {"scale": sx.on_plateau(1.0)}}, "needs val="),
        ({"val": batches(1), "monitor": ("los", "min")}, "Did you mean 'loss'"),
        ({"val": batches(1), "monitor": "accuracy"}, r"\('accuracy', 'max'\)"),
        ({"resume": True}, "resume needs run_dir="),
    ],
)
def test_what_is_missing_is_a_setup_error(settings, message):
    with pytest.raises(sx.SetupError, match=message):
        plain(**settings)


def test_ema_is_the_moving_average_and_inference_uses_it():
    seen, val = [], batches(1, seed=1)
    start = plain(ema=0.75, val=val, callbacks=[sx.every(1, lambda run: seen.append(run.params))])
    run = start.train()
    weights = 0.75 ** np.arange(len(seen))[::-1]
    average = jax.tree.map(lambda *steps: np.average(steps, axis=0, weights=weights), *seen)
    chex.assert_trees_all_close(eqx.filter(run.ema_model, eqx.is_array), average, atol=2e-7)
    loss = pytest.approx(float(squared_error(run.ema_model, val[0])), rel=1e-6)
    assert run.history["val/loss"][-1] == run.evaluate(val)["loss"] == loss
    assert float(squared_error(run.model, val[0])) != loss
    np.testing.assert_allclose(run.predict(val), jax.vmap(run.ema_model)(val[0]["x"]), atol=2e-7)
    assert plain().ema_model is None


def test_callbacks_get_lasting_runs_at_their_steps_and_can_stop(tmp_path):
    seen = []
    stop = sx.every(7, lambda run: sx.STOP)
    run = plain(callbacks=[sx.every(3, seen.append), stop], run_dir=tmp_path).train()
    assert (run.step, run.stop_reason, saved_steps(tmp_path)) == (7, "callback", [7])
    assert [earlier.step for earlier in seen] == [3, 6]
    assert_same_run(seen[0], plain().train(until=3))
    assert_same_run(run.train(), plain().train())


def test_a_callback_that_raises_leaves_a_saved_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        plain(callbacks=[sx.every(3, lambda run: 1 / 0)], run_dir=tmp_path).train()
    assert sx.load(Regression(), tmp_path).step == 3
