"""A score is compared only with scores that mean the same."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from tests.common import assert_same_run

ZERO = [np.zeros(1, np.float32)]
SGD = optax.sgd(0.125)


class TwoTerms(sx.Experiment):
    """The loss is least at `[batch, 1]`, where it is `weight / 8`."""

    weight: sx.Device[float] = 1.0

    def build_model(self, key):
        return jnp.zeros(2)

    def loss(self, p, batch):
        return (p[0] - batch[0]) ** 2 + self.weight * ((p[1] - 1) ** 2 + 0.125)

    def optimizer(self):
        return SGD


class ByStep(TwoTerms):
    def loss(self, p, batch, *, step):
        return p[0] ** 2 + (step > 4) * ((p[1] - 1) ** 2 + 0.125)


RAMP = {"weight": lambda total: lambda t: float(t > 4)}


@pytest.mark.parametrize(("experiment", "schedules"), [(TwoTerms(), RAMP), (ByStep(), None)])
def test_the_best_under_a_term_that_is_switched_on_late(tmp_path, experiment, schedules):
    settings = {"val": ZERO, "val_every": 2, "max_steps": 20, "patience": 3, "run_dir": tmp_path}
    run = sx.train(experiment, ZERO, schedules=schedules, **settings)
    assert (run.stop_reason, run.best().step, sx.load(experiment, tmp_path).step) == (
        "horizon",
        20,
        20,
    )


def test_a_resume_under_a_varying_weight_is_still_exact(tmp_path):
    waves = {"weight": lambda total: lambda t: 1 + t % 3}
    settings = {"val": ZERO, "val_every": 2, "max_steps": 60, "patience": 4, "schedules": waves}
    settings["optimizer"] = optax.sgd(0.4)  # It overshoots where the weight is large.
    whole = sx.train(TwoTerms(), ZERO, **settings)
    sx.setup(TwoTerms(), ZERO, run_dir=tmp_path, **settings).train(until=whole.step - 3)
    resumed = sx.train(TwoTerms(), ZERO, run_dir=tmp_path, resume=True, **settings)
    assert_same_run(resumed, whole)
    assert_same_run(resumed.best(), whole.best())


@pytest.mark.parametrize("by_resume", [False, True])
def test_harder_data_gets_a_new_best_and_new_patience(tmp_path, by_resume):
    settings = {"val_every": 1, "patience": 2, "run_dir": tmp_path}
    run = sx.train(TwoTerms(weight=0.0), ZERO, val=ZERO, max_steps=9, **settings)
    assert (run.step, run.stop_reason) == (3, "patience")
    harder = [np.full(1, 50, np.float32)]
    if by_resume:
        run = sx.train(run.experiment, harder, val=harder, max_steps=9, resume=True, **settings)
    else:
        assert run.replace().train().step == 3
        run = run.replace(loader=harder, val=harder).train()
    assert (run.step, run.best().step, sx.load(TwoTerms, tmp_path).step) == (9, 9, 9)


def test_a_best_that_is_still_better_on_new_data_stays():
    settings = {"val_every": 1, "max_steps": 2}
    run = sx.train(TwoTerms(weight=0.0), ZERO, val=ZERO, **settings)
    run = run.replace(loader=[np.full(1, 50.0)], val=[np.full(1, -1.0)], max_steps=5).train()
    assert run.best().step == 1


def test_a_best_that_later_steps_never_met_is_not_the_default(tmp_path):
    sx.train(TwoTerms(), ZERO, val=ZERO, max_steps=2, run_dir=tmp_path)
    sx.train(TwoTerms(), ZERO, max_steps=5, run_dir=tmp_path, resume=True)
    assert (sx.load(TwoTerms, tmp_path).step, sx.load(TwoTerms, tmp_path, "best").step) == (5, 2)


def test_min_delta_ends_a_fit_that_has_converged_and_cuts_its_rate():
    """After `t` steps the loss exceeds its least by `(9 / 16) ** t`."""
    settings = {"val": ZERO, "val_every": 1, "max_steps": 20, "patience": 2}
    assert sx.train(TwoTerms(), ZERO, **settings).stop_reason == "horizon"
    run = sx.train(TwoTerms(), ZERO, min_delta=0.1, **settings)
    assert (run.step, run.stop_reason, run.best().step) == (7, "patience", 7)
    settings["optimizer"] = sx.optim.OptimizerConfig(optimizer_type="sgd", learning_rate=0.125)
    settings["schedules"] = {"learning_rate": sx.on_plateau(0.125, factor=0.5, patience=0)}
    run = sx.train(TwoTerms(), ZERO, min_delta=0.1, **settings)
    assert run.history["learning_rate"][:5].tolist() == [0.125] * 4 + [0.0625]


def test_a_sweep_of_a_weight_in_the_loss_has_no_best_by_that_loss():
    settings = {"val": ZERO, "max_steps": 20, "val_every": 20}
    over = {"weight": [0.0, 1.0]}
    runs = sx.sweep(TwoTerms(), ZERO, over, **settings)
    with pytest.raises(sx.SetupError, match="weight"):
        runs.best()
    assert "*" not in runs.table()
    assert (
        sx.sweep(TwoTerms(), ZERO, over, monitor="loss", **settings).best().experiment.weight == 0
    )
