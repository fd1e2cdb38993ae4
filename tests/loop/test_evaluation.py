import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, Stateful, batches, dataset, run_batched, squared_error

DATA = dataset(21, seed=1)


class Measured(Regression):
    def loss(self, model, batch):
        errors, counted = (self.forward(model, batch) - batch["y"]) ** 2, batch["y"] > 0
        mean = (errors * counted).sum() / counted.sum()
        return sx.Loss(mean, weight=counted.sum(), terms={"twice": 2 * mean})

    def metrics(self, model, batch):
        y = batch["y"]
        return {
            "per_example": y > 0,
            "batch_mean": y.mean(),
            "mean": sx.Mean(jnp.where(y > 0, y, 0), y > 0),
            "sum": sx.Sum(y > 0),
            "max": sx.Max(batch["x"]),
            "min": sx.Min(y),
            "columns": sx.Sum(batch["x"], axis=0),
            "column_means": sx.Mean(batch["x"], len(y), axis=0),
            "gram": sx.Sum(batch["x"].T @ batch["x"], axis=()),
            "scores": sx.Concat(y),
        }


def measuring(metrics, finalize=lambda metrics: metrics):
    class Custom(Regression):
        def metrics(self, model, batch):
            return metrics(batch)

        def finalize_metrics(self, metrics):
            return finalize(metrics)

    return Custom()


@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_every_kind_of_metric_is_exact_at_any_batch_size(batch_size):
    run, (x, y) = sx.setup(Measured(), batches()), DATA.values()
    loss = ((jax.vmap(run.model)(x) - y)[y > 0] ** 2).mean()
    expected = {
        "loss": loss,
        "loss/twice": 2 * loss,
        "per_example": (y > 0).mean(),
        "batch_mean": y.mean(),
        "mean": y[y > 0].mean(),
        "sum": (y > 0).sum(),
        "max": x.max(),
        "min": y.min(),
        "columns": x.sum(0),
        "column_means": x.mean(0),
        "gram": x.T @ x,
        "scores": y,
    }
    found = run.evaluate(sx.ArrayLoader(DATA, batch_size, shuffle=True))
    assert list(found) == list(expected)
    assert (type(found["loss"]), type(found["sum"])) == (float, int)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=2e-6, atol=1e-6, err_msg=name)


def test_the_short_last_batch_is_not_overweighted_and_an_empty_one_counts_nothing():
    run, loader = sx.setup(Regression(), batches()), list(sx.ArrayLoader(DATA, 8))
    loss = squared_error(run.model, DATA)
    np.testing.assert_allclose(run.evaluate([*loader, dataset(0)])["loss"], loss, rtol=1e-6)
    assert abs(np.mean([squared_error(run.model, batch) for batch in loader]) - loss) > 1e-3


def test_narrow_dtypes_are_summed_widely():
    def metrics(batch):
        return {"half": batch["y"].astype(jnp.bfloat16), "count": sx.Sum(batch["n"])}

    data = dataset(3000) | {"y": np.ones(3000), "n": np.full(3000, 100, np.int8)}
    found = sx.setup(measuring(metrics), batches()).evaluate(sx.ArrayLoader(data, 1000))
    assert (found["half"], found["count"]) == (1, 300_000)


@pytest.mark.parametrize("rows", [1, 70_000])
def test_integers_are_summed_exactly(rows):
    def metrics(batch):
        sums = {name: sx.Sum(batch[name]) for name in integers}
        return sums | {
            "columns": sx.Sum(batch["int32"], axis=0),
            "mean": batch["uint32"],
            "ratio": sx.Mean(batch["int32"], batch["uint32"]),
            "constant": sx.Sum(3_000_000_000),
        }

    rng = np.random.default_rng(0)
    integers = {"bool": rng.random((3 * rows, 2)) < 0.5}
    for name in ("int8", "uint16", "int32", "uint32"):
        limits = np.iinfo(name)
        integers[name] = rng.integers(limits.min, limits.max // 2 + 1, (3 * rows, 2), name)
    integers["uint32"] *= 2
    loader = sx.ArrayLoader(dataset(3 * rows) | integers, rows)
    found = sx.setup(measuring(metrics), batches()).evaluate(loader)
    exact = {name: sum(values.ravel().tolist()) for name, values in integers.items()}
    assert {name: found[name] for name in integers} == exact
    assert found["columns"].tolist() == [sum(column) for column in integers["int32"].T.tolist()]
    assert found["mean"] == exact["uint32"] / (6 * rows)
    assert found["ratio"] == exact["int32"] / exact["uint32"]
    assert found["constant"] == 9_000_000_000


def test_a_sum_of_integers_in_one_batch_and_floats_in_another():
    data = [batch | {"n": n} for batch, n in zip(batches(), ([-3, -4], [0.5, 1]), strict=False)]
    run = sx.setup(measuring(lambda batch: {"n": sx.Sum(batch["n"])}), batches())
    data = [batch | {"n": batch["n"] * 4} for batch in data]
    assert run.evaluate(data)["n"] == -22


def test_more_batches_than_a_block_holds():
    run, data = sx.setup(Regression(), batches()), dataset(2500)
    expected = jax.vmap(run.model)(data["x"])
    np.testing.assert_allclose(run.predict(sx.ArrayLoader(data, 1)), expected, atol=1e-6)


def test_outputs_much_larger_than_their_batch():
    class Wide(Regression):
        def forward(self, model, batch):
            return {"tiled": jnp.tile(batch["y"][:, None], 1 << 15), "index": batch["index"]}

    data = dataset(100) | {"index": np.arange(100)}
    outputs = sx.setup(Wide(), batches()).predict(sx.ArrayLoader(data, 1, shuffle=True))
    assert type(outputs["tiled"]) is np.ndarray
    np.testing.assert_array_equal(outputs["tiled"][:, -1], data["y"])
    np.testing.assert_array_equal(outputs["index"], data["index"])


def test_evaluation_and_prediction_run_in_inference_mode():
    run, key = sx.train(Stateful(), batches()), jax.random.key(0)
    batched = eqx.filter_jit(run_batched)
    expected, _ = batched(eqx.nn.inference_mode(run.model), DATA["x"], run.state, key)
    np.testing.assert_allclose(run.predict(iter(sx.ArrayLoader(DATA, 7))), expected, atol=1e-6)
    loss = ((expected - DATA["y"]) ** 2).mean()
    np.testing.assert_allclose(run.evaluate(sx.ArrayLoader(DATA, 7))["loss"], loss, rtol=1e-6)
    assert abs(batched(run.model, DATA["x"], run.state, key)[0] - expected).max() > 1e-2


def test_finalize_metrics_reduces_what_validation_records():
    experiment = measuring(
        lambda batch: {"y": sx.Concat(batch["y"])}, lambda m: {"median": np.median(m["y"])}
    )
    history = sx.train(experiment, batches(), val=sx.ArrayLoader(DATA, 7)).history
    assert {"val/loss", "val/median"} == {name for name in history if name.startswith("val/")}
    assert history["val/median"] == np.median(DATA["y"])


def test_validation_needs_scalars():
    with pytest.raises(sx.SetupError, match=r"'columns' is not a scalar.*finalize_metrics"):
        sx.setup(Measured(), batches(), val=batches())
    with pytest.raises(sx.SetupError, match="'y' is not a scalar") as caught:
        sx.train(measuring(lambda batch: {"y": sx.Concat(batch["y"])}), batches(), val=batches())
    assert caught.value.run.step == 8


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda batch: batch["y"], "must return a dict"),
        (lambda batch: {"loss": 1.0}, "'loss', which is taken"),
        (lambda batch: {"nested": {"a": 1.0}}, "'nested' is a dict"),
        (lambda batch: {f"n{len(batch['y'])}": 1.0}, "same metrics for every batch"),
        (lambda batch: {"m": sx.Concat(batch["x"].T)}, "'m' differs between batches.*Pad"),
    ],
)
def test_bad_metrics(metrics, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.setup(measuring(metrics), batches()).evaluate(sx.ArrayLoader(DATA, 8))


def test_batches_without_shared_rows():
    run, grid = sx.setup(Regression(), batches()), {"grid": np.zeros(4)}
    assert run.evaluate([b | grid for b in batches()]) == run.evaluate(batches())
    ragged = [b | grid for b in sx.ArrayLoader(DATA, 8)]
    with pytest.raises(sx.SetupError, match=r"share no leading size.*sx\.Loss\(value, weight="):
        run.evaluate(ragged)

    class Weighted(Regression):
        def loss(self, model, batch):
            return sx.Loss(squared_error(model, batch), weight=len(batch["y"]))

    loss = sx.setup(Weighted(), batches()).evaluate(ragged)["loss"]
    np.testing.assert_allclose(loss, squared_error(run.model, DATA), rtol=1e-6)


def test_forward_must_not_return_its_state():
    class Returns(Stateful):
        def forward(self, model, batch, *, state, key):
            return run_batched(model, batch["x"], state, key)

    with pytest.raises(sx.SetupError, match="arrays alone, not a State"):
        sx.setup(Returns(), batches()).predict(batches())
