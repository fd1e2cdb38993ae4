"""The host's side of a run, as the driver sees it."""

import contextlib
import dataclasses
import typing
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .._progress.snapshot import Snapshot, StopReason
from ..loggers import Outcome
from .live_run import LiveRun
from .observer import Observer
from .observers.tallying import Tallying
from .rounds import Landed, Round
from .staging import Stager

_PRECEDENCE: Sequence[StopReason] = typing.get_args(StopReason)


class Trainee(Protocol):
    """What a driver trains: a `SingleRun`, or a sweep's stack of them.

    The methods that `Observer` has too are passed on to each observer.
    """

    @property
    def is_over(self) -> bool: ...

    def open(self, resources: contextlib.ExitStack) -> None: ...

    def pause(self) -> None:
        """Lets the observers look at the run, and stops it if one of them asks to."""

    def next_step(self, step: int) -> int: ...

    def stage(self, steps: int, previous: Round | None) -> Round:
        """The next round, or the one after `previous` if that is running."""
        ...

    def poll(self) -> list[int]: ...

    def respond(self, answers: Sequence[Sequence[int]]) -> None:
        """`answers` holds each process's result of `poll`."""

    def meanwhile(self) -> None: ...

    def absorb(self, landed: Landed) -> None:
        """Takes a finished round into the history, unless it is there already."""

    def failure(self) -> BaseException | None: ...

    def stop_at(self, step: int, reason: StopReason) -> None:
        """Makes this step the result, if the run stands there and has none yet."""

    def finish(self) -> None: ...

    def close(self, outcome: Callable[[StopReason | None], Outcome]) -> None:
        """`outcome` tells how training ended for a run that stopped for a given reason."""


class Refusal(NamedTuple):
    """The step at which a run diverged."""

    round: Round
    steps_before: int  # In that round.
    loss: float


class SingleRun:
    """One run with its observers.

    Args:
        run: Where it stands.
        stager: Prepares its rounds.
        observers: In the order in which they look at a step.
        tallying: The one among them that reads each round's record.
        streak_limit: The number of refused steps in a row at which it has diverged.

    Attributes:
        refusal: The step at which it diverged, if it did.
    """

    def __init__(
        self,
        run: LiveRun,
        stager: Stager,
        observers: Sequence[Observer],
        tallying: Tallying,
        streak_limit: int,
    ) -> None:
        self.run = run
        self.stager = stager
        self.refusal: Refusal | None = None
        self._observers = observers
        self._tallying = tallying
        self._streak_limit = streak_limit

    @property
    def is_over(self) -> bool:
        return self.run.result is not None

    def open(self, resources: contextlib.ExitStack) -> None:
        for observer in self._observers:
            observer.open(self.run, resources)

    def pause(self) -> None:
        answers = [observer.observe(self.run) for observer in self._observers]
        for reason in _PRECEDENCE:
            if reason in answers:
                self.stop_at(self.run.step, reason)

    def next_step(self, step: int) -> int:
        return min(observer.next_step(step) for observer in self._observers)

    def stage(self, steps: int, previous: Round | None) -> Round:
        return self.stager.stage(self.run.progress, steps, previous)

    def poll(self) -> list[int]:
        return [observer.poll(self.run) for observer in self._observers]

    def respond(self, answers: Sequence[Sequence[int]]) -> None:
        for observer, own in zip(self._observers, zip(*answers, strict=True), strict=True):
            observer.respond(self.run, own)

    def meanwhile(self) -> None:
        for observer in self._observers:
            observer.meanwhile(self.run)

    def absorb(self, landed: Landed) -> None:
        if self.run.step == landed.start and self.run.progress.stop_reason is None:
            self._record(landed)
        if self.run.progress.stop_reason == "diverged":
            self.stop_at(self.run.step, "diverged")

    def failure(self) -> BaseException | None:
        return next(filter(None, (observer.failure() for observer in self._observers)), None)

    def stop_at(self, step: int, reason: StopReason) -> None:
        run = self.run
        if run.result is not None or run.step != step:
            return
        # A stop that an exception cut short keeps its reason.
        run.update(stop_reason=run.progress.stop_reason or reason)
        progress = run.progress
        for observer in self._observers:
            progress = observer.annotated(progress)
        run.result = Snapshot(run.arrays.lasting_state(), progress)

    def finish(self) -> None:
        if self.is_over:
            for observer in self._observers:
                observer.finish(self.run)

    def close(self, outcome: Callable[[StopReason | None], Outcome]) -> None:
        for observer in self._observers:
            observer.close(self.run, outcome(self.run.progress.stop_reason))

    def _record(self, landed: Landed) -> None:
        """The round's steps, up to the one at which the run diverged, if it did."""
        progress = self.run.progress
        scheduler = self.stager.scheduler
        record = landed.layout.unpacked(landed.table, self.stager.accum)
        fatal = np.flatnonzero(record.streak >= self._streak_limit)
        count = landed.round.steps
        if len(fatal):
            count = int(fatal[0])
            self.refusal = Refusal(landed.round, count, float(record.series["loss"][count]))
            progress = dataclasses.replace(progress, stop_reason="diverged")
        elif landed.round.bookmark is not None:
            progress = dataclasses.replace(progress, bookmark=landed.round.bookmark)

        series = {name: values[:count] for name, values in record.series.items()}
        streaks = record.streak[:count]
        if count:
            series |= scheduler.series(landed.round.values, count)
            applied = scheduler.device_values(landed.round.values, count)
            device_values = {**progress.device_values, **applied}
            progress = dataclasses.replace(
                progress, streak=int(streaks[-1]), device_values=device_values
            )
        steps = np.arange(progress.step + 1, progress.step + count + 1)
        progress = dataclasses.replace(progress, history=progress.history.extended(steps, series))
        self.run.progress = dataclasses.replace(
            self._tallying.after(progress, record, count),
            step=progress.step + count,
            skipped=progress.skipped + int(np.count_nonzero(streaks)),
        )
