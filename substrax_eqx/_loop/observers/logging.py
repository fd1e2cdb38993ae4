"""Sending the history to loggers, none of which can end the run."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..._core.errors import warn
from ..._core.secrets import scrubbed
from ..._progress.history import History
from ..._progress.snapshot import Progress
from ...loggers import Logger, RunInfo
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


class Logging(Observer):
    """The loggers of one `train`. Any method can be called again after an exception."""

    def __init__(
        self, loggers: Sequence[Logger], every: int, info: RunInfo, signals: Signals
    ) -> None:
        self._loggers = list(loggers)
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
            with self._signals.under(PROTECTED):
                self._catch_up(run.progress)

    def _catch_up(self, progress: Progress) -> None:
        """Logs each `every`-th step and each validation since the last call, and a last step."""
        self._deliver()
        after = self._outbox.read_to
        last_step = None
        if progress.stop_reason is not None and self._outbox.last_row < progress.step:
            last_step = progress.step
            after = min(after, last_step - 1)
        if after == progress.step:
            return
        rows = self._rows(progress.history, after, last_step)
        calls: collections.deque[_Call] = collections.deque()
        for step in sorted(rows):
            for logger in self._loggers:
                calls.append(_call(logger, "log", step, dict(rows[step])))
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

    def _rows(
        self, history: History, after: int, last_step: int | None
    ) -> dict[int, dict[str, float]]:
        rows: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for name, series in history.series.items():
            start = np.searchsorted(series.steps, after, side="right")
            steps = series.steps[start:]
            values = series.values[start:]
            if values.ndim == 1 and values.dtype.kind != "c":
                wanted = slice(None) if name.startswith("val/") else self._are_due(steps, last_step)
                numbers = values[wanted].astype(float).tolist()
                for step, value in zip(steps[wanted].tolist(), numbers, strict=True):
                    rows[step][name] = value
        return rows

    def _are_due(self, steps: np.ndarray, last_step: int | None) -> np.ndarray:
        are_due = steps % self._every == 0
        if last_step is not None:
            are_due |= steps == last_step
        return are_due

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
