"""Stopping at a given step."""

from ..._progress.snapshot import StopReason
from ..live_run import LiveRun
from ..observer import Observer


class StepLimit(Observer):
    """Ends training at `last_step`: the horizon, or the `until` of this call."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def next_step(self, step: int) -> int:
        return self._last_step

    def observe(self, run: LiveRun) -> StopReason | None:
        if run.step >= run.total_steps:
            return "horizon"
        if run.step >= self._last_step:
            return "until"
        return None
