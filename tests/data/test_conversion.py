import collections
import datetime
import decimal
import fractions

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import substrax_eqx as sx
from substrax_eqx._data.conversion import as_arrays
from tests.common import Regression, assert_same_run, batches, dataset
from tests.data.served import served

VECTOR = [1.0, 0.5, 3.0]
MATRIX = [[1, 2], [3, 4], [5, 6]]
RAGGED = [[1, 2], [3]]


class Wrapped:
    def __array__(self, dtype=None, copy=None):
        return np.array(VECTOR)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.5, 0.5),
        (True, True),
        (2, 2),
        (decimal.Decimal("0.5"), 0.5),
        ([1, 0.5, 3], VECTOR),
        (tuple(map(tuple, MATRIX)), MATRIX),
        (list(np.float32(VECTOR)), VECTOR),
        ([decimal.Decimal(1), fractions.Fraction(1, 2), 3], VECTOR),
        (range(3), [0, 1, 2]),
        (collections.deque(VECTOR), VECTOR),
        (np.array(VECTOR, object), VECTOR),
        (np.array(MATRIX, object), MATRIX),
        (np.ma.masked_equal(VECTOR, 9), VECTOR),
        (Wrapped(), VECTOR),
        (pd.Series([1, 2], dtype="Int64"), [1, 2]),
        (pd.Series([True, False], dtype="boolean"), [True, False]),
        (pd.Series([1, 2], dtype="category"), [1, 2]),
        (pd.Series([1, np.nan]), [1, np.nan]),
        (pd.Series(list(np.array(MATRIX))), MATRIX),
        (pd.Series(MATRIX), MATRIX),
        (pl.Series([1.0, np.nan]), [1, np.nan]),
        (pl.Series(MATRIX), MATRIX),
        (pl.Series(MATRIX, dtype=pl.Array(pl.Int8, 2)), MATRIX),
        (pa.array([True, False]), [True, False]),
        (pa.chunked_array([MATRIX[:1], MATRIX[1:]]), MATRIX),
        (pa.array([MATRIX, MATRIX]), [MATRIX, MATRIX]),
        (pa.array([decimal.Decimal("0.5")]), [0.5]),
    ],
)
def test_whatever_holds_numbers_is_an_array(given, expected):
    found = as_arrays({"y": given})["y"]
    assert type(found) is np.ndarray and found.dtype.kind == np.array(expected).dtype.kind
    np.testing.assert_array_equal(found, expected)


def test_containers_of_arrays_stay_pytrees():
    Pair = collections.namedtuple("Pair", "first second")
    given = ([1, 2], [0.5, 1.5], {"a": [np.ones(2), 3], "b": Pair(1, 2), "c": None})
    expected = (0, 0, {"a": [0, 0], "b": Pair(0, 0), "c": None})
    assert jax.tree.structure(as_arrays(given)) == jax.tree.structure(expected)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("1.5", "text"),
        (["a", 1], "text"),
        ([np.array(["a"])], "text"),
        (pd.Series(["a"]), "text"),
        (np.ma.masked_equal(VECTOR, 3), "masked"),
        (list(np.ma.masked_equal(VECTOR, 3)), "missing"),
        ([1.0, None], "missing"),
        (pd.Series([1, None], dtype="Int64"), "missing"),
        (pd.array([0.5, None], dtype="Float64"), "missing"),
        (pd.Series([True, None], dtype="boolean"), "missing"),
        (pl.Series([1, None]), "missing"),
        (pl.Series([[1.0], [None]]), "missing"),
        (pa.array([0.5, None]), "missing"),
        (pa.array([[1], None]), "missing"),
        (pa.chunked_array([pa.array([1, None]).dictionary_encode()]), "missing"),
        (RAGGED, "different lengths"),
        (pa.array(RAGGED), "different lengths"),
        (datetime.date(2020, 1, 1), "dates"),
        ([np.timedelta64(1, "D")], "dates"),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), "dates"),
        (scipy.sparse.eye(2, format="csr"), "sparse"),
        (scipy.sparse.eye_array(2, format="dok"), "sparse"),
        ([{"id": 1}], "records"),
        (object(), "objects"),
        ([], "empty"),
    ],
)
def test_what_would_lose_its_meaning_says_why(given, reason):
    with pytest.raises(sx.SetupError, match=rf"batch\.y: .*{reason}"):
        as_arrays({"y": given})["y"] + 1


def test_a_sparse_tensor_is_unread():
    torch = pytest.importorskip("torch")
    for sparse in (torch.eye(2).to_sparse(), torch.eye(2, dtype=torch.bfloat16).to_sparse()):
        with pytest.raises(sx.SetupError, match=r"batch\.y: .*sparse"):
            as_arrays({"y": sparse})["y"] + 1


USES = {
    "operator": lambda x, y: x - y,
    "reflected": lambda x, y: y @ x,
    "comparison": lambda x, y: jnp.where(y == "a", x, 0),
    "traced comparison": lambda x, y: x == y,
    "numpy": lambda x, y: np.ones(8) * y,
    "method": lambda x, y: y.astype(float),
    "function": lambda x, y: jnp.mean(y),
    "ufunc": lambda x, y: jnp.add(x, y),
    "asarray": lambda x, y: jnp.asarray(y),
    "stack": lambda x, y: jnp.stack([x, y]),
    "zeros_like": lambda x, y: jnp.zeros_like(y),
    "clip": lambda x, y: jnp.clip(x, y),
    "lax": lambda x, y: jax.lax.add(x, y),
    "one_hot": lambda x, y: jax.nn.one_hot(y, 2),
    "target": optax.squared_error,
    "huber": optax.huber_loss,
    "labels": lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x[:, None], y),
    "where": lambda x, y: x.mean(where=y),
    "softmax": lambda x, y: jax.nn.softmax(x, where=y),
    "weights": lambda x, y: jnp.average(x, weights=y),
    "vmap": lambda x, y: jax.vmap(jnp.sin)(y),
    "vmap of two": lambda x, y: jax.vmap(jnp.multiply)(x, y),
    "filter_vmap": lambda x, y: eqx.filter_vmap(jnp.sin)(y),
    "scan": lambda x, y: jax.lax.scan(lambda c, v: (c, v), 0, y)[1],
    "map": lambda x, y: jax.lax.map(jnp.sin, y),
    "tree": lambda x, y: jax.tree.map(jnp.subtract, x, y),
    "indexed": lambda x, y: y[0],
    "index": lambda x, y: x[y],
    "update": lambda x, y: x.at[y].set(0),
    "truth": lambda x, y: x if y else -x,
    "cond": lambda x, y: jax.lax.cond(y, lambda: x, lambda: -x),
    "length": lambda x, y: x / len(y),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_an_unread_entry_names_it(use):
    class Uses(Regression):
        def loss(self, model, batch):
            return jnp.mean(USES[use](batch["y"], batch["name"]), dtype=float)

    with pytest.raises(sx.SetupError, match=r"batch\.name: it holds text"):
        sx.setup(Uses(), [dataset(8) | {"name": ["a"] * 8}])


def test_mapping_over_a_whole_batch_passes_unread_entries_by():
    class Mapped(Regression):
        def loss(self, model, batch):
            batch = jax.vmap(lambda row: row)(jax.tree.map(jnp.asarray, batch))
            return super().loss(model, batch)

    named = [batch | {"name": ["a"] * 8, "day": datetime.date.min} for batch in batches()]
    assert_same_run(sx.train(Mapped(), named), sx.train(Regression(), batches()))


def test_an_unrelated_error_keeps_its_type():
    with pytest.raises(KeyError, match="'y'"):
        sx.setup(Regression(), [{"x": dataset(8)["x"], "name": "a"}])


def test_a_number_that_is_whole_in_one_batch_is_not_truncated_in_the_next():
    class Scaled(Regression):
        def loss(self, model, batch):
            return sx.Loss(super().loss(model, batch), terms={"dt": batch["dt"]})

    data = [batch | {"dt": dt} for batch, dt in zip(batches(3), [1, 0.5, 1], strict=True)]
    assert sx.train(Scaled(), data).history["loss/dt"].tolist() == [1, 0.5, 1]


@pytest.mark.parametrize(
    "values", [2**40, [1, 2**40], [2**63, -1], [2**70], np.array([2**40], object)]
)
def test_python_integers_that_do_not_fit_are_refused(values):
    with pytest.raises(sx.SetupError, match=r"batch\.id holds integers that do not fit"):
        served([{"id": values}])


def structured(columns):
    rows = zip(columns["x"], columns["y"], columns["name"], strict=True)
    return np.array(list(rows), [("x", "f4", 3), ("y", "f4"), ("name", "U1")])


@pytest.mark.parametrize(
    "table", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch, structured]
)
def test_a_table_is_a_dict_of_its_columns(table):
    def as_table(data):
        return table({k: v.tolist() for k, v in data.items()} | {"name": ["a"] * len(data["y"])})

    expected = sx.train(Regression(), batches(), val=batches())
    for loader in (sx.ArrayLoader(as_table(dataset()), 8), list(map(as_table, batches()))):
        assert_same_run(sx.train(Regression(), loader, val=loader), expected)
    with pytest.raises(sx.SetupError, match="must yield batches"):
        sx.setup(Regression(), as_table(dataset()))


def test_column_names_need_not_be_text_but_must_differ():
    (batch,) = sx.ArrayLoader(pd.DataFrame(MATRIX).assign(y=VECTOR), 3)
    assert (batch[1].tolist(), batch["y"].tolist()) == ([2, 4, 6], VECTOR)
    with pytest.raises(sx.SetupError, match="two columns of one name"):
        sx.ArrayLoader(pd.DataFrame(MATRIX, columns=["a", "a"]), 3)


def test_a_hugging_face_dataset_is_read_as_it_would_be_iterated():
    import datasets

    whole = datasets.Dataset.from_dict({"x": MATRIX, "y": VECTOR, "z": [0, 1, 2]})
    chosen = whole.shuffle(seed=1).select([2, 0])
    doubled = chosen.with_transform(lambda rows: {"x": list(2 * np.array(rows["x"]))})
    for data in (chosen, chosen.with_format("numpy", columns=["x", "y"]), doubled):
        (batch,) = sx.ArrayLoader(data, 2)
        assert batch.keys() == data[0].keys()
        for name, column in batch.items():
            np.testing.assert_array_equal(column, [row[name] for row in data])
    np.testing.assert_array_equal(as_arrays({"y": chosen["y"]})["y"], chosen[:]["y"])


def test_a_device_field_keeps_no_mask():
    class Weighted(Regression):
        weights: sx.Device[np.ndarray] = eqx.field(kw_only=True)

    with pytest.raises(sx.SetupError, match=r"Weighted\.weights has masked entries"):
        Weighted(weights=np.ma.masked_equal(VECTOR, 3))
