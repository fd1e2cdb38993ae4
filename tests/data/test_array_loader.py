import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._data import sources
from tests.common import Regression, assert_same_run, batches, dataset
from tests.data.served import Recorder, recorded, served

ROWS = np.arange(10)


def test_iterating_keeps_the_short_batch():
    loader = sx.ArrayLoader((ROWS, {"twice": 2 * ROWS}), 4)
    assert len(loader) == 3 and "10 examples" in repr(loader)
    assert [rows.tolist() for rows, _ in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    shuffled = sx.ArrayLoader((ROWS, {"twice": 2 * ROWS}), 10, shuffle=True)
    ((first, more),), ((second, _),) = shuffled, shuffled
    assert (more["twice"] == 2 * first).all() and (first != second).any()


@pytest.mark.parametrize("is_resident", [True, False])
def test_an_unshuffled_epoch_starts_with_the_rows_that_the_last_left_out(is_resident, monkeypatch):
    if not is_resident:
        monkeypatch.setattr(sources, "_RESIDENT_BYTES_ON_CPU", 0)
    start = sx.setup(Recorder(), sx.ArrayLoader(ROWS, 4), max_epochs=5)
    assert (start.total_steps, start._plan.data.source.left_out) == (10, 2)
    middle = start.train(3)
    for run in (start, middle, middle):
        assert recorded(run.train()).tolist() == [*range(10)] * 4


def test_each_epoch_is_reshuffled_from_the_runs_seed_or_its_own():
    def epochs(seed, /, **own):
        return served(sx.ArrayLoader(ROWS, 4, shuffle=True, **own), max_epochs=6, seed=seed)

    first = epochs(0).reshape(6, 8)
    assert all(len(set(epoch)) == 8 for epoch in first)
    assert len(set(map(tuple, first))) == 6 and set(first.flat) == set(ROWS)
    assert (epochs(0) == first.ravel()).all() and (epochs(1) != first.ravel()).any()
    assert (epochs(0, seed=5) == epochs(1, seed=5)).all()


def test_streamed_data_gives_the_same_run_as_resident_data(tmp_path, monkeypatch):
    for name, array in dataset().items():
        np.save(tmp_path / name, array)
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy"}
    resident = sx.train(Regression(), sx.ArrayLoader(dataset(), 8, shuffle=True), max_epochs=3)
    monkeypatch.setattr(sources, "_RESIDENT_BYTES_ON_CPU", 0)
    streamed = sx.train(Regression(), sx.ArrayLoader(mapped, 8, shuffle=True), max_epochs=3)
    assert_same_run(streamed, resident)


@pytest.mark.parametrize(
    "convert",
    [jnp.asarray, np.ndarray.tolist, np.asfortranarray, lambda x: x.astype(">f8")],
    ids=["jax", "lists", "fortran", "big-endian"],
)
def test_arrays_of_any_kind(convert):
    data = {name: convert(array) for name, array in dataset().items()}
    assert_same_run(
        sx.train(Regression(), sx.ArrayLoader(data, 8)), sx.train(Regression(), batches())
    )


def test_typed_keys_are_data_too():
    class Draws(Regression):
        def loss(self, model, batch):
            return 0.0

        def forward(self, model, batch):
            return jax.vmap(jax.random.uniform)(batch)

    keys = jax.random.split(jax.random.key(0), 6)
    run = sx.train(Draws(), sx.ArrayLoader(keys, 3))
    expected = jax.vmap(jax.random.uniform)(keys)
    np.testing.assert_array_equal(run.predict(sx.ArrayLoader(keys, 3)), expected)


def test_a_subclass_that_changes_its_batches_is_iterated_and_put_back():
    class Augmented(sx.ArrayLoader):
        def __iter__(self):
            return (batch | {"y": 2 * batch["y"]} for batch in super().__iter__())

    start = sx.setup(Regression(), Augmented(dataset(), 8, shuffle=True), max_epochs=3)
    doubled = sx.ArrayLoader(dataset() | {"y": 2 * dataset()["y"]}, 8, shuffle=True)
    middle, expected = start.train(11), sx.train(Regression(), doubled, max_epochs=3)
    assert_same_run(middle.train(), expected)
    assert_same_run(middle.train(), expected)


class Passing(sx.ArrayLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_a_subclass_follows_the_runs_seed_also_in_a_sweep_and_as_val():
    rows = np.arange(12)
    loader = Passing(rows, 4, shuffle=True)
    expected = [served(sx.ArrayLoader(rows, 4, shuffle=True), max_epochs=3, seed=s) for s in (0, 1)]
    assert (expected[0] != expected[1]).any()
    members = sx.sweep(Recorder(), loader, {"seed": [0, 1]}, max_epochs=3)
    np.testing.assert_array_equal(list(map(recorded, members)), expected)

    run = sx.train(Recorder(), loader, max_epochs=3, seed=1, val=loader, val_every=2)
    np.testing.assert_array_equal(recorded(run), expected[1])
    assert set(run.history["val/loss/0"]) == {rows[::4].mean()}
    assert (loader.shuffle, loader.seed) == (True, None)


def test_a_subclass_is_predicted_in_order():
    run = sx.setup(Regression(), batches())
    np.testing.assert_array_equal(
        run.predict(Passing(dataset(), 8, shuffle=True)), run.predict(batches())
    )


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ({"x": ROWS, "y": ROWS[1:]}, {}, r"same length.*data\.x \(10,\), data\.y \(9,\)"),
        ({"x": ROWS, "y": np.float32(1)}, {}, r"same length.*data\.y \(\).*sx\.Device field"),
        ({"x": ROWS[:0]}, {}, "are empty"),
        ({"x": []}, {}, "holds no array"),
        ({"x": [[1, 2], [3]]}, {}, "different lengths"),
        ("train.csv", {}, "ArrayLoader.*no array"),
        (ROWS, {"batch_size": 0}, "batch_size must be a positive integer"),
        (ROWS, {"batch_size": 2.0}, "batch_size must be a positive integer"),
        (ROWS, {"seed": -1}, "seed must be"),
    ],
)
def test_bad_data(data, arguments, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.ArrayLoader(data, **{"batch_size": 2} | arguments)


def test_a_dataset_smaller_than_one_batch():
    with pytest.raises(sx.SetupError, match="5 examples, fewer than one batch of 8"):
        sx.setup(Regression(), sx.ArrayLoader(dataset(5), 8))
