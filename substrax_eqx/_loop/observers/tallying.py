"""The `train/` series: the loss and its metrics over the steps between two validations."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from ..._core.errors import SetupError, did_you_mean
from ..._core.names import TRAINING
from ..._progress.horizon import Horizon
from ..._progress.snapshot import Progress
from ..._step.records import Measured, StepRecord
from ..observer import NEVER, Observer


class Tallying(Observer):
    """Combines what the steps measured, and records it at the end of each interval.

    It reads a round's record, so an interval may end in the middle of a round. The device waits
    there only if something must then act on the value.

    Args:
        horizon: The run's length, and that of an epoch.
        every: Steps in an interval, or `None` for an epoch.
        monitored: The series that ranks the run.
    """

    def __init__(self, horizon: Horizon, every: int | None, monitored: str) -> None:
        self._horizon = horizon
        self._every = every
        self._is_monitored = monitored.startswith(TRAINING)

    def next_step(self, step: int) -> int:
        if self._is_monitored:
            return self._horizon.validation_after(step, self._every)
        return NEVER

    def after(self, progress: Progress, record: StepRecord, steps: int) -> Progress:
        """`progress`, with the first `steps` steps of a record that starts there counted in."""
        if not (steps and (record.metrics or self._is_monitored)):
            return progress
        ends = self._ends_within(progress.step, progress.step + steps)
        applied = np.flatnonzero(np.repeat(record.streak[:steps] == 0, self._horizon.accum))
        intervals = np.searchsorted(ends, progress.step + 1 + applied // self._horizon.accum)

        tally = {}
        columns = {}
        for name, measured in (record.losses | record.metrics).items():
            key = f"{measured.kind.__name__} of {name}"
            totals = _totals(measured, applied, intervals, len(ends), progress.tally.get(key, ()))
            values = measured.kind.of_totals(*(total[..., :-1] for total in totals))
            columns[TRAINING + name] = np.moveaxis(values, -1, 0)
            tally[key] = [total[..., -1].copy() for total in totals]
        history = progress.history
        if len(ends):
            history = history.extended(ends, columns)
        return dataclasses.replace(progress, history=history, tally=tally)

    def _ends_within(self, start: int, stop: int) -> np.ndarray:
        """The steps after `start`, and up to `stop`, that end an interval."""
        ends = []
        step = start
        while step < stop:
            step = self._horizon.validation_after(step, self._every)
            if step <= stop:
                ends.append(step)
        return np.array(ends, np.int64)


def check_monitored(monitored: str, names: Collection[str]) -> None:
    """Raises `SetupError` if `monitor` names a `train/` series that is not among these."""
    series = [TRAINING + name for name in names]
    if monitored.startswith(TRAINING) and monitored not in series:
        raise SetupError(
            f"monitor is {monitored!r}, but training gives {', '.join(series)}. Return the value "
            "as one of sx.Loss(value, metrics={...})." + did_you_mean(monitored, series)
        )


def _totals(
    measured: Measured,
    applied: np.ndarray,
    intervals: np.ndarray,
    complete: int,
    carried: Sequence[np.ndarray],
) -> list[np.ndarray]:
    """Each term's total over each of the `complete` intervals, and over the one after them.

    Terms are taken in one by one, so no rounding depends on where a round or a process ended.

    Args:
        measured: One metric's statistics on each micro-batch.
        applied: The micro-batches that count.
        intervals: The interval of each of those.
        complete: How many intervals end within the record.
        carried: The totals of the first interval from before the record.
    """
    kind = measured.kind
    terms = kind.terms(*(statistic[..., applied] for statistic in measured.statistics))
    totals = [np.full((*term.shape[:-1], complete + 1), kind.start) for term in terms]
    # The loss may have been edited before a resume.
    if [np.shape(total) for total in carried] == [term.shape[:-1] for term in terms]:
        for total, before in zip(totals, carried, strict=True):
            total[..., 0] = before
    with np.errstate(all="ignore"):
        for total, term in zip(totals, terms, strict=True):
            kind.combine.at(total.T, intervals, term.T)
    return totals
