import math
import shutil
import time

import chex
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx._loop.observers import saving
from tests.common import Regression, assert_same_run, batches
from tests.scale.experiments import Wide
from tests.store import scenarios
from tests.store.helpers import Scripted, flip_bit, plain, saved_steps, scripted

SCORES = [5, 3, 4, 1, math.nan, 2, 6]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    return path, scripted(SCORES, run_dir=path, checkpoint_every=1).train()


def test_the_best_few_and_the_latest_are_kept(saved):
    assert saved_steps(saved[0]) == [2, 4, 6, 7]


def test_by_default_each_new_best_and_the_end_are_saved(tmp_path):
    scripted([1, 2, 0, 3, 4, 0, 0], "max", run_dir=tmp_path, keep=2).train()
    assert saved_steps(tmp_path) == [4, 5, 7]


def test_without_validation_the_newest_are_kept(tmp_path):
    plain(run_dir=tmp_path, checkpoint_every=3, keep=2).train()
    assert saved_steps(tmp_path) == [6, 8]


def test_by_default_time_brings_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PERIOD_SECONDS", 0)
    plain(run_dir=tmp_path, steps_per_call=4).train()
    assert saved_steps(tmp_path)[0] < 8


def test_a_large_state_is_saved_on_time_once_its_buffer_is_ready(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PERIOD_SECONDS", 0)
    unhurried = sx.every(1, lambda run: time.sleep(0.05))
    plain(Wide(), run_dir=tmp_path, callbacks=[unhurried]).train()
    assert saved_steps(tmp_path)[0] < 8


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"mesh": "all", "fsdp": True}], ids=["one device", "fsdp"])
def test_large_checkpoints_share_a_buffer_and_keep_their_own_steps(layout, tmp_path):
    noisy = optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.01))  # It holds a key.
    settings = {"optimizer": noisy, "max_steps": 4, **layout}
    whole = sx.train(Wide(), batches(), run_dir=tmp_path, checkpoint_every=1, keep=4, **settings)
    start = sx.setup(Wide(), batches(), **settings)
    for step in (1, 2, 3):
        expected = start.train(until=step).params
        chex.assert_trees_all_equal(sx.load(Wide(), tmp_path, step).params, expected)
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    assert_same_run(sx.train(Wide(), batches(), run_dir=tmp_path, resume=True, **settings), whole)


def test_the_best_outlives_the_history_that_ranked_it(saved, tmp_path):
    path = shutil.copytree(saved[0], tmp_path / "run")
    shutil.rmtree(path / "history")
    with pytest.warns(UserWarning, match="without that series"):
        scripted([*SCORES, 9], run_dir=path, resume=True, keep=1).train()
    assert saved_steps(path) == [4, 8]


@pytest.mark.parametrize(("which", "step"), [(None, 4), ("best", 4), ("latest", 7), (2, 2)])
def test_load(saved, which, step):
    run = sx.load(Scripted(scores=tuple(SCORES)), saved[0], which)
    expected = scripted(SCORES).train(until=step)
    assert (run.step, run.total_steps, run.history) == (step, 7, expected.history)
    chex.assert_trees_all_equal(run.params, expected.params)
    np.testing.assert_array_equal(run.predict(batches(2)), expected.predict(batches(2)))


def test_load_gives_the_average_layer_state_and_scheduled_values(tmp_path):
    run = scenarios.setup("array", run_dir=tmp_path).train(until=6)
    loaded = sx.load(scenarios.Everything(), tmp_path, "latest")
    assert loaded.experiment.scale == run.experiment.scale != 1
    assert loaded.evaluate(batches(2, seed=1))["loss"] == run.history["val/loss"][-1]
    assert "inference" in str(loaded)
    with pytest.raises(sx.SetupError, match="resume=True"):
        loaded.train()


@pytest.mark.parametrize("which", [3, "last", 2.0, True])
def test_load_names_the_steps_that_there_are(saved, which):
    with pytest.raises(sx.SetupError, match=r"a step in \[2, 4, 6, 7\]"):
        sx.load(Scripted(), saved[0], which)


def test_load_refuses_another_model_and_an_empty_place(saved, tmp_path):
    with pytest.raises(sx.SetupError, match="GraphConst width was 8, and is now 4"):
        sx.load(Scripted(width=4), saved[0])
    with pytest.raises(sx.SetupError, match="holds no run"):
        sx.load(Scripted(), tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_load_has_no_best_without_validation(tmp_path):
    plain(run_dir=tmp_path).train()
    with pytest.raises(sx.SetupError, match="no validation"):
        sx.load(Regression(), tmp_path, "best")


def test_a_damaged_best_is_not_replaced_silently(saved, tmp_path):
    path = shutil.copytree(saved[0], tmp_path / "run")
    flip_bit(path / "checkpoints/4/checkpoint.json")
    with pytest.raises(sx.CheckpointError, match="The best checkpoint is damaged"):
        sx.load(Scripted(), path)
    with pytest.warns(UserWarning, match="The best checkpoint is damaged"):
        assert scripted(SCORES, run_dir=path, resume=True).step == 7
