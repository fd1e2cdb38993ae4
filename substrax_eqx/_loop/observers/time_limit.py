"""Stopping in time."""

import contextlib
import datetime
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..._progress.snapshot import StopReason
from ..live_run import LiveRun
from ..observer import NEVER, Observer

# Cautious figures for the last save, which includes the import of Orbax.
_SAVE_SECONDS = 1.5
_SAVED_BYTES_PER_SECOND = 100e6
# Between two rounds, a longer gap than this is a pause that will recur, such as a validation.
_LONG_GAP_SECONDS = 2.0


class _Reading(NamedTuple):
    """The clock at the start of a round."""

    step: int
    seconds: float


class TimeLimit(Observer):
    """Stops the run early enough to be saved by the deadline. It takes at least one step.

    Args:
        limit: Seconds from `started`.
        started: When the user called `train`, by `time.monotonic`.
        saved_bytes: The size of the last save, or `None` if the run is not saved.
    """

    def __init__(
        self, limit: float | datetime.timedelta, started: float, saved_bytes: int | None
    ) -> None:
        if isinstance(limit, datetime.timedelta):
            limit = limit.total_seconds()
        self._deadline = started + limit
        if saved_bytes is not None:
            self._deadline -= _SAVE_SECONDS + saved_bytes / _SAVED_BYTES_PER_SECOND
        self._first_step = 0
        self._readings: list[_Reading] = []
        self._longest_gap = 0.0
        self._next_look = NEVER
        self._is_out_of_time = False

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        self._first_step = run.step
        self._next_look = run.step + 1

    def observe(self, run: LiveRun) -> StopReason | None:
        has_stepped = run.step > self._first_step
        if has_stepped and run.cluster.any(self._is_out_of_time or self._seconds_left() <= 0):
            return "time_limit"
        return None

    def next_step(self, step: int) -> int:
        return max(self._next_look, step + 1)

    def poll(self, run: LiveRun) -> int:
        """How many more steps there is time for."""
        self._readings = [*self._readings[-1:], _Reading(run.step, time.monotonic())]
        before = self._readings[0]
        now = self._readings[-1]
        if before.step in (self._first_step, now.step):  # The first round includes the compile.
            return 2
        gap = now.seconds - before.seconds
        if gap > _LONG_GAP_SECONDS:
            self._longest_gap = max(self._longest_gap, gap)
        steps = self._seconds_left() * (now.step - before.step) / max(gap, 1e-9)
        return math.floor(min(max(steps, 0), NEVER - run.step))

    def respond(self, run: LiveRun, answers: Sequence[int]) -> None:
        """The rate is an estimate, so the next look comes halfway to where it points."""
        self._is_out_of_time = min(answers) <= 1
        self._next_look = run.step + min(answers) // 2

    def _seconds_left(self) -> float:
        return self._deadline - self._longest_gap - time.monotonic()
