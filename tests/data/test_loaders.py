import collections
import itertools
import pathlib

import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._data.unread import Unread
from tests.common import Regression, assert_same_run, batches, dataset, squared_error
from tests.data.served import Recorder, recorded, served


def counting(count):
    return [np.arange(4 * i, 4 * i + 4) for i in range(count)]


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(counting(self.count))


class Lying(Unsized):
    def __len__(self):
        return 4


def test_a_loader_without_a_length_needs_max_steps_and_is_iterated_again():
    with pytest.raises(sx.SetupError, match="Pass max_steps="):
        sx.setup(Recorder(), Unsized(3), max_epochs=2)
    assert served(Unsized(3), max_steps=5).tolist() == [*range(12), *range(8)]


def test_a_one_shot_iterator_goes_on_but_not_back():
    start = sx.setup(Recorder(), iter(counting(6)), max_steps=6)
    assert recorded(start.train(2).train()).tolist() == [*range(24)]
    with pytest.raises(sx.SetupError, match="one-shot iterator"):
        start.train()


def test_no_batch_is_read_past_the_horizon():
    stream = iter(counting(9))
    served(stream, max_steps=6)
    assert len(list(stream)) == 3


@pytest.mark.parametrize(
    ("loader", "message", "step"),
    [
        (lambda: iter(counting(3)), "ran dry after 3 batches", 3),
        (lambda: Lying(3), r"len\(\) 4, but yielded 3", 3),
        (lambda: Lying(5), r"len\(\) 4, but yielded more than 4", 3),
    ],
)
def test_a_loader_that_runs_dry_or_lies_is_an_error(loader, message, step):
    with pytest.raises(sx.SetupError, match=message) as caught:
        served(loader(), max_steps=4)
    assert caught.value.run.step == step


def test_evaluation_checks_the_length_too():
    with pytest.raises(sx.SetupError, match=r"len\(\) 4, but yielded 3"):
        sx.setup(Recorder(), counting(1)).evaluate(Lying(3))


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([], "is empty"),
        (Unsized(0), "is empty"),
        (dataset(), r"a dict does not.*sx\.ArrayLoader"),
        (np.ones((8, 3)), "ndarray does not"),
        (Unsized, "must yield batches"),
        (["a.png"], "a str that holds no array"),
        ([[[1.0, 2.0], [3.0]]], "a list that holds no array.*different lengths"),
    ],
)
def test_what_is_no_loader(loader, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.setup(Recorder(), loader, max_steps=1)


def test_a_loader_that_refills_one_buffer():
    class Refilling:
        def __iter__(self):
            buffer = np.zeros(1 << 14, np.float32)
            for i in range(50):
                buffer[:] = i
                yield buffer

    assert served(Refilling(), max_steps=50)[::4].tolist() == [*range(50)]
    assert sx.setup(Recorder(), counting(1)).evaluate(Refilling())["loss/0"] == 24.5


def test_other_entries_travel_unread_whatever_their_number():
    traces = []

    class Named(Regression):
        def loss(self, model, batch):
            traces.append({name for name, value in batch.items() if isinstance(value, Unread)})
            return squared_error(model, batch)

    def extras(n):
        paths = [pathlib.Path("a")] * n
        return {
            "name": "a",
            "names": np.array(["a"] * n, str),
            "paths": paths,
            "words": [["a"] * n],
        }

    data = [collections.UserDict(b | extras(n)) for n, b in enumerate(batches())]
    assert_same_run(sx.train(Named(), data), sx.train(Regression(), batches()))
    assert traces == [set(extras(1))]


@pytest.mark.parametrize(("accum", "position"), [(1, 0), (1, 5), (2, 5)])
def test_integers_that_32_bits_would_wrap_are_refused(accum, position):
    data = counting(8)
    data[position] = data[position] + 2**40
    with pytest.raises(sx.SetupError, match="batch holds integers that do not fit int32"):
        served(data, accum=accum)
    with pytest.raises(sx.SetupError, match="do not fit int32"):
        served(sx.ArrayLoader(np.concatenate(data), 4))


def test_pytorch_tensors_and_tuples():
    torch = pytest.importorskip("torch")

    class Paired(Regression):
        def loss(self, model, batch):
            x, y, names = batch
            assert isinstance(names, Unread)
            return squared_error(model, {"x": x, "y": y})

    rows = zip(*map(torch.from_numpy, dataset().values()), itertools.repeat("file"))
    loader = torch.utils.data.DataLoader(list(rows), 8)
    run = sx.train(Paired(), loader, max_epochs=2, val=loader)
    assert_same_run(run, sx.train(Regression(), batches(), max_epochs=2, val=batches()))
    halves = [torch.arange(4, dtype=torch.bfloat16, requires_grad=True)]
    assert served(halves).tolist() == [0, 1, 2, 3]


def test_a_seeded_pytorch_loader_is_shuffled_each_epoch_and_put_back():
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(range(12), 4, shuffle=True, generator=generator)
    middle = sx.setup(Recorder(), loader, max_epochs=3).train(4)
    epochs = recorded(middle.train()).reshape(3, 12)
    assert (np.sort(epochs) == np.arange(12)).all() and len(set(map(tuple, epochs))) == 3
    assert (recorded(middle.train()) == epochs.ravel()).all()


def test_a_pytorch_iterable_dataset_has_no_length():
    torch = pytest.importorskip("torch")

    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(8))

    loader = torch.utils.data.DataLoader(Numbers(), 4)
    assert served(loader, max_steps=3).tolist() == [*range(8), *range(4)]


def test_a_shuffled_grain_dataset_is_reshuffled_each_epoch_and_put_back():
    import grain

    data = grain.MapDataset.range(12).shuffle(seed=0).batch(4)
    middle = sx.setup(Recorder(), data, max_epochs=3).train(4)
    epochs = recorded(middle.train()).reshape(3, 12)
    assert (np.sort(epochs) == np.arange(12)).all() and len(set(map(tuple, epochs))) == 3
    assert (recorded(middle.train()) == epochs.ravel()).all()


def test_endless_and_iterable_grain_datasets():
    import grain

    data = grain.MapDataset.range(8).batch(4)
    with pytest.raises(sx.SetupError, match="Pass max_steps="):
        sx.setup(Recorder(), data.repeat())
    with pytest.raises(sx.SetupError, match="repeats without end"):
        sx.setup(Recorder(), data, val=data.repeat())
    for loader in (data.repeat(), data.to_iter_dataset()):
        assert served(loader, max_steps=3).tolist() == [*range(8), *range(4)]


def test_a_grain_data_loader():
    import grain

    sampler = grain.samplers.IndexSampler(8, grain.sharding.NoSharding(), num_epochs=1)
    loader = grain.DataLoader(
        data_source=list(range(8)), sampler=sampler, operations=[grain.transforms.Batch(4)]
    )
    assert served(loader, max_steps=3).tolist() == [*range(8), *range(4)]
