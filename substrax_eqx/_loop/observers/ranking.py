"""What follows from the monitored value: the best run, `on_plateau` and `patience`."""

import dataclasses
from collections.abc import Sequence

from ..._progress.monitor import Monitor
from ..._progress.snapshot import Snapshot, StopReason
from ..._schedules.bindings import Binding
from ..._schedules.plateaus import stalls_after
from ..live_run import LiveRun
from ..observer import Observer


class Ranking(Observer):
    """Compares each new value of `monitor` with those before, and keeps the best run."""

    def __init__(self, monitor: Monitor, bindings: Sequence[Binding]) -> None:
        self._monitor = monitor
        self._bindings = bindings

    def observe(self, run: LiveRun) -> None:
        progress = run.progress
        series = progress.history.series.get(self._monitor.series_in(progress.history))
        if series is None or series.steps[-1] != run.step or progress.standing.judged == run.step:
            return
        value = float(series.values[-1])
        standing = progress.standing.after(run.step, value, self._monitor)
        stalls = stalls_after(value, self._monitor, self._bindings, standing.stalls)
        standing = dataclasses.replace(standing, stalls=stalls)
        best = progress.best
        if standing.best_step == run.step:
            # The best must not hold on to the one before.
            own = dataclasses.replace(progress, standing=standing, best=None)
            best = Snapshot(run.state_to_store(), own)
        run.update(standing=standing, best=best)


class Patience(Observer):
    """Stops the run after this many validations in a row that do not beat the best."""

    def __init__(self, validations: int) -> None:
        self._validations = validations

    def observe(self, run: LiveRun) -> StopReason | None:
        if run.progress.standing.stale >= self._validations:
            return "patience"
        return None
