"""A run's place in its data, across a change of batch size and with a loader's partial state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches


class Visits(sx.Experiment):
    """Each weight counts how often its row was trained on."""

    rows: sx.GraphConst[int] = 48

    def build_model(self, key):
        return jnp.zeros(self.rows)

    def loss(self, counts, batch):
        return -counts[batch["row"]].sum()

    def optimizer(self):
        return optax.sgd(1.0)


def shuffled(size):
    return sx.ArrayLoader({"row": np.arange(48)}, size, shuffle=True)


def listed(size):
    return [{"row": rows} for rows in np.arange(48).reshape(-1, size)]


@pytest.mark.parametrize("loader", [shuffled, listed])
@pytest.mark.parametrize("by_resume", [False, True])
def test_epochs_count_data_after_a_change_of_batch_size(tmp_path, loader, by_resume):
    settings = {"max_epochs": 3, "run_dir": tmp_path, "resume": True, "val": listed(12)}
    run = sx.setup(Visits(), loader(4), **settings).train(until=15)
    if by_resume:
        run = sx.train(Visits(), loader(12), **settings)
    else:
        run = run.replace(loader=loader(12)).train()
    assert run.model.tolist() == [3] * 48
    assert run.history.steps("val/loss").tolist() == [12, 18, 22]


def test_an_array_loader_goes_on_from_the_very_row():
    run = sx.setup(Visits(), shuffled(4), max_epochs=2).train(until=1)
    run = run.replace(loader=shuffled(12)).train(until=4)
    assert (run.model.sum(), run.model.max()) == (40, 1)


def test_after_a_change_of_accum_no_batch_or_key_comes_twice():
    class Noted(sx.Experiment):
        def build_model(self, key):
            return jnp.zeros(8)

        def loss(self, noise, batch, *, key):
            return -noise[batch[0]] * jax.random.uniform(key)

    settings = {"optimizer": optax.sgd(1.0), "max_epochs": 1}
    run = sx.setup(Noted(), list(np.arange(8)[:, None]), **settings)
    whole = run.train()
    run = run.train(until=4).replace(accum=2).train()
    assert run.step == 6
    np.testing.assert_allclose(run.model * np.repeat([1, 2], 4), whole.model, rtol=1e-6)


def test_other_data_of_the_same_length_is_read_from_the_same_place_without_a_warning():
    run = sx.setup(Regression(), batches(), max_steps=12).train(until=3)
    other = batches(seed=1)
    expected = sx.train(Regression(), other[3:] + other[:4], model=run.model)
    np.testing.assert_array_equal(
        run.replace(loader=other).train().history["loss"][3:], expected.history["loss"]
    )


def test_a_state_that_leaves_out_a_shuffle_buffer_is_not_trusted(tmp_path):
    datasets = pytest.importorskip("datasets")

    def loader():
        rows = datasets.Dataset.from_dict({"row": np.arange(4000)}).to_iterable_dataset(4)
        return rows.shuffle(seed=0, buffer_size=1000).batch(100).with_format("numpy")

    settings = {"max_steps": 40, "run_dir": tmp_path, "resume": True}
    sx.setup(Visits(rows=4000), loader(), **settings).train(until=15)
    assert (sx.train(Visits(rows=4000), loader(), **settings).model == 1).all()
