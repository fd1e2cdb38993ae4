"""`run.timing` and the speeds, on a clock that moves only when a test moves it."""

import time

import pytest

import substrax_eqx as sx
from tests.common import Regression, batches
from tests.loop.test_validation_sets import NoBatches
from tests.store.helpers import plain, read_lines

PHASES = ["compile", "steps", "data", "validation", "callbacks", "saving"]


class Clock:
    now = 0.0

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


class Slow:
    def __init__(self, items, clock, seconds):
        self.items, self.clock, self.seconds = items, clock, seconds

    def __iter__(self):
        for item in self.items:
            self.clock.advance(self.seconds)
            yield item


def test_each_second_goes_to_its_phase(clock, tmp_path):
    start = sx.setup(
        Regression(),
        Slow(batches(), clock, 2),
        max_steps=8,
        val=Slow(batches(1), clock, 100),
        val_every=4,
        callbacks=[sx.every(2, lambda run: clock.advance(1000))],
        loggers=[sx.loggers.JSONLines(tmp_path / "log.jsonl")],
        log_every=4,
    )
    before = clock.now
    half = start.train(until=4)
    run = half.train()
    assert list(run.timing) == PHASES and not any(start.timing.values())
    assert (half.timing.validation, half.timing["callbacks"]) == (100, 2000)
    assert (run.timing.validation, run.timing.callbacks, run.timing.steps) == (200, 4000, 0)
    assert run.timing.data == clock.now - before - 4200 > 0
    assert "validation 200.00 s" in str(run) and "  time" not in str(start)
    last = read_lines(tmp_path / "log.jsonl")[-1]
    assert (last["speed/steps_per_second"], last["speed/examples_per_second"]) == (0.5, 4)


def test_timing_goes_on_after_a_resume_and_stays_out_of_the_records(tmp_path):
    first = plain(run_dir=tmp_path, val=batches(1), val_every=2).train(until=4)
    resumed = plain(run_dir=tmp_path, val=batches(1), val_every=2, resume=True)
    assert resumed.timing.steps == first.timing.steps > 0
    assert resumed.timing.saving < first.timing.saving  # No checkpoint knows its own time.
    run = resumed.train()
    assert all(run.timing[name] > resumed.timing[name] for name in ("steps", "validation"))
    names = {*run.history, *(n for row in read_lines(tmp_path / "metrics.jsonl") for n in row)}
    assert not any("speed" in name or name in PHASES for name in names)


def test_without_batches_there_are_no_examples(tmp_path):
    logger = sx.loggers.JSONLines(tmp_path / "log.jsonl")
    sx.train(NoBatches(), None, max_steps=2, loggers=[logger])
    (row,) = read_lines(logger.path)
    assert row["speed/steps_per_second"] > 0 and "speed/examples_per_second" not in row
