"""Preparing a round: calling the schedules and reading the loader."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._data.sources import BatchSource, Taken
from .._progress.snapshot import Progress
from .._progress.timing import Stopwatch
from .._schedules.scheduler import ScheduledValues, Scheduler
from .observer import NEVER
from .rounds import Round
from .signals import LOADER, SCHEDULES, Signals


@dataclasses.dataclass(frozen=True)
class Stager:
    """Stages one run's rounds. An error goes into the round, so that all processes hear of it.

    Attributes:
        source: The batches.
        scheduler: The scheduled values.
        accum: Batches in a step.
        signals: They may cut a slow loader or schedule short.
        stopwatch: It times the loader.
        steady_from: The step from which only schedules change the objective, or `NEVER`.
    """

    source: BatchSource
    scheduler: Scheduler
    accum: int
    signals: Signals
    stopwatch: Stopwatch
    steady_from: int

    def stage(self, progress: Progress, steps: int, previous: Round | None) -> Round:
        """At most `steps` steps: those after `progress`, or after `previous` if that is running."""
        values = self.values(progress, steps, previous)
        return self.joined(
            values, self.batches(progress, values.steps, previous), progress, previous
        )

    def values(self, progress: Progress, steps: int, previous: Round | None) -> ScheduledValues:
        with self.signals.under(SCHEDULES):
            return self.scheduler.values(_done(progress, previous), steps, progress.standing.stalls)

    def batches(self, progress: Progress, steps: int, previous: Round | None) -> Taken:
        bookmark = (previous or progress).bookmark
        position = progress.offset.position(_done(progress, previous), self.accum)
        if self.signals.errors:  # One that was held back must not wait for a stalled loader.
            steps = 0
        try:
            with self.stopwatch.during("data"), self.signals.under(LOADER):
                return self.source.take(bookmark, position, steps, self.accum, self.signals.pending)
        except BaseException as error:
            return Taken([], bookmark, error)

    def joined(
        self, values: ScheduledValues, taken: Taken, progress: Progress, previous: Round | None
    ) -> Round:
        """The round of these values and batches. There may be batches for fewer steps."""
        return Round(
            steps=sum(block.size for block in taken.blocks) // self.accum,
            blocks=taken.blocks,
            values=values,
            schedules=self.scheduler.tables(values),
            bookmark=taken.bookmark,
            reuse_from=self._reuse_from(values, progress, previous),
            error=taken.error or values.error,
        )

    def _reuse_from(
        self, values: ScheduledValues, progress: Progress, previous: Round | None
    ) -> int:
        """The program compares each step's Device values with the last, but not the first's."""
        if self.steady_from == NEVER or not values.steps:
            return self.steady_from
        before: Mapping[str, np.ndarray] = progress.device_values
        if previous is not None:
            before = self.scheduler.device_values(previous.values, previous.steps)
        for name, first in self.scheduler.device_values(values, 1).items():
            if not np.array_equal(first, before.get(name, np.nan)):
                second_step = _done(progress, previous) + 2
                return max(self.steady_from, second_step)
        return self.steady_from


def _done(progress: Progress, previous: Round | None) -> int:
    """The steps that come before the round being staged."""
    if previous is None:
        return progress.step
    return progress.step + previous.steps
