"""An exception at any line of the loop leaves a run that trains on as if nothing had happened."""

import collections
import contextlib
import random
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._compile.program import DONATED_BYTES
from substrax_eqx._store.directory import RunDirectory
from tests.common import Regression, batches
from tests.store.helpers import read_lines, without_speeds

PACKAGE = Path(sx.__file__).parent
DRIVER = [PACKAGE / "_loop/driver.py"]
LOOP = [*PACKAGE.glob("_loop/**/*.py"), PACKAGE / "_data/stream.py", PACKAGE / "_store/saver.py"]
STEPS = 6


class Stray(Exception):
    pass


@contextlib.contextmanager
def tracing(files, on_line):
    """Calls `on_line(file, number)` before each line of these files that `Driver.train` runs."""
    names, inside = set(map(str, files)), []

    def in_frame(frame, event, argument):
        if event == "line":
            on_line(frame.f_code.co_filename, frame.f_lineno)
        return in_frame

    def on_call(frame, event, argument):
        # `train` itself holds only the outermost `try`, which nothing can be outside of.
        if frame.f_code.co_qualname == "Driver.train":
            inside.append(True)
        elif inside and frame.f_code.co_filename in names:
            return in_frame
        return None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


class Job:
    """A run with a donated state and a bit of everything, and all that it tells the outside."""

    def __init__(self, run_dir, fails_at):
        self.run_dir, self.fails_at = run_dir, fails_at
        self.calls, self.rows, self.marks = [], [], []
        # The short batch makes some rounds take two calls, of two programs.
        loader = [*batches(2), *batches(1, size=4)]
        self.begin = sx.setup(
            Regression(width=DONATED_BYTES // 16),
            loader,
            max_steps=STEPS,
            steps_per_call=2,
            val=batches(1, seed=1),
            val_every=4,
            schedules={"learning_rate": lambda total: lambda t: 1e-4 / t},
            callbacks=[sx.every(4, self.first_callback), sx.every(4, self.calls.append)],
            loggers=[self],
            log_every=1,
            run_dir=run_dir,
        )

    def first_callback(self, run):
        self.calls.append(run)
        if run.step == self.fails_at:
            raise OSError("disk")

    def start(self, info):
        self.rows[:] = [row for row in self.rows if row[0] <= info.step]
        self.marks.append("start")

    def log(self, step, metrics):
        self.rows.append((step, without_speeds(metrics)))

    def mark(self, outcome):
        self.marks.append("mark")

    def close(self):
        self.marks.append("close")

    def reset(self):
        for record in (self.calls, self.rows, self.marks):
            record.clear()
        if self.run_dir:
            shutil.rmtree(self.run_dir, ignore_errors=True)

    def finish(self, run):
        """All that can be seen of the whole run, once `run` has been trained to its end."""
        try:
            run = run.train()
        except OSError as error:
            run = error.run.train()
        arrays = jax.tree.leaves((run.params, run.best().params, run.history))
        assert self.marks == ["start", "mark", "close"] * (len(self.marks) // 3)
        return {
            "bits": [hash(np.array(array).tobytes()) for array in arrays],
            "callbacks": [called.step for called in self.calls],
            "log": list(self.rows),
            "file": self.run_dir and read_lines(self.run_dir / "metrics.jsonl"),
        }


def raising_at(line, visit):
    visits = iter(range(visit + 1))

    def on_line(*here):
        if here == line and next(visits) == visit:
            raise Stray  # Python then stops tracing.

    return on_line


def check_lines(files, run_dir=None, fails_at=None, at_most=None):
    job, rng, visits = Job(run_dir, fails_at), random.Random(0), collections.Counter()
    whole = job.finish(job.begin)
    assert whole["callbacks"] == [4, 4] and len(whole["log"]) == STEPS
    job.reset()
    with contextlib.suppress(OSError), tracing(files, lambda *line: visits.update([line])):
        job.begin.train()
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    lines = rng.sample(sorted(visits), min(len(visits), at_most or len(visits)))
    raised = 0
    for line in lines:
        job.reset()
        try:
            with tracing(files, raising_at(line, rng.randrange(visits[line]))):
                run = job.begin.train()  # Timing decides whether a few lines are reached.
        except (Stray, OSError) as error:
            assert hasattr(error, "run"), line
            run, raised = error.run, raised + isinstance(error, Stray)
        assert list(map(signal.getsignal, signal.valid_signals())) == handlers, line
        if run_dir:
            with RunDirectory(run_dir).locked():
                assert max(RunDirectory(run_dir).steps(), default=0) == run.step, line
        assert job.finish(run) == whole, line
    assert raised > 0.9 * len(lines) > 0


def test_each_line_of_the_driver():
    check_lines(DRIVER)


def test_some_lines_of_the_loop_while_another_error_is_handled():
    check_lines(LOOP, fails_at=4, at_most=60)


@pytest.mark.slow
@pytest.mark.parametrize("fails_at", [None, 4])
def test_each_line_of_the_loop_with_a_run_directory(tmp_path, fails_at):
    check_lines(LOOP, tmp_path / "run", fails_at)
