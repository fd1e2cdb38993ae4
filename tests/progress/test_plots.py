import io

import numpy as np
import pytest
from matplotlib import pyplot

import substrax_eqx as sx


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def history_of(**series):
    history = sx.History()
    for name, (steps, values) in series.items():
        history = history.extended(np.asarray(steps), {name: np.asarray(values)})
    return history


def panels(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=20)  # Some faults show only on drawing.
    return {axes.get_title(): axes for axes in figure.axes}


def test_training_and_validation_share_a_panel_at_their_own_steps():
    each = [1, 2, 3, 4], [4.0, 3.0, 2.0, 1.0]
    names = ("loss", "learning_rate", "learning_rate/head", "device/$x_")
    history = history_of(**dict.fromkeys(names, each), **{"val/loss": ([2, 4], [5.0, 6.0])})
    drawn = panels(history.plot())
    assert list(drawn) == ["loss", "learning_rate", "device/$x_"]
    train, val = (line.get_xydata().T.tolist() for line in drawn["loss"].lines)
    assert (train, val) == (list(each), [[2, 4], [5, 6]])
    assert [t.get_text() for t in drawn["loss"].get_legend().get_texts()] == ["loss", "val/loss"]
    assert list(panels(history.plot("learning_rate/head"))) == ["learning_rate/head"]
    with pytest.raises(KeyError, match="Did you mean 'val/loss'"):
        history.plot("val_loss")


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([100, np.nan, 1], "log"),
        ([2, 1.5, 1], "linear"),
        ([9, 1, -1], "linear"),
        ([np.inf] * 3, "linear"),
    ],
)
def test_the_scale_suits_the_loss(values, scale):
    assert panels(history_of(loss=([1, 2, 3], values)).plot())["loss"].get_yscale() == scale


def test_a_long_run_is_drawn_as_means_and_a_skipped_step_leaves_no_gap():
    steps = np.arange(1, 100_001)
    losses = np.where(steps % 20 == 7, np.nan, 3.0)
    (line,) = panels(history_of(loss=(steps, losses)).plot())["loss"].lines
    assert 1000 < len(line.get_xdata()) <= 2000
    assert 0 < line.get_xdata()[0] < 100 and 99_900 < line.get_xdata()[-1] <= 100_000
    np.testing.assert_array_equal(line.get_ydata(), 3.0)


def test_a_series_of_vectors_has_a_line_for_each_entry():
    history = history_of(**{"device/weights": ([1, 2], [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])})
    lines = panels(history.plot())["device/weights"].lines
    assert [line.get_ydata().tolist() for line in lines] == [[1, 4], [2, 5], [3, 6]]


def test_an_empty_history_gives_an_empty_figure():
    assert not panels(sx.History().plot())


def test_the_range_test_marks_its_suggestion():
    rates, losses = np.geomspace(1e-4, 1, 5), np.array([2, 1.9, 1, 0.5, 1e6])
    axes = panels(sx.RangeTest(rates, losses, 0.01).plot())[""]
    curve, marker = axes.lines
    np.testing.assert_array_equal(curve.get_xydata().T, [rates, losses])
    assert (marker.get_xdata()[0], axes.get_xscale()) == (0.01, "log")
    assert axes.get_ylim()[0] < 0.5 and 2 < axes.get_ylim()[1] < 5
