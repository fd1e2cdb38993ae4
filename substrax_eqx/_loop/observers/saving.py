"""When checkpoints are saved."""

import contextlib
import dataclasses
import enum
import time
from collections.abc import Callable, Sequence

from ..._core.numbers import next_multiple
from ..._progress.snapshot import Snapshot
from ..._store.saver import Saver
from ..live_run import LiveRun
from ..observer import NEVER, Observer
from ..signals import PROTECTED

_PERIOD_SECONDS = 300


class _Due(enum.IntEnum):
    """What should be saved now. `LATEST` includes the bests that are waiting."""

    NOTHING = 0
    BESTS = 1
    LATEST = 2


class Saving(Observer):
    """Saves at each period, each new best when the saver has time for it, and the result.

    Args:
        saver: Writes the run's directory.
        every: Steps between checkpoints, or `None` to go by the clock.
        before_saving: Brings the logs up to the run, as a resume logs only what follows.
        callbacks_owed: By the step that training starts from, which is saved again after them.
    """

    def __init__(
        self,
        saver: Saver,
        every: int | None,
        before_saving: Callable[[LiveRun], None],
        callbacks_owed: int,
    ) -> None:
        self._callbacks_owed = callbacks_owed
        self._saver = saver
        self._every = every
        self._before_saving = before_saving
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._noted_best: Snapshot | None = None

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        self._saved_step = run.step
        start = dataclasses.replace(run.progress, callbacks_owed=self._callbacks_owed)
        with run.stopwatch.during("saving"):
            self._saver.open(start, resources)
            if run.step and not self._saver.has_checkpoints:  # A branch must hold its own start.
                with run.signals.under(PROTECTED):
                    self._note_best(start.best)
                    self._saver.save(Snapshot(run.state_to_store(), start))

    def observe(self, run: LiveRun) -> None:
        self._note_best(run.progress.best)

    def next_step(self, step: int) -> int:
        if self._every is None:
            return NEVER
        return next_multiple(step, self._every)

    def poll(self, run: LiveRun) -> int:
        if self._saver.failure():
            return _Due.NOTHING
        if self._every and run.step % self._every == 0 and run.step > self._saved_step:
            return _Due.LATEST
        if self._saver.is_busy:
            return _Due.NOTHING
        is_time = not self._every and time.monotonic() > self._saved_at + _PERIOD_SECONDS
        if (self._every or is_time) and self._saver.prepare():
            return _Due.NOTHING
        if is_time:
            return _Due.LATEST
        if self._saver.has_time_for_bests:
            return _Due.BESTS
        return _Due.NOTHING

    def respond(self, run: LiveRun, answers: Sequence[int]) -> None:
        due = max(answers)
        if due == _Due.NOTHING:
            return
        with run.signals.under(PROTECTED), run.stopwatch.during("saving"):
            self._before_saving(run)
            if due == _Due.BESTS:
                self._saver.save(None)
                return
            state = self._saver.buffered(run.arrays.borrowed_state()) or run.state_to_store()
            self._saver.save(Snapshot(state, run.timed()))
            self._saved_step = run.step
            self._saved_at = time.monotonic()

    def failure(self) -> BaseException | None:
        return self._saver.failure()

    def finish(self, run: LiveRun) -> None:
        if not self._saver.is_open:
            return
        assert run.result is not None
        with run.stopwatch.during("saving"):
            if not self._saver.failure():
                self._note_best(run.result.progress.best)
                self._before_saving(run)
                self._saver.save(run.timed_result())
            self._saver.wait()

    def _note_best(self, best: Snapshot | None) -> None:
        if best is not None and best is not self._noted_best:
            self._saver.note_best(best)
            self._noted_best = best
