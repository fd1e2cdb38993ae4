"""One loader, read by training and by an evaluation."""

import numpy as np
import pytest

import substrax_eqx as sx
from tests.data.served import Recorder, recorded

ROWS = np.arange(32).reshape(8, 4)
TWO_EPOCHS = [*range(32)] * 2


class OwnIterator:
    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.rows = iter(self.epoch())
        return self

    def __next__(self):
        return next(self.rows)

    def epoch(self):
        return ROWS


class Unrepeatable(OwnIterator):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def epoch(self):
        return self.rng.permutation(ROWS)


class HiddenCursor:
    cursor = 0

    def __iter__(self):
        self.cursor = 0
        yield from self.rest()

    def rest(self):
        while self.cursor < len(ROWS):
            self.cursor += 1
            yield ROWS[self.cursor - 1]


class SizedCursor(HiddenCursor):
    def __len__(self):
        return len(ROWS)


class Resumable(HiddenCursor):
    def __iter__(self):
        yield from self.rest()
        self.cursor = 0

    def get_state(self):
        return self.cursor

    def set_state(self, cursor):
        self.cursor = cursor


class Independent:
    def __iter__(self):
        return iter(ROWS)


def persistent_workers():
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(range(32), 4, num_workers=1, persistent_workers=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [OwnIterator, Resumable, Independent, persistent_workers])
def test_training_and_validation_each_get_every_row(make):
    loader = make()
    run = sx.train(Recorder(), loader, val=loader, val_every=3, max_steps=16)
    assert recorded(run).tolist() == TWO_EPOCHS
    assert set(run.history["val/loss/0"]) == {ROWS[:, 0].mean()}


@pytest.mark.parametrize("make", [OwnIterator, Resumable])
def test_training_goes_on_after_an_evaluation(make):
    loader = make()
    middle = sx.setup(Recorder(), loader, max_steps=16).train(3)
    assert middle.evaluate(loader)["loss/0"] == ROWS[:, 0].mean()
    assert recorded(middle.train()).tolist() == TWO_EPOCHS


def test_any_order_will_do_between_epochs():
    loader = Unrepeatable()
    run = sx.setup(Recorder(), loader, max_steps=16)
    for step in (8, 16):
        run.evaluate(loader)
        run = run.train(step)
    assert np.sort(recorded(run).reshape(2, -1)).ravel().tolist() == TWO_EPOCHS


@pytest.mark.parametrize("make", [Unrepeatable, HiddenCursor, SizedCursor])
def test_a_loader_that_cannot_be_put_back_is_refused(make):
    loader = make()
    with pytest.raises(sx.SetupError, match="val="):
        sx.train(Recorder(), loader, val=loader, val_every=3, max_steps=16)
