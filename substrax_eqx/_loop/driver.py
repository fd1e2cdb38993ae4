"""The one training loop. While the device runs a round of steps, the host stages the next."""

import contextlib
import dataclasses
import math
import signal
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._data.feeds import Feed, Taken, cut
from .._errors import DivergenceError, Interrupted, SetupError
from .._placement import failed_elsewhere
from .._plan.plan import Plan
from .._snapshot import Snapshot
from .._store.saver import Due
from .bar import Advance, progress_bar
from .engines import SKIP_LIMIT, Engine, Round, StackedEngine
from .member import Member
from .pace import Pace
from .signals import Signals

_PATIENCE_SECONDS = 0.5  # How long Ctrl-C waits for steps that are staged but not launched.


class _Staged(NamedTuple):
    rounds: dict[Member, Round]
    steps: int
    error: BaseException | None  # To raise once those steps are done.


class Driver:
    """Trains runs in step with each other: one, or with `stacked` that many in one program."""

    def __init__(
        self,
        starts: Sequence[tuple[Plan, Snapshot]],
        as_run: Callable[[Plan, Snapshot], Any],
        stacked: int | None = None,
    ) -> None:
        plans, snapshots = zip(*starts, strict=True)
        self._plan, self._as_run = plans[0], as_run
        self._engine = (
            StackedEngine(plans, snapshots, stacked) if stacked else Engine(plans, snapshots)
        )
        self._members = [
            Member(plan, snapshot.progress, self._engine, i, as_run)
            for i, (plan, snapshot) in enumerate(starts)
        ]
        self._pace, self._signals = Pace(self._plan), Signals()
        self._round_steps = self._pace.steps()
        self._end = self._plan.horizon.total

    def train(
        self, until: int | None = None, *, title: str = "", may_diverge: bool = False
    ) -> list[Any]:
        """The runs at `until` or at the horizon. With `may_diverge`, such a run just stops."""
        plan, first = self._plan, self._members[0]
        self._end = min(self._end, self._end if until is None else until)
        shown = plan.task.placement.writes and plan.settings.progress
        title = title or type(plan.task.experiment).__name__
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals.held(sigterm=plan.settings.run_dir is not None))
            for member in self._members:
                stack.enter_context(member.opened())
            advance = stack.enter_context(
                progress_bar(title, self._engine.step, plan.horizon.total, shown)
            )
            try:
                self._loop(advance)
                advance(first.progress)
            except BaseException as error:
                self._fail(error)
                raise
            self._save_results()
        if self._signals.received:  # It came during the last round, or the last save.
            self._interrupt(self._signals.received)
        if first.progress.stop_reason == "diverged" and not may_diverge:
            raise self._carrying_run(_divergence(first))
        return [self._as_run(m.plan, m.result) for m in self._members if m.result]

    @property
    def _live(self) -> list[Member]:
        return [member for member in self._members if member.result is None]

    def _loop(self, advance: Advance) -> None:
        for member in self._members:
            member.pause(self._end, has_stepped=False)
        staged = None
        while self._live:
            staged, stopping = self._agreed(staged or self._stage(self._engine.step, None))
            ahead = self._run(staged, stopping, advance) if staged.steps else None
            for member in self._live if staged.steps else ():
                member.pause(self._end, has_stepped=True)
            if stopping:
                self._signals.received = stopping
                raise KeyboardInterrupt
            if staged.error is not None and self._live:
                raise staged.error
            staged = ahead

    def _stage(self, done: int, previous: _Staged | None) -> _Staged:
        """Calls the schedules and reads the data for the steps after `done`."""
        horizon = self._plan.horizon
        steps = min(self._round_steps, min(horizon.pause_after(done), self._end) - done)
        steps, error = 0 if self._signals.received else steps, None
        values, marks, taken = {}, {}, dict[Feed, Taken]()
        for member in self._live:
            stalls = member.progress.standing.stalls
            steps, values[member], failure = member.scheduler.values(done, steps, stalls)
            marks[member] = (previous.rounds[member] if previous else member.progress).bookmark
            error = failure or error
        started = time.perf_counter()
        for member in self._live:
            if (feed := member.plan.feed) not in taken:
                position, stop = done * horizon.accum, self._signals.pending
                taken[feed] = feed.take(marks[member], position, steps, horizon.accum, stop)
                error = taken[feed].error or error
        rounds = {}
        for member, columns in values.items():
            data = taken[member.plan.feed]
            steps = sum(block.size for block in data.blocks) // horizon.accum
            tables = member.scheduler.tables(columns)
            rounds[member] = Round(steps, data.blocks, columns, tables, data.bookmark)
        self._pace.staged(steps, time.perf_counter() - started)
        return _Staged(rounds, steps, error)

    def _agreed(self, staged: _Staged) -> tuple[_Staged, int]:
        """Settles with the other processes, if any, how far to go. Returns a signal to obey."""
        steps, received, accum = staged.steps, self._signals.received, self._plan.horizon.accum
        if (
            received
            and steps * self._pace.step_seconds > _PATIENCE_SECONDS
            and self._plan.feed.rewinds
        ):
            steps = 0
        due = [member.saver.due() for member in self._live]
        error = staged.error or next(filter(None, (m.saver.failure() for m in self._live)), None)
        mine = [
            steps,
            self._pace.steps(),
            received,
            error is not None,
            due[0],
            self._shapes(staged),
        ]
        steps, pace, received, failed, first_due, shapes = self._plan.task.placement.gather(mine).T
        if failed.any():
            error = error or failed_elsewhere(failed)
        elif len(set(shapes)) > 1 and not received.any():
            raise SetupError("The processes' loaders must yield batches of the same shapes.")
        self._round_steps, due[0] = int(pace.min()), Due(first_due.max())
        for member, what in zip(self._live, due, strict=True):
            if what is Due.LATEST:
                member.save()
            elif what is Due.BEST:
                member.log()
                member.saver.save(None)

        agreed, rounds = int(steps.min()), staged.rounds
        if agreed < staged.steps:
            rounds = {
                member: dataclasses.replace(
                    r,
                    steps=agreed,
                    blocks=cut(r.blocks, agreed * accum),
                    bookmark=member.progress.bookmark,
                )
                for member, r in rounds.items()
            }
        return _Staged(rounds, agreed, error), int(received.max())

    def _shapes(self, staged: _Staged) -> int:
        if not self._plan.task.placement.spans_processes:
            return 0
        blocks = next(iter(staged.rounds.values())).blocks
        return zlib.crc32(repr([(b.size, b.form.leaves) for b in blocks]).encode()) >> 1

    def _run(self, staged: _Staged, stopping: int, advance: Advance) -> _Staged | None:
        """Runs a round, and returns the next one if it could be staged meanwhile."""
        engine, live = self._engine, self._live
        # A stacked member that has stopped goes on with another's inputs, and is ignored.
        rounds = [staged.rounds[member if member in live else live[0]] for member in self._members]
        end = engine.step + staged.steps
        pause = min(self._plan.horizon.pause_after(engine.step), self._end)
        programs = engine.prepare(rounds)
        launched = time.perf_counter()
        engine.launch(rounds, programs)
        try:
            for member in live:
                member.log()
            advance(live[0].progress)
            ahead = None if stopping or staged.error or end == pause else self._stage(end, staged)
        finally:
            waiting = time.perf_counter()
            for member, round_, records in zip(self._members, rounds, engine.wait(), strict=False):
                if member in live:
                    member.absorb(round_, records)
        now = time.perf_counter()
        self._pace.ran(staged.steps, now - launched, now - waiting)
        return ahead

    def _fail(self, error: BaseException) -> None:
        """Saves the last good runs, and puts the first one on the exception."""
        is_interrupt = isinstance(error, KeyboardInterrupt) or self._signals.pending()
        engine = self._engine
        if not engine.is_intact or any(m.progress.step != engine.step for m in self._live):
            return
        for member in self._live:
            member.stop("interrupted" if is_interrupt else "error")
        run = self._carrying_run(error).run
        if isinstance(error, Exception):
            error.add_note(f"The last good run, at step {run.step}, is this exception's `.run`.")
        if is_interrupt or not any(member.saver.failure() for member in self._members):
            self._save_results()
        if is_interrupt:
            self._interrupt(self._signals.received)

    def _save_results(self) -> None:
        try:
            for member in self._members:
                member.save()
            for member in self._members:
                member.saver.wait()
        except Exception as error:
            self._carrying_run(error)
            raise

    def _interrupt(self, number: int) -> None:
        if number == signal.SIGTERM:
            raise SystemExit(128 + number) from None
        error = Interrupted(
            f"Stopped at step {self._engine.step}. The run is this exception's `.run`."
        )
        raise self._carrying_run(error) from None

    def _carrying_run(self, error: BaseException) -> Any:
        first = self._members[0]
        assert first.result is not None
        vars(error)["run"] = self._as_run(first.plan, first.result)
        return error


def _divergence(member: Member) -> DivergenceError:
    step, loss = member.progress.step + 1, member.refused_loss
    what = f"The loss is {loss:.4g}"
    if math.isfinite(loss):
        what += ", but the gradient or the update is not finite"
    if member.plan.settings.on_nonfinite == "skip":
        advice = f"That makes {SKIP_LIMIT} skipped steps in a row."
    else:
        advice = "Lower the learning rate, clip the gradient, or pass on_nonfinite='skip'."
    error = DivergenceError(f"{what} at step {step}. {advice} The last good run is `.run`.")
    error.step = step
    return error
