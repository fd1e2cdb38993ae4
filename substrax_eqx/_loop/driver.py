"""The one training loop. While the device runs a round of steps, the host stages the next.

An exception may come from any line. So the engine and each member move on by single assignments,
and each task of `_wind_up` reads where they stand, does what is missing, and can be run again.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from .._plan.plan import Plan
from .._snapshot import Snapshot
from .bar import Advance, progress_bar
from .ending import Ending
from .engines import Engine, StackedEngine
from .member import Member
from .signals import COLLECTIVE, PROTECTED, USER_CODE, Signals
from .staging import Staged, Stager

# How often a task of winding up is tried. A full disk fails each time, and a stray exception once.
_ATTEMPTS = 2


class Driver:
    """Trains runs in step with each other: one, or with `stacked` that many in one program."""

    def __init__(
        self,
        starts: Sequence[tuple[Plan, Snapshot]],
        as_run: Callable[[Plan, Snapshot], Any],
        stacked: int | None = None,
    ) -> None:
        plans, snapshots = zip(*starts, strict=True)
        self._plan = plans[0]
        self._engine = (
            StackedEngine(plans, snapshots, stacked) if stacked else Engine(plans, snapshots)
        )
        self._signals = Signals()
        self._members = [
            Member(plan, snapshot.progress, self._engine, i, as_run, self._signals)
            for i, (plan, snapshot) in enumerate(starts)
        ]
        self._stager = Stager(self._plan, self._signals)
        self._end = self._plan.horizon.total
        self._ending = Ending(self._members, self._signals)
        self._resources = contextlib.ExitStack()
        self._last_tasks = collections.deque(_LAST_TASKS)

    def train(
        self, until: int | None = None, *, title: str = "", may_diverge: bool = False
    ) -> list[Any]:
        """The runs at `until` or at the horizon. With `may_diverge`, such a run just stops.

        Whatever it raises carries the last good run.
        """
        try:
            return self._train(until, title, may_diverge)
        except BaseException as error:
            if error is self._ending.chosen:
                raise
            # It came while an earlier one was being handled.
            raise self._wind_up_after(error)  # noqa: B904

    def _train(self, until: int | None, title: str, may_diverge: bool) -> list[Any]:
        try:
            if until is not None:
                self._end = until
            self._loop(self._open(title))
            self._wind_up()
            self._ending.raise_unless_finished(may_diverge)
            return [member.run() for member in self._members]
        except BaseException as error:
            raise self._wind_up_after(error)  # noqa: B904

    @property
    def _live(self) -> list[Member]:
        return [member for member in self._members if member.result is None]

    def _open(self, title: str) -> Advance:
        plan = self._plan
        self._signals.install(sigterm=plan.settings.run_dir is not None)
        for member in self._members:
            member.open(self._resources)
        shown = plan.task.placement.writes and plan.settings.progress
        title = title or type(plan.task.experiment).__name__
        bar = progress_bar(title, self._engine.step, plan.horizon.total, shown)
        return self._resources.enter_context(bar)

    def _loop(self, advance: Advance) -> None:
        self._pause(has_stepped=False)
        ahead = None
        while live := self._live:
            step = self._engine.step
            staged = ahead or self._stager.stage(live, step, self._steps_to_pause(step))
            staged, due = self._stager.agree(live, staged)
            for member, what in zip(live, due, strict=True):
                member.save(what)
            if staged.steps:
                ahead = self._run(staged, advance)
                if ahead is None:  # Nothing is staged across a pause.
                    self._pause(has_stepped=True)
            if staged.signal:
                self._signals.received = self._signals.received or staged.signal
                raise KeyboardInterrupt
            if staged.error is not None and self._live:
                raise staged.error
        advance(self._members[0].progress)
        self._ending.has_left_together = True

    def _steps_to_pause(self, step: int) -> int:
        return min(self._plan.horizon.pause_after(step), self._end) - step

    def _pause(self, *, has_stepped: bool) -> None:
        """Lets each member do what falls on this step, which runs the user's code."""
        policy = COLLECTIVE
        if not self._plan.task.placement.spans_processes:
            policy = USER_CODE
            if self._signals.errors and not self._signals.received:
                raise self._signals.errors[0]  # An alarm must not wait for a stalled callback.
        with self._signals.under(policy):
            for member in self._live:
                member.pause(self._end, has_stepped=has_stepped)

    def _run(self, staged: Staged, advance: Advance) -> Staged | None:
        """Runs a round, and returns the next one if it could be staged meanwhile."""
        engine = self._engine
        live = self._live
        # A stacked member that has stopped goes on with another's inputs, and is ignored.
        rounds = [staged.rounds[member if member in live else live[0]] for member in self._members]
        end = engine.step + staged.steps
        left = self._steps_to_pause(engine.step) - staged.steps
        programs = engine.prepare(rounds)
        if programs[0].donates:
            self._signals.cover_new_handlers()
        launched = time.perf_counter()
        engine.launch(rounds, programs)
        for member in live:
            member.log()
        advance(live[0].progress)
        ahead = None
        if left and not (staged.signal or staged.error):
            ahead = self._stager.stage(live, end, left, staged)
        waiting = time.perf_counter()
        self._land()
        now = time.perf_counter()
        self._stager.pace.ran(staged.steps, now - launched, now - waiting)
        return ahead

    def _land(self) -> None:
        """Waits for the round in flight, if there is one, and brings each member up to it."""
        landed = self._engine.land()
        for member, round_, records in zip(
            self._members, landed.rounds, landed.records, strict=False
        ):
            member.absorb(landed.start, round_, records)
        # The device goes on past a divergence, but what it meets there is no part of the run.
        if landed.error is not None and self._live:
            raise landed.error

    def _wind_up_after(self, error: BaseException) -> BaseException:
        """Winds up, and returns the exception that the caller gets."""
        self._ending.add(error)
        self._wind_up()
        return self._ending.exception()

    def _wind_up(self) -> None:
        """Does the last tasks that are left. One that fails keeps none of the others from it."""
        self._signals.policy = PROTECTED
        while self._last_tasks:
            for _ in range(_ATTEMPTS):
                try:
                    self._last_tasks[0](self)
                    break
                except BaseException as error:
                    self._ending.add(error)
            self._last_tasks.popleft()

    def _stop_members(self) -> None:
        if self._engine.is_intact:
            for member in self._live:
                if member.progress.step == self._engine.step:
                    member.stop(self._ending.stop_reason())

    def _save_results(self) -> None:
        stopped = [member for member in self._members if member.result is not None]
        for member in stopped:
            if not member.saver.failure():
                member.save()
        for member in stopped:
            member.saver.wait()

    def _share_signal(self) -> None:
        """A signal may have come during the last round or the last save, to one process alone."""
        if self._ending.has_left_together and not self._ending.failed_save():
            self._ending.has_left_together = False
            everyone = self._plan.task.placement.gather([self._signals.received])
            if everyone.max() > self._signals.received:
                self._signals.received = int(everyone.max())

    def _close_logs(self) -> None:
        for member in self._members:
            member.close_log(self._ending.outcome(member))

    def _free_resources(self) -> None:
        self._resources.close()

    def _restore_handlers(self) -> None:
        self._signals.restore()


_LAST_TASKS = (
    Driver._land,
    Driver._stop_members,
    Driver._save_results,
    Driver._share_signal,
    Driver._close_logs,
    Driver._free_resources,
    Driver._restore_handlers,
)
