"""The user's callbacks."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._core.numbers import next_multiple
from ..._experiment.callbacks import STOP, Callback
from ..._progress.snapshot import Progress, Snapshot, StopReason
from ..live_run import LiveRun
from ..observer import Observer
from ..signals import Abandoned


class _Owed(NamedTuple):
    """The callbacks of a step that have not been called yet."""

    step: int
    callbacks: list[Callback]


class Calling(Observer):
    """Calls each callback at its steps, once, also where an exception comes between two of them.

    Args:
        callbacks: In the order in which they are called.
        argument: Makes what a callback is given from the run's snapshot.
        start: The progress that training starts from.
        is_fresh: Whether the callbacks of that step are all still to come.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        argument: Callable[[Snapshot], object],
        start: Progress,
        *,
        is_fresh: bool,
    ) -> None:
        self._callbacks = callbacks
        self._argument = argument
        self._remembers = True
        owed = self._at(start.step)
        if not is_fresh:
            owed = owed[max(0, len(owed) - start.callbacks_owed) :]
        self._owed = _Owed(start.step, owed)

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        # After an error, several processes may differ in what they owe, and would then hang.
        self._remembers = run.cluster.is_alone

    def next_step(self, step: int) -> int:
        return min(next_multiple(step, callback.period) for callback in self._callbacks)

    def observe(self, run: LiveRun) -> StopReason | None:
        owed = self._owed_at(run.step)
        if not owed:
            return None
        argument = self._argument(Snapshot(run.arrays.lasting_state(), run.progress))
        answers = []
        with run.cluster.together():
            while owed:
                before = list(owed)
                try:
                    # One line calls it and strikes it off, so one that raises is not called again.
                    answers.append(owed.pop(0).function(argument))
                except Abandoned:
                    owed[:] = before
                    raise
        if run.cluster.any(any(answer is STOP for answer in answers)):
            return "callback"
        return None

    def annotated(self, progress: Progress) -> Progress:
        if not self._remembers:
            return progress
        return dataclasses.replace(progress, callbacks_owed=len(self._owed_at(progress.step)))

    def _at(self, step: int) -> list[Callback]:
        return [callback for callback in self._callbacks if step and step % callback.period == 0]

    def _owed_at(self, step: int) -> list[Callback]:
        if self._owed.step != step:
            self._owed = _Owed(step, self._at(step))
        return self._owed.callbacks
