"""Putting each kind of loader back: on a resume, and when an earlier Run is trained again."""

import itertools
import json
import math
import random
import typing

import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._store import tagged_json
from tests.common import Regression, assert_same_run, batches
from tests.store import scenarios

DATA = batches()
pytestmark = pytest.mark.filterwarnings("ignore:.*os.fork.*", "ignore:.*use of fork.*")


class Hidden:
    """Reshuffles from a generator that it does not expose."""

    def __init__(self, seed=0):
        self._rng, self.served = random.Random(seed), 0

    def __len__(self):
        return len(DATA)

    def __iter__(self):
        for batch in self._rng.sample(DATA, len(DATA)):
            self.served += 1
            yield batch


class ByEpoch(Hidden):
    def set_epoch(self, epoch):
        self._rng = random.Random(epoch)


class Lengthless(Hidden):
    __len__ = None


class WithState(Hidden):
    """Keeps, and goes on changing, the very dict that it is given."""

    def __init__(self):
        self.state, self.served = {"epoch": 0, "at": 0}, 0

    def __iter__(self):
        order = random.Random(self.state["epoch"]).sample(DATA, len(DATA))
        while self.state["at"] < len(DATA):
            self.state["at"] += 1
            self.served += 1
            yield order[self.state["at"] - 1]
        self.state.update(epoch=self.state["epoch"] + 1, at=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class WithOpaqueState(WithState):
    def state_dict(self):
        return self.state | {"handle": object()}


def unthreaded(dataset):
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(0, 0))


def grain_data_loader():
    import grain

    sampler = grain.samplers.IndexSampler(64, grain.sharding.NoSharding(), True, seed=1)
    operations = [grain.transforms.Batch(8)]
    options = {
        "sampler": sampler,
        "operations": operations,
        "read_options": grain.ReadOptions(0, 0),
    }
    return grain.DataLoader(data_source=scenarios.Rows(), **options)


def setup(loader, **settings):
    return sx.setup(Regression(), loader, max_steps=28, **settings)


MAKERS = {
    "list": batches,
    "hidden": Hidden,
    "set_epoch": ByEpoch,
    "lengthless": Lengthless,
    "state": WithState,
    "opaque state": WithOpaqueState,
    "one-shot": lambda: iter(batches(28)),
    "grain": scenarios.grain_loader,
    "grain iterator": lambda: iter(unthreaded(scenarios.grain_loader().repeat())),
    "grain IterDataset": lambda: unthreaded(scenarios.grain_loader()),
    "grain DataLoader": grain_data_loader,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_newly_built_loader_resumes_exactly(kind, tmp_path):
    kept = []  # So that no loader has the address of an earlier one.
    for until in (3, 16, 19, None):
        kept.append(MAKERS[kind]())
        run = setup(kept[-1], run_dir=tmp_path, resume=True).train(until)
    assert_same_run(run, setup(MAKERS[kind]()).train())


@pytest.mark.parametrize(("make", "served"), [(WithState, 10), (ByEpoch, 13), (Hidden, 28)])
def test_no_more_is_read_again_than_need_be(make, served, tmp_path):
    setup(make(), run_dir=tmp_path).train(until=19)
    setup(loader := make(), run_dir=tmp_path, resume=True).train()
    assert loader.served == served


@pytest.mark.parametrize(
    "kind", ["list", "set_epoch", "state", "grain", "grain iterator", "grain DataLoader"]
)
def test_an_earlier_run_trains_again_the_same(kind):
    start = setup(MAKERS[kind]())
    runs = [start, start.train(until=8), start.train(until=11)]
    whole = setup(MAKERS[kind]()).train()
    for run in runs * 2:
        assert_same_run(run.train(), whole)


@pytest.mark.parametrize("make", [Hidden, scenarios.grain_loader])
def test_a_loader_that_gives_another_order_is_warned_of(make, tmp_path):
    setup(make(1), run_dir=tmp_path).train(until=11)
    with pytest.warns(UserWarning, match="did not repeat its order .* batch 11"):
        assert setup(make(2), run_dir=tmp_path, resume=True).train().step == 28


def test_a_state_that_lacks_the_position_is_named(tmp_path):
    class Forgetful(WithState):
        def state_dict(self):
            return self.state | {"at": 0}

    setup(Forgetful(), run_dir=tmp_path).train(until=11)
    with pytest.raises(sx.SetupError, match="did not continue its epoch"):
        setup(Forgetful(), run_dir=tmp_path, resume=True).train()


def test_a_hidden_generator_cannot_go_back_and_says_so():
    earlier = setup(Hidden()).train(until=11)
    earlier.train()
    with pytest.warns(UserWarning, match="did not repeat its order"):
        earlier.train()


def test_a_one_shot_iterator_goes_on_but_not_back():
    earlier = setup(itertools.cycle(DATA)).train(until=5)
    assert_same_run(earlier.train(), setup(DATA).train())
    with pytest.raises(sx.SetupError, match="one-shot iterator, so it cannot go back"):
        earlier.train()


@pytest.mark.parametrize("kind", ["own", "shared with val", "global", "workers"])
def test_pytorch_loaders_resume_exactly(kind, tmp_path):
    torch = pytest.importorskip("torch")

    def start(**settings):
        torch.manual_seed(0)
        options = {"generator": None if kind == "global" else torch.Generator().manual_seed(1)}
        val = torch.utils.data.DataLoader(scenarios.Rows(), 8, **options)
        if kind == "workers":
            options |= {"num_workers": 1, "persistent_workers": True}
        loader = torch.utils.data.DataLoader(scenarios.Rows(), 8, shuffle=True, **options)
        return setup(loader, val=None if kind == "own" else val, **settings)

    for until in (3, 16, 19, None):
        run = start(run_dir=tmp_path, resume=True).train(until)
    assert_same_run(run, start().train())
    earlier = start().train(until=11)
    for _ in range(2):
        assert_same_run(earlier.train(), run)


@pytest.mark.parametrize("seeded", [True, False])
def test_a_pytorch_loader_gives_the_order_of_a_plain_loop(seeded):
    torch = pytest.importorskip("torch")

    def make():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if seeded else None
        return torch.utils.data.DataLoader(scenarios.Rows(), 8, shuffle=True, generator=generator)

    loader = make()
    looped = [batch for _ in range(4) for batch in loader]
    assert_same_run(setup(make(), steps_per_call=3).train(), setup(looped).train())


def test_a_state_comes_back_from_strict_json_as_it_was():
    state = {
        1: (b"\xff", None, True, 2**100, -math.inf, [0.1, "é"]),
        ("a", 2): {"float": np.arange(6, dtype=np.uint32).reshape(2, 3).T, "n": np.int8(3)},
        "rng": np.random.default_rng(0).bit_generator.state,
    }
    text = json.dumps(tagged_json.encoded(state), allow_nan=False)
    assert repr(tagged_json.decoded(json.loads(text))) == repr(state)


@pytest.mark.parametrize("state", [object(), np.array([None]), typing.NamedTuple("P", [])()])
def test_a_state_that_would_come_back_changed_is_not_stored(state):
    with pytest.raises(TypeError):
        tagged_json.encoded(state)
