"""Preparing a round of steps, and agreeing on it with the other processes."""

import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from .._data.feeds import Feed, Taken
from .._data.stream import Bookmark
from .._errors import SetupError
from .._placement import failed_elsewhere
from .._plan.plan import Plan
from .._store.saver import Due
from .engines import Round
from .member import Member
from .pace import Pace
from .signals import LOADER, PATIENCE_SECONDS, SCHEDULES, Signals


class Staged(NamedTuple):
    """A round for each member that is still training."""

    rounds: dict[Member, Round]
    steps: int
    error: BaseException | None  # To raise once those steps are done.
    signal: int = 0  # Likewise, to obey.


class Stager:
    """Calls the schedules and reads the loaders, one round ahead of the device."""

    def __init__(self, plan: Plan, signals: Signals) -> None:
        self._plan, self._signals = plan, signals
        self.pace = Pace(plan)
        self._round_steps = self.pace.steps()

    def stage(
        self, members: Sequence[Member], done: int, most: int, previous: Staged | None = None
    ) -> Staged:
        """Calls the schedules and reads the data for at most `most` steps after `done`."""
        started, accum = time.perf_counter(), self._plan.horizon.accum
        steps = 0 if self._signals.pending() else min(self._round_steps, most)
        values, error = {}, None
        for member in members:
            stalls = member.progress.standing.stalls
            with self._signals.under(SCHEDULES):
                steps, values[member], failure = member.scheduler.values(done, steps, stalls)
            error = failure or error

        rounds: dict[Member, Round] = {}
        taken: dict[Feed, Taken] = {}  # The members of a sweep may share one.
        for member in members:
            if (feed := member.plan.feed) not in taken:
                mark = (previous.rounds[member] if previous else member.progress).bookmark
                taken[feed] = self._take(feed, mark, done, steps)
            data = taken[feed]
            steps, error = sum(block.size for block in data.blocks) // accum, data.error or error
            tables = member.scheduler.tables(values[member])
            rounds[member] = Round(steps, data.blocks, values[member], tables, data.bookmark)
        self.pace.staged(steps, time.perf_counter() - started)
        return Staged(rounds, steps, error)

    def _take(self, feed: Feed, mark: Bookmark | None, done: int, steps: int) -> Taken:
        """An error is returned, not raised, so that the other processes hear of it in `agree`."""
        accum = self._plan.horizon.accum
        if self._signals.errors:  # One that was held back must not wait for a stalled loader.
            steps = 0
        try:
            with self._signals.under(LOADER):
                return feed.take(mark, done * accum, steps, accum, self._signals.pending)
        except BaseException as error:
            return Taken([], mark, error)

    def agree(self, members: Sequence[Member], staged: Staged) -> tuple[Staged, list[Due]]:
        """The round as every process will run it, and what each member saves before that."""
        placement, signal = self._plan.task.placement, self._signals.received
        is_slow = staged.steps * self.pace.step_seconds > PATIENCE_SECONDS
        steps = staged.steps
        if self._signals.pending() and is_slow and self._plan.feed.rewinds:
            steps = 0
        due = [member.saver.due() for member in members]
        errors = [staged.error, *self._signals.errors, *(m.saver.failure() for m in members)]
        error = next((error for error in errors if error is not None), None)
        shapes = _shapes(staged) if placement.spans_processes else 0

        everyone = placement.gather(
            [steps, self.pace.steps(), signal, error is not None, due[0], shapes]
        )
        steps, pace, signals, failed, first_due, shapes = everyone.T
        if failed.any():
            error = error or failed_elsewhere(failed)
        elif len(set(shapes)) > 1 and not signals.any():
            raise SetupError("The processes' loaders must yield batches of the same shapes.")
        self._round_steps, due[0] = int(pace.min()), Due(first_due.max())
        agreed = int(steps.min())
        rounds = {member: r.shortened(agreed) for member, r in staged.rounds.items()}
        return Staged(rounds, agreed, error, int(signals.max())), due


def _shapes(staged: Staged) -> int:
    blocks = next(iter(staged.rounds.values())).blocks
    return zlib.crc32(repr([(block.size, block.form.leaves) for block in blocks]).encode()) >> 1
