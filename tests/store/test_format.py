"""Every version must load and resume the run that format 1 wrote."""

import shutil
from pathlib import Path

import chex
import jax
import numpy as np

import substrax_eqx as sx
from tests.store.format_1 import make, make_buffered
from tests.store.helpers import contents, read_lines

STORED = Path(make.__file__).with_name("run")


def test_format_1_loads():
    before = contents(STORED)
    best, latest = (sx.load(make.Approach(blank=True), STORED, w) for w in ("best", "latest"))
    assert (best.step, latest.step, latest.total_steps) == (2, 5, 12)
    assert latest.model.x.tolist() == [0.7481496930122375, 0.7690114378929138]
    assert (latest.state.get(latest.model.calls), latest.experiment.scale) == (5, 5)
    assert latest.history["loss"][0] == 0.75**2 + 1.75**2 + 3**2
    np.testing.assert_array_equal(latest.model.table, make.TABLE)
    assert contents(STORED) == before


def test_format_1_resumes(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "run")
    resumed = make.setup(run_dir=path, resume=True)
    assert resumed.step == 5
    run, whole = resumed.train(), make.setup().train()
    assert (run.step, run.stop_reason, run.best().step) == (10, "patience", 2)
    assert run.history["learning_rate"].tolist() == [0.25] * 6 + [0.125] * 4

    def arrays(run):
        trained = {name: run.history[name] for name in run.history if name != "val/loss"}
        trained["grad_norm"] = trained["grad_norm"][-5:]  # The stored steps have none.
        return jax.tree.leaves((run.model, run.state, run.optimizer, trained))

    # The first five steps may have been rounded by another compiler.
    chex.assert_trees_all_close(arrays(run), arrays(whole), rtol=1e-5)
    # The average goes on from the stored one, which still has a share of the initial weights.
    start, share = make.setup().model, 0.5**10
    expected = (1 - share) * whole.ema_model.x + share * start.x
    np.testing.assert_allclose(run.ema_model.x, expected, rtol=1e-5)
    assert run.history["val/loss"][-1] == run.evaluate([np.zeros(2, np.float32)])["loss"]
    assert [row["step"] for row in read_lines(path / "metrics.jsonl")] == [*range(1, 11)]
    assert sx.load(make.Approach(), path, "latest").history == run.history


def test_format_1_with_buffers_resumes_and_stops_their_decay(tmp_path):
    path = shutil.copytree(STORED.with_name("buffered"), tmp_path / "run")
    saved = sx.load(make_buffered.Buffered(), path)
    assert (saved.model["table"], saved.ema_model["table"]) == (2 / 4, 2 / 4 + 1 / 4 + 0.5 / 2)
    run = make_buffered.setup(run_dir=path, resume=True).train()
    assert (run.step, run.model["table"], run.model["kept"].tree[0]) == (4, 2 / 4, 1 / 4)
    assert run.model["w"] != saved.model["w"]
