"""Several validation sets, validation without batches, and validation at step 0."""

import jax
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._loop.observers.bar import status
from tests.common import Regression, assert_same_run, batches, dataset, squared_error
from tests.store.helpers import plain, read_lines, saved_steps

CLEAN = batches(1, seed=1)
SHIFTED = [{**CLEAN[0], "y": -CLEAN[0]["y"]}]  # It gets worse as the model learns.
BOTH = {"clean": CLEAN, "shifted": SHIFTED}


class NoBatches(Regression):
    def loss(self, model, batch, *, key):
        assert batch is None
        return model(jax.random.normal(key, (3,))) ** 2


def test_each_set_is_recorded_under_its_name():
    seen = []
    run = plain(val=BOTH, val_every=4, callbacks=[sx.every(4, seen.append)]).train()
    for name, (batch,) in BOTH.items():
        expected = [squared_error(earlier.model, batch) for earlier in seen]
        np.testing.assert_allclose(run.history[f"val/{name}/loss"], expected, rtol=1e-6)
    assert "val/loss" not in run.history and "val/shifted/loss" in str(run)
    assert status(run.history, None).endswith(f"val {run.history['val/clean/loss'][-1]:.3g}")
    (axes,) = run.history.plot("loss", "val/clean/loss", "val/shifted/loss").axes
    assert len(axes.lines) == 3
    pytest.importorskip("matplotlib.pyplot").close(axes.figure)


@pytest.mark.parametrize(
    ("names", "monitor", "best"),
    [
        ("clean shifted", None, 8),
        ("clean shifted", "loss", 8),
        ("clean shifted", "shifted/loss", 4),
        ("clean shifted", ("val/shifted/loss", "max"), 8),
        ("train val", None, 8),
        ("train val", "val/loss", 4),
        ("val train", None, 8),
        ("val train", "val/train/loss", 4),
    ],
)
def test_monitor_names_a_set(names, monitor, best):
    val = dict(zip(names.split(), BOTH.values(), strict=True))
    assert plain(val=val, val_every=4, monitor=monitor).train().best().step == best


def test_a_sweep_is_ranked_by_the_monitored_set():
    over = {"learning_rate": [0.001, 0.1]}
    runs = sx.sweep(Regression(), batches(), over, val=BOTH)
    assert runs.best() is runs[1]
    runs = sx.sweep(Regression(), batches(), over, val=BOTH, monitor="shifted/loss")
    assert runs.best() is runs[0] and "val/shifted/loss" in runs.table()


class Loader:
    def __iter__(self):
        return iter(CLEAN)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"val": [CLEAN, SHIFTED]}, r"list of loaders.*val=\{'clean'"),
        ({"val": (sx.ArrayLoader(dataset(), 8), Loader())}, r"tuple of loaders.*val=\{'clean'"),
        ({"val": CLEAN[0]}, r"loader must yield batches, and a dict.*\[batch\]"),
        ({"val": {"x": [[1.0, 2, 3]], "y": [1.0]}}, "loader must yield batches, and a dict"),
        ({"val": {}}, "must yield batches"),
        ({"val": {"a": CLEAN, "b": CLEAN[0]}}, "loader 'b' must yield batches"),
        ({"val": {"a": CLEAN, "b": []}}, "loader 'b' is empty"),
        ({"val": {"a": iter(CLEAN)}}, r"val\['a'\] is a one-shot"),
        ({"val": {"a/b": CLEAN}}, "name without '/'"),
        ({"val": BOTH, "monitor": "shiftd/loss"}, "Did you mean 'shifted/loss'"),
        ({"val_at_start": True}, "val_at_start needs val="),
        ({"patience": 2}, "patience needs val=.*monitor='train/loss'"),
        ({"monitor": ("score", "max")}, "monitor needs val="),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(sx.SetupError, match=message):
        plain(**settings)


def test_a_training_series_needs_no_val():
    schedules = {"learning_rate": sx.on_plateau(0.1)}
    run = plain(monitor="train/loss", val_every=2, patience=2, schedules=schedules)
    assert "on plateau" in str(run)


def test_validation_without_batches():
    run = sx.train(NoBatches(), None, max_steps=2, val=[None] * 3)
    stream = jax.random.fold_in(jax.random.split(jax.random.key(0))[1], 1)
    losses = [
        NoBatches().loss(run.model, None, key=jax.random.fold_in(stream, i)) for i in range(3)
    ]
    np.testing.assert_allclose(run.history["val/loss"], [np.mean(losses)], rtol=1e-5)
    np.testing.assert_allclose(run.evaluate([None])["loss"], losses[0], rtol=1e-5)


def test_step_zero_is_logged_can_be_the_best_and_survives_a_resume(tmp_path):
    settings = {"val": SHIFTED, "val_every": 4, "val_at_start": True}
    start = plain(**settings)
    whole = start.train()
    assert whole.history.steps("val/loss").tolist() == [0, 4, 8]
    assert whole.history["val/loss"][0] == start.evaluate(SHIFTED)["loss"]
    assert_same_run(whole.best().train(), whole)
    for until in (0, 0, 3, None):
        run = plain(run_dir=tmp_path, resume=True, keep=1, **settings).train(until)
    assert_same_run(run, whole)
    assert (run.best().step, sx.load(Regression(), tmp_path).step) == (0, 0)
    assert saved_steps(tmp_path) == [0, 8]
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert rows[0] == {"step": 0, "val/loss": whole.history["val/loss"][0]}
    assert [row["step"] for row in rows] == [0, 3, 4, 8]


def test_a_field_named_val_at_start_is_no_setting():
    class Old(Regression):
        val_at_start: str = "mine"

    assert "val/loss" not in plain(Old(), val=CLEAN).train(until=0).history


def test_the_report_says_how_to_validate_less_often():
    def report(count, **settings):
        run = sx.setup(Regression(), batches(count), max_epochs=500, **settings)
        return " ".join(sx.binding_report(run).split())

    assert "only 2 steps. To validate less often, pass val_every=50" in report(2, val=CLEAN)
    for quiet in (report(2), report(2, val=CLEAN, val_every=2), report(10, val=CLEAN)):
        assert "less often" not in quiet
