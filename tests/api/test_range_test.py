import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.examples import digits
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, batches
from tests.scale.experiments import Everything, Manual


def sgd(rate):
    return OptimizerConfig(optimizer_type="sgd", learning_rate=rate)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_the_suggestion_trains_digits(kind):
    experiment = digits.Digits(smoothing=0.0)
    train, val = digits.data(experiment)

    def settings(rate):
        config = OptimizerConfig(optimizer_type=kind, learning_rate=rate)
        return {"optimizer": config, "schedules": {}}

    def accuracy(rate):
        return sx.train(experiment, train, **settings(rate)).evaluate(val)["accuracy"]

    suggestion = sx.find_learning_rate(experiment, train, **settings(1.0)).suggestion
    assert accuracy(suggestion) >= 0.95
    assert accuracy(suggestion / 300) < 0.95


class Bowl(sx.Experiment):
    """Gradient descent converges for rates below `2 / curvature`."""

    curvature: sx.Device[float]

    def build_model(self, key):
        return jnp.ones(())

    def loss(self, model, batch):
        return self.curvature * model**2 / 2 - 7


@pytest.mark.parametrize("curvature", [1.0, 1000.0])
def test_on_a_bowl(curvature):
    found = sx.find_learning_rate(Bowl(curvature=curvature), optimizer=sgd(0.5))
    assert 0.002 < found.suggestion * curvature < 1
    rates = np.geomspace(1e-6, 10, 200)
    np.testing.assert_allclose(found.learning_rates, rates[: len(found.losses)])
    exact = curvature * np.cumprod([1, *(1 - curvature * rates[:60])]) ** 2 / 2 - 7
    assert found.losses[50] == pytest.approx(exact[45:55].mean(), rel=1e-5)


def test_it_replaces_the_rate_s_schedule_and_writes_nothing(tmp_path):
    schedules = {"learning_rate": sx.on_plateau(lambda total: lambda t: 0.0)}
    ignored = {"run_dir": tmp_path, "max_epochs": 1, "val": batches(1), "patience": 1}
    found = sx.find_learning_rate(Regression(), batches(), schedules=schedules, **ignored)
    assert found.suggestion == sx.find_learning_rate(Regression(), batches()).suggestion
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [(Everything(), {"accum": 3}), (Manual(), {}), (Regression(), {"mesh": "all"})],
    ids=["groups and layer state", "manual mode", "mesh"],
)
@pytest.mark.slow
def test_other_kinds_of_step(experiment, settings):
    assert 1e-3 < sx.find_learning_rate(experiment, batches(), **settings).suggestion < 0.5


def test_the_plot():
    found = sx.find_learning_rate(Regression(), batches())
    figure = found.plot()
    pytest.importorskip("matplotlib.pyplot").close(figure)
    curve, mark = figure.axes[0].lines
    np.testing.assert_array_equal(curve.get_xydata().T, [found.learning_rates, found.losses])
    assert mark.get_xdata()[0] == found.suggestion


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": 1.0, "end": 0.1}, "0 < start < end"),
        ({"steps": 5}, "at least 20 steps"),
        ({"steps": 50.0}, "at least 20 steps"),
        ({"start": 1e6, "end": 1e7}, "diverged at step"),
        ({"start": 1e-12, "end": 1e-9}, "fell at no rate"),
        ({"optimizer": sgd(optax.constant_schedule(0.1))}, "must give a number"),
        ({"optimizer": optax.sgd(0.1)}, "range test sets the rate"),
    ],
)
def test_errors(settings, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.find_learning_rate(Regression(), batches(), **settings)
