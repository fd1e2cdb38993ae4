"""The one training loop. While the device runs a round of steps, the host stages the next."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import DivergenceError, Interrupted
from .._plan.plan import Plan
from .._snapshot import Snapshot
from .bar import Advance, progress_bar
from .engines import SKIP_LIMIT, Engine, StackedEngine
from .member import Member
from .signals import Signals
from .staging import Staged, Stager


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
        self._signals = Signals()
        self._members = [
            Member(plan, snapshot.progress, self._engine, i, as_run, self._signals)
            for i, (plan, snapshot) in enumerate(starts)
        ]
        self._stager = Stager(self._plan, self._signals)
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
        # A signal may have come during the last round or the last save, and to one process alone.
        if received := int(plan.task.placement.gather([self._signals.received]).max()):
            self._interrupt(received)
        if first.progress.stop_reason == "diverged" and not may_diverge:
            raise self._carrying_run(_divergence(first))
        return [self._as_run(m.plan, m.result) for m in self._members if m.result]

    @property
    def _live(self) -> list[Member]:
        return [member for member in self._members if member.result is None]

    def _loop(self, advance: Advance) -> None:
        for member in self._members:
            member.pause(self._end, has_stepped=False)
        ahead = None
        while live := self._live:
            step = self._engine.step
            staged = ahead or self._stager.stage(live, step, self._steps_to_pause(step))
            staged, due = self._stager.agree(live, staged)
            for member, what in zip(live, due, strict=True):
                member.save(what)
            if staged.steps:
                ahead = self._run(staged, advance)
                for member in self._live:
                    member.pause(self._end, has_stepped=True)
            if staged.signal:
                self._signals.received = staged.signal
                raise KeyboardInterrupt
            if staged.error is not None and self._live:
                raise staged.error

    def _steps_to_pause(self, step: int) -> int:
        return min(self._plan.horizon.pause_after(step), self._end) - step

    def _run(self, staged: Staged, advance: Advance) -> Staged | None:
        """Runs a round, and returns the next one if it could be staged meanwhile."""
        engine, live, ahead = self._engine, self._live, None
        # A stacked member that has stopped goes on with another's inputs, and is ignored.
        rounds = [staged.rounds[member if member in live else live[0]] for member in self._members]
        left = self._steps_to_pause(engine.step) - staged.steps
        programs = engine.prepare(rounds)
        launched = time.perf_counter()
        engine.launch(rounds, programs)
        try:
            for member in live:
                member.log()
            advance(live[0].progress)
            if left and not (staged.signal or staged.error):
                ahead = self._stager.stage(live, engine.step + staged.steps, left, staged)
        finally:
            waiting = time.perf_counter()
            for member, round_, records in zip(self._members, rounds, engine.wait(), strict=False):
                if member in live:
                    member.absorb(round_, records)
        now = time.perf_counter()
        self._stager.pace.ran(staged.steps, now - launched, now - waiting)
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
