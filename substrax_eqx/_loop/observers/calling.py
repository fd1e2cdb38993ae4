"""The user's callbacks."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._core.errors import SetupError
from ..._core.numbers import next_multiple
from ..._experiment.callbacks import STOP, Callback
from ..._progress.snapshot import Progress, Snapshot, StopReason
from ..answers import Answer
from ..live_run import LiveRun
from ..observer import Observer
from ..signals import Abandoned


class _Owed(NamedTuple):
    """The callbacks of a step that have not been called yet."""

    step: int
    callbacks: list[Callback]


class Calling(Observer):
    """Calls each callback at its steps, once, also where an exception comes between two of them.

    What one returns is recorded at once, so the next one sees it in the history.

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
        self._unrecorded: list[object] = []  # What the last callback returned, for a moment.
        owed = self._at(start.step)
        if not is_fresh:
            owed = owed[max(0, len(owed) - start.callbacks_owed) :]
        self._owed = _Owed(start.step, owed)

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        # After an error, several processes may differ in what they owe, and would then hang.
        self._remembers = run.cluster.is_alone

    def next_step(self, step: int) -> int:
        return min(next_multiple(step, callback.period) for callback in self._callbacks)

    def is_due(self, progress: Progress) -> bool:
        """Whether this step has callbacks that have not been called yet."""
        return bool(self._owed_at(progress.step))

    def observe(self, run: LiveRun) -> StopReason | None:
        owed = self._owed_at(run.step)
        if not owed:
            return None
        asks_to_stop = False
        with run.stopwatch.during("callbacks"), run.cluster.together():
            state = run.arrays.lasting_state()
            while owed:
                self._call_first(owed, self._argument(Snapshot(state, run.timed())))
                (returned,) = self._unrecorded
                asks_to_stop |= returned is STOP
                run.progress = Answer.of(returned).as_in_leader(run.cluster).added_to(run.progress)
                self._unrecorded.clear()
        if run.cluster.any(asks_to_stop):
            return "callback"
        return None

    def annotated(self, progress: Progress) -> Progress:
        if not self._remembers:
            return progress
        for returned in self._unrecorded:
            # It is refused if it was recorded after all, or is itself the reason for the stop.
            with contextlib.suppress(SetupError):
                progress = Answer.of(returned).added_to(progress)
        return dataclasses.replace(progress, callbacks_owed=len(self._owed_at(progress.step)))

    def _call_first(self, owed: list[Callback], argument: object) -> None:
        before = list(owed)
        try:
            # One line calls it, strikes it off and keeps its answer. So one that raises is not
            # called again, and no answer is lost.
            self._unrecorded.append(owed.pop(0).function(argument))
        except Abandoned:
            owed[:] = before
            raise

    def _at(self, step: int) -> list[Callback]:
        return [callback for callback in self._callbacks if step and step % callback.period == 0]

    def _owed_at(self, step: int) -> list[Callback]:
        if self._owed.step != step:
            self._owed = _Owed(step, self._at(step))
        return self._owed.callbacks
