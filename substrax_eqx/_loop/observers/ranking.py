"""What follows from the monitored value: the best run, `on_plateau` and `patience`."""

import dataclasses
import math

import numpy as np

from ..._core.names import VALIDATION
from ..._progress.monitor import Monitor, Standing
from ..._progress.snapshot import Progress, Snapshot, StopReason
from ..._schedules.bound import BoundSchedules
from ..._schedules.plateaus import stalls_after
from ..live_run import LiveRun
from ..observer import Observer
from .validating import Validating


class Ranking(Observer):
    """Compares each new value of `monitor` with those before, and keeps the best run.

    Scores are compared like with like. Once something that they depend on has changed, the best is
    measured again, or where that cannot be done, the scores so far are dropped.

    Args:
        monitor: The value, and its direction.
        min_delta: The least gain that counts for `patience` and `on_plateau`.
        schedules: Those that act on a plateau, and those that vary a Device field.
        validating: It can measure an earlier state again. A run without `val` has none.
    """

    def __init__(
        self,
        monitor: Monitor,
        min_delta: float,
        schedules: BoundSchedules,
        validating: Validating | None,
    ) -> None:
        self._monitor = monitor
        self._min_delta = min_delta
        self._plateaus = schedules.on_plateau
        self._varying = schedules.varying_device_fields
        self._validating = validating

    def observe(self, run: LiveRun) -> None:
        progress = run.progress
        standing = progress.standing
        name = self._monitor.series_in(progress.history)
        if standing.is_outdated:
            standing = self._up_to_date(run, standing, name, self._as_last_judged(progress))
            self._keep(run, standing)
        series = progress.history.series.get(name)
        if series is None or series.steps[-1] != run.step or standing.judged == run.step:
            return
        if standing.best_step is not None and self._has_drifted(progress, name):
            standing = self._up_to_date(run, standing, name, progress)
        value = float(series.values[-1])
        standing = standing.after(run.step, value, self._monitor, self._min_delta)
        stalls = stalls_after(
            value, self._monitor, self._min_delta, self._plateaus, standing.stalls
        )
        self._keep(run, dataclasses.replace(standing, stalls=stalls))

    def _keep(self, run: LiveRun, standing: Standing) -> None:
        best = run.progress.best
        if standing.best_step is None:
            best = None
        elif standing.best_step == run.step:
            # The best must not hold on to the one before.
            own = dataclasses.replace(run.progress, standing=standing, best=None)
            best = Snapshot(run.state_to_store(), own)
        run.update(standing=standing, best=best)

    def _as_last_judged(self, progress: Progress) -> Progress:
        """With the step and the scheduled values that the last score was taken at."""
        step = progress.standing.judged
        row = progress.history.at(step)
        then = {name: row[f"device/{name}"] for name in self._varying if f"device/{name}" in row}
        return dataclasses.replace(
            progress, step=step, device_values={**progress.device_values, **then}
        )

    def _has_drifted(self, progress: Progress, name: str) -> bool:
        """Whether a schedule, or the step itself, has changed the meaning of the score."""
        changed = []
        if self._varying:
            row = progress.history.at(progress.standing.judged)
            now = progress.device_values
            changed = [
                f for f in self._varying if not np.array_equal(now[f], row.get(f"device/{f}", ()))
            ]
        if self._validating is None or not name.startswith(VALIDATION):
            return bool(changed)
        return self._validating.depends_on(changed)

    def _up_to_date(self, run: LiveRun, standing: Standing, name: str, at: Progress) -> Standing:
        """The standing with the best's score as it would be at that point."""
        since = standing.judged + 1
        best = run.progress.best
        if best is None or self._validating is None or not name.startswith(VALIDATION):
            return standing.restarted(since)
        if not self._validating.depends_on(fields=()):
            at = dataclasses.replace(at, step=best.progress.step)
        scores = self._validating.measured(run, Snapshot(best.state, at))
        return standing.measured_again(float(scores.get(name, math.nan)), since)


class Patience(Observer):
    """Stops the run after this many validations in a row that do not beat the best."""

    def __init__(self, validations: int) -> None:
        self._validations = validations

    def observe(self, run: LiveRun) -> StopReason | None:
        if run.progress.standing.stale >= self._validations:
            return "patience"
        return None
