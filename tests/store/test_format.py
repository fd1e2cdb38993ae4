"""Every version must load and resume the runs that each format wrote."""

import shutil
from pathlib import Path

import chex
import jax
import numpy as np

import substrax_eqx as sx
from tests.store.format_1 import make, make_buffered
from tests.store.format_2 import make as make_2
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
    # The stored best, of step 2, led only because `scale` was still small there.
    unscaled = run.history["val/loss"] / [1, 4, 6, 8, 10, 12]
    assert (run.step, run.best().step) == (12, run.history.steps("val/loss")[unscaled.argmin()])

    def arrays(run):
        trained = {name: run.history[name] for name in run.history if name != "val/loss"}
        trained["grad_norm"] = trained["grad_norm"][-5:]  # The stored steps have none.
        return jax.tree.leaves((run.model, run.state, run.optimizer, trained))

    # The first five steps may have been rounded by another compiler.
    chex.assert_trees_all_close(arrays(run), arrays(whole), rtol=1e-5)
    # The average goes on from the stored one, which still has a share of the initial weights.
    start, share = make.setup().model, 0.5**12
    expected = (1 - share) * whole.ema_model.x + share * start.x
    np.testing.assert_allclose(run.ema_model.x, expected, rtol=1e-5)
    assert run.history["val/loss"][-1] == run.evaluate([np.zeros(2, np.float32)])["loss"]
    assert [row["step"] for row in read_lines(path / "metrics.jsonl")] == [*range(1, 13)]
    assert sx.load(make.Approach(), path, "latest").history == run.history


def test_format_1_with_buffers_resumes_and_stops_their_decay(tmp_path):
    path = shutil.copytree(STORED.with_name("buffered"), tmp_path / "run")
    saved = sx.load(make_buffered.Buffered(), path)
    assert (saved.model["table"], saved.ema_model["table"]) == (2 / 4, 2 / 4 + 1 / 4 + 0.5 / 2)
    run = make_buffered.setup(run_dir=path, resume=True).train()
    assert (run.step, run.model["table"], run.model["kept"].tree[0]) == (4, 2 / 4, 1 / 4)
    assert run.model["w"] != saved.model["w"]


def test_format_2_loads_and_resumes(tmp_path):
    stored = Path(make_2.__file__).with_name("run")
    before = contents(stored)
    halfway = make_2.halfway()
    loaded = sx.load(make_2.Moved, stored, "latest")
    assert (loaded.step, loaded.experiment.label, loaded.experiment.scale) == (5, "moved", 5)
    assert (loaded.experiment.centre.tolist(), loaded.model.table.min()) == ([1, -1], 1)
    assert sx.load(make_2.Moved, stored, "best").step == halfway.best().step
    assert contents(stored) == before

    settings = {"run_dir": shutil.copytree(stored, tmp_path / "run"), "resume": True, "accum": 2}
    experiment = make_2.Moved(**make_2.EXPERIMENT)
    resumed = sx.setup(experiment, make.Counting(), **settings, **make_2.SETTINGS)
    assert "Changed" not in sx.binding_report(resumed)

    def arrays(run):
        held = (run.params, run.state, run.eval_state, run.ema_model.x, run.optimizer, run.history)
        return jax.tree.leaves(held)

    chex.assert_trees_all_close(arrays(resumed.train()), arrays(halfway.train()), rtol=1e-5)
