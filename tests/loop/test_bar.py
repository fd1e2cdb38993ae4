import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._loop.observers.bar import status
from tests.common import Regression, batches


def test_it_is_off_outside_terminals(capsys):
    sx.train(Regression(), batches())
    assert capsys.readouterr() == ("", "")


def test_the_numbers_stay_whole_in_a_narrow_terminal(capsys, monkeypatch):
    class AnExperimentWithAVeryLongName(Regression):
        pass

    monkeypatch.setenv("COLUMNS", "72")
    start = sx.setup(
        AnExperimentWithAVeryLongName(),
        batches(),
        max_steps=1_000_000,
        val=batches(2),
        val_every=50,
        progress=True,
    )
    history = start.train(100).history
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert out == "" and len(line) <= 72 and line.startswith("An") and "100/1000000" in line
    assert f"loss {history['loss'][-20:].mean():.3g}  val {history['val/loss'][-1]:.3g}" in line


def test_a_run_that_diverges_at_once_still_raises_its_own_error():
    with pytest.raises(sx.DivergenceError):
        sx.train(Regression(scale=float("inf")), batches(), progress=True)


@pytest.mark.parametrize(
    ("speed", "rate"),
    [(None, ""), (0.04, "25.0 s/step  "), (12.34, "12.3 steps/s  "), (171_242, "171k steps/s  ")],
)
def test_status(speed, rate):
    history = sx.History().extended(np.arange(4), {"loss": np.array([1, np.nan, -np.inf, 2])})
    assert status(history, speed) == f"{rate}loss 1.5"
