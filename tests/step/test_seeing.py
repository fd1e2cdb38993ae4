"""The gradient's norm and the training metrics, against values worked out by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, create_optimizer
from tests.common import Regression, assert_same_run, batches, squared_error
from tests.step.reference import joined


def norm_of_gradient(model, batch):
    leaves = jax.tree.leaves(eqx.filter_jit(eqx.filter_grad(squared_error))(model, batch))
    return np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in leaves]).astype(float))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"optimizer": OptimizerConfig(learning_rate=0.1, gradient_clip_norm=1e-3)}, 1.0),
        ({"accum": 2}, 1.0),
        pytest.param({"optimizer": optax.lbfgs()}, 1.0, marks=pytest.mark.slow),
        ({"schedules": {"learning_rate": 1e-36}}, 1e35),
    ],
    ids=["before clipping", "accum", "line search", "its square overflows"],
)
def test_grad_norm(settings, scale):
    start = sx.setup(Regression(scale=scale), batches(4), **settings)
    data = joined(batches(4), settings.get("accum", 1))
    models = [start.model, start.train(1).model]
    expected = [scale * norm_of_gradient(*pair) for pair in zip(models, data, strict=False)]
    history = start.train(2).history
    np.testing.assert_allclose(history["grad_norm"], expected, rtol=1e-5)
    assert not any(name.startswith("train/") for name in history)


def metrics_of(batch):
    x = batch["x"]
    return {
        "positive": x[:, 0] > 0,
        "scalar": x[:, 1].mean(),
        "ratio": sx.Mean(x, (x[:, 0] > -1).sum(), axis=0),
        "count": sx.Sum(jnp.where(x[:, 0] > 0, 2**30 + 1, -3)),
        "most": sx.Max(x),
        "least": sx.Min(x[:, 2]),
    }


def expected_of(data):
    x = np.concatenate([batch["x"] for batch in data]).astype(float)
    return {
        "positive": (x[:, 0] > 0).mean(),
        "scalar": x[:, 1].mean(),
        "ratio": x.sum(0) / (x[:, 0] > -1).sum(),
        "count": np.where(x[:, 0] > 0, 2**30 + 1, -3).sum(),
        "most": x.max(),
        "least": x[:, 2].min(),
    }


class Measuring(Regression):
    def loss(self, model, batch):
        return sx.Loss(squared_error(model, batch), metrics=metrics_of(batch))


def assert_series(history, intervals):
    for i, data in enumerate(intervals):
        for name, value in expected_of(data).items():
            np.testing.assert_allclose(history[f"train/{name}"][i], value, rtol=1e-5, atol=1e-7)
        assert history["train/count"][i] == expected_of(data)["count"]


def test_metrics_cover_each_epoch_without_its_skipped_steps():
    data = batches(6)
    data[3] = data[3] | {"y": data[3]["y"] * np.nan}
    run = sx.train(Measuring(), data, accum=2, max_steps=7, on_nonfinite="skip")
    kept = data[:2] + data[4:]
    assert list(run.history.steps("train/loss")) == [3, 6, 7]
    assert_series(run.history, [kept, kept, data[:2]])
    assert run.history["train/loss"][1] == pytest.approx(run.history["loss"][[3, 5]].mean())


def test_metrics_are_the_same_for_any_call_length_and_across_a_resume(tmp_path):
    settings = {"accum": 2, "max_steps": 11}
    whole = sx.train(Measuring(), batches(10), **settings)
    assert_same_run(whole, sx.train(Measuring(), batches(10), steps_per_call=3, **settings))
    saved = {"run_dir": tmp_path, "resume": True, **settings}
    sx.setup(Measuring(), batches(10), **saved).train(7)
    assert_same_run(whole, sx.train(Measuring(), batches(10), **saved))


def test_a_monitored_series_exists_without_metrics_and_ranks_the_run():
    run = sx.train(Regression(), batches(), max_steps=12, val_every=4, monitor="train/loss")
    means = run.history["loss"].reshape(3, 4).mean(1)
    np.testing.assert_allclose(run.history["train/loss"], means, rtol=1e-6)
    assert run.best().step == 4 * (means.argmin() + 1)
    with pytest.raises(sx.SetupError, match="Did you mean 'train/positive'"):
        sx.train(Measuring(), batches(), monitor=("train/postive", "max"))


def test_metrics_join_those_of_evaluation():
    results = sx.setup(Measuring(), batches()).evaluate(batches(2))
    for name, value in expected_of(batches(2)).items():
        np.testing.assert_allclose(results[name], value, rtol=1e-5)


def test_a_manual_step_has_metrics_but_no_norm():
    class ByHand(Regression):
        def optimizers(self, model):
            return {"all": create_optimizer(model, self.optimizer())}

        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(squared_error)(model, batch)
            model, optimizer = optimizers["all"].update(model, grads)
            return sx.Step(model, {"all": optimizer}, loss, metrics=metrics_of(batch))

    history = sx.train(ByHand(), batches(1), max_steps=3).history
    assert_series(history, [batches(1)] * 3)
    assert "grad_norm" not in history


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"all": sx.Concat(np.ones(2))}, "'all' as sx.Concat"),
        ({"loss": 1.0}, "name is taken"),
        ({"text": "good"}, "'text' is a str"),
        ({"root": 1j}, "complex"),
        ({"table": sx.Sum(np.ones((300, 300)), axis=())}, "'table' has shape"),
        ([1.0], "must be a dict"),
    ],
)
def test_unfit_metrics_are_refused_at_setup(metrics, message):
    class Unfit(Regression):
        def loss(self, model, batch):
            return sx.Loss(squared_error(model, batch), metrics=metrics)

    with pytest.raises(sx.SetupError, match=message):
        sx.setup(Unfit(), batches())
