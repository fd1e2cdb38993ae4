import pickle

import chex
import jax
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches


@pytest.fixture(scope="module")
def start():
    schedules = {
        "scale": lambda total: lambda t: t,
        "learning_rate": lambda total: lambda t: 1 / 64,
    }
    return sx.setup(Regression(), batches(), val=batches(2), val_every=3, schedules=schedules)


def test_names_values_and_steps(start):
    run = start.train()
    history = run.history
    assert set(history) == {"loss", "grad_norm", "learning_rate", "device/scale", "val/loss"}
    assert all(type(values) is np.ndarray for values in history.values())
    assert history.steps("loss").tolist() == history["device/scale"].tolist() == [*range(1, 9)]
    assert history.steps("val/loss").tolist() == [3, 6, 8]
    assert history.at(4).keys() == history.keys() - {"val/loss"}
    assert (run.experiment.scale, start.experiment.scale) == (8, 1)
    assert "val/loss: 3" in repr(history) and not start.history


def test_a_missing_name(start):
    with pytest.raises(KeyError, match="Did you mean 'val/loss'"):
        start.train().history["val_loss"]


def test_it_cannot_be_changed(start):
    with pytest.raises(ValueError, match="read-only"):
        start.train().history["loss"][0] = 0


def test_two_futures_of_one_history_share_nothing():
    def extended(history, step, value):
        return history.extended(np.array([step]), {"x": np.array([value])})

    past = extended(sx.History(), 1, 1.0)
    one, other = extended(past, 2, 2.0), extended(past, 2, 3.0)
    assert [h["x"].tolist() for h in (past, one, other)] == [[1], [1, 2], [1, 3]]


def test_it_is_a_pytree(start):
    history = start.train().history
    doubled = jax.tree.map(lambda x: 2 * x, history)
    np.testing.assert_array_equal(doubled["val/loss"], 2 * history["val/loss"])
    np.testing.assert_array_equal(doubled.steps("val/loss"), [3, 6, 8])
    assert jax.tree.map(len, history)["loss"] == 8
    assert history == pickle.loads(pickle.dumps(history)) != doubled
    chex.assert_trees_all_equal(history, start.train(4).train().history)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(history, doubled)


def test_plot(start):
    from matplotlib import pyplot

    history = start.train().history
    figure = history.plot("loss", "val/loss")
    pyplot.close(figure)
    (axes,) = figure.axes
    np.testing.assert_array_equal(axes.lines[1].get_xydata().T, [[3, 6, 8], history["val/loss"]])
