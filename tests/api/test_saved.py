"""`sx.read` and `sx.compare`."""

import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches
from tests.store.format_1 import make
from tests.store.helpers import plain
from tests.store.test_format import STORED


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    settings = {"val": batches(1), "checkpoint_every": 4, "keep": 2}
    return {
        folder / f"<{scale}>": plain(
            Regression(scale=scale), run_dir=folder / f"<{scale}>", **settings
        ).train()
        for scale in (1.0, 0.5)
    }


def test_read_needs_no_experiment(runs):
    _, (path, run) = runs.items()
    saved = sx.read(str(path))
    assert (saved.history, saved.checkpoints) == (run.history, [4, 8])
    assert (saved.fields, saved.settings["keep"]) == ({"width": 8, "scale": 0.5}, 2)
    assert saved.report == sx.binding_report(run)
    np.testing.assert_array_equal(saved.arrays()["layers.0.weight"], run.model.layers[0].weight)
    earlier = plain(Regression(scale=0.5)).train(until=4).model.layers[1].bias
    np.testing.assert_array_equal(saved.arrays(4)["layers.1.bias"], earlier)
    with pytest.raises(sx.CheckpointError, match=r"\[4, 8\]"):
        saved.arrays(5)
    with pytest.raises(sx.CheckpointError, match="holds no run"):
        sx.read(path.parent)


def test_read_opens_format_1():
    saved = sx.read(STORED)
    assert (saved.step, saved.fields["power"]) == (5, 2)
    np.testing.assert_array_equal(saved.arrays()["table"], make.TABLE)


def test_compare_shows_what_differs_and_the_scores(runs):
    (path, first), (_, second) = runs.items()
    comparison = sx.compare([path, second])
    header, *rows = (line.split() for line in str(comparison).splitlines() if line.strip("-─ "))
    assert header == ["run", "scale", "step", "loss", "val/loss"]
    assert [row[1] for row in rows] == ["1", "0.5"]
    assert rows[0][-1] == f"{first.history['val/loss'][-1]:.4g}"
    assert "&lt;1.0&gt;" in comparison._repr_html_()
    lines = comparison.plot("loss").axes[0].lines
    np.testing.assert_array_equal(lines[1].get_ydata(), second.history["loss"])
    with pytest.raises(KeyError, match="val/loss"):
        comparison.plot("val/los")
