"""Sending the history to loggers, none of which can end the run."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._core.errors import warn
from ..._core.names import EXAMPLES_PER_SECOND, STEPS_PER_SECOND
from ..._core.secrets import scrubbed
from ..._progress.log_rows import rows_of
from ..._progress.snapshot import Progress
from ..._progress.timing import Work
from ...loggers import Logger, RunInfo
from ...loggers._media import Media
from ...loggers._protocol import Outcome
from ..live_run import LiveRun
from ..observer import Observer
from ..signals import LOGGERS, PROTECTED, Abandoned, Signals

_OPTIONAL_METHODS = ("flush", "mark")


class _Call(NamedTuple):
    """A call of one logger's method."""

    logger: Logger
    method: str
    make: Callable[[Logger], object]


class _Outbox(NamedTuple):
    """The calls still to be made, and how far the log is once they have been.

    It is replaced whole, and each call leaves it on the line that makes the call. So an exception
    between two lines loses no call, and repeats none.
    """

    calls: collections.deque[_Call]
    read_to: int  # The step up to which the history has been read.
    last_row: int  # The step of the last row.
    is_closed: bool = False  # Also before the loggers are started.


class _Speedometer:
    """Tells how fast the rounds since its last reading were."""

    def __init__(self) -> None:
        self._read_at = Work()
        self._speeds: dict[str, float] = {}

    def read(self, work: Work) -> dict[str, float]:
        """Without a new round, the last reading again. Batches without rows give no examples."""
        before = self._read_at
        seconds = work.seconds - before.seconds
        if work.steps > before.steps and seconds > 0:
            self._speeds = {STEPS_PER_SECOND: (work.steps - before.steps) / seconds}
            if work.examples > before.examples:
                self._speeds[EXAMPLES_PER_SECOND] = (work.examples - before.examples) / seconds
            self._read_at = work
        return self._speeds


class Logging(Observer):
    """The loggers of one `train`. Any method can be called again after an exception.

    Args:
        loggers: Where the rows go.
        every: Steps between rows.
        info: What the loggers are told at the start.
        signals: They may abandon a logger that hangs.
        exact: The one among `loggers` that gets no speeds, so that equal runs have equal logs.
    """

    def __init__(
        self,
        loggers: Sequence[Logger],
        every: int,
        info: RunInfo,
        signals: Signals,
        exact: Logger | None = None,
    ) -> None:
        self._loggers = list(loggers)
        self._exact = exact
        self._speedometer = _Speedometer()
        self._every = every
        self._signals = signals
        self._warned: set[int] = set()
        self._dropped: set[int] = set()
        self._info = info
        self._outbox = _Outbox(collections.deque(), info.step, info.step, is_closed=True)

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        """Starts each logger. One that fails to start is left out from then on."""
        if run.cluster.is_leader and self._loggers:
            starts = collections.deque(self._calls("start", self._info))
            self._outbox = self._outbox._replace(calls=starts, is_closed=False)
            self._deliver()

    def meanwhile(self, run: LiveRun) -> None:
        if not self._outbox.is_closed:
            progress = run.progress
            if run.result is not None:  # It may hold a callback's answer that came in last.
                progress = run.result.progress
            with self._signals.under(PROTECTED):
                self._catch_up(progress, run.stopwatch.work)

    def _catch_up(self, progress: Progress, work: Work) -> None:
        """Logs what is new: each `every`-th step, each rarer value, and a last step."""
        self._deliver()
        after = self._outbox.read_to
        last_step = None
        if progress.stop_reason is not None and self._outbox.last_row < progress.step:
            last_step = progress.step
            after = min(after, last_step - 1)
        if after == progress.step:
            return
        rows = rows_of(progress.history, after, self._every, last_step)
        if progress.shown.media and progress.shown.step > after:
            rows.setdefault(progress.shown.step, {})
        calls: collections.deque[_Call] = collections.deque()
        for step, row in sorted(rows.items()):
            speeds = {}
            if "loss" in row:
                speeds = self._speedometer.read(work)
            calls.extend(self._calls_for_row(step, row, speeds, progress.shown.at(step)))
        if rows:
            calls.extend(self._calls("flush"))
        self._outbox = _Outbox(calls, progress.step, max(rows, default=self._outbox.last_row))
        self._deliver()

    def close(self, run: LiveRun, outcome: Outcome) -> None:
        """Tells each logger how training ended, and closes it."""
        self.meanwhile(run)
        if not self._outbox.is_closed:
            calls = [*self._outbox.calls, *self._calls("mark", outcome), *self._calls("close")]
            self._outbox = self._outbox._replace(calls=collections.deque(calls), is_closed=True)
        self._deliver()

    def _calls_for_row(
        self,
        step: int,
        row: Mapping[str, float],
        speeds: Mapping[str, float],
        media: Mapping[str, Media],
    ) -> Iterator[_Call]:
        for logger in self._loggers:
            values = dict(row)
            if logger is not self._exact:
                values |= speeds
            shows_media = bool(media) and hasattr(logger, "log_media")
            if shows_media:
                yield _call(logger, "log_media", step, dict(media))
            if shows_media or values:
                yield _call(logger, "log", step, values)

    def _calls(self, method: str, *arguments: object) -> Iterable[_Call]:
        for logger in self._loggers:
            if method not in _OPTIONAL_METHODS or hasattr(logger, method):
                yield _call(logger, method, *arguments)

    def _deliver(self) -> None:
        calls = self._outbox.calls
        while calls:
            if id(calls[0].logger) in self._dropped:
                calls.popleft()
            else:
                with self._signals.under(LOGGERS):
                    self._make_first(calls)

    def _make_first(self, calls: collections.deque[_Call]) -> None:
        call = calls[0]
        try:
            calls.popleft().make(call.logger)
        except BaseException as error:
            if calls and calls[0] is call:
                raise  # The call was not made, so this is not the logger's error.
            if call.method == "start" or isinstance(error, Abandoned):
                self._dropped.add(id(call.logger))
            if not isinstance(error, Exception | Abandoned):
                raise
            self._warn(call, error)

    def _warn(self, call: _Call, error: BaseException) -> None:
        if id(call.logger) not in self._warned:
            self._warned.add(id(call.logger))
            name = type(call.logger).__name__
            warn(f"{name}.{call.method} failed, and training goes on: {scrubbed(repr(error))}")


def _call(logger: Logger, method: str, *arguments: object) -> _Call:
    return _Call(logger, method, operator.methodcaller(method, *arguments))
