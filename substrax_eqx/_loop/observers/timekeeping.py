"""Giving `run.timing` to the runs that outlast training."""

from ..live_run import LiveRun
from ..observer import Observer


class Timekeeping(Observer):
    """Notes the time spent so far. It comes last, so that the result counts the last save."""

    def observe(self, run: LiveRun) -> None:
        run.progress = run.timed()

    def finish(self, run: LiveRun) -> None:
        run.result = run.timed_result()
