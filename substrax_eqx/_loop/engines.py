"""The owners of the device state while it trains: of one run, or of several stacked."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import is_key, total_bytes
from .._data.batches import Block
from .._data.stream import Bookmark
from .._placement import copy_on_device
from .._plan.bindings import Binding
from .._plan.plan import Plan
from .._snapshot import Snapshot
from .._step.fused import Carry, Control, Records, Schedules
from .._step.modes import LineSearch
from .._step.programs import DONATED_BYTES, Program
from .._step.state import TrainState

SKIP_LIMIT = 100
_NEVER = 2**31 - 1
_LARGE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Round:
    """One run's inputs for some whole steps, staged and ready to launch."""

    steps: int
    blocks: Sequence[Block]
    values: dict[Binding, np.ndarray]
    schedules: Schedules
    bookmark: Bookmark | None  # At or before its end.


def streak_limit(plan: Plan) -> int:
    return SKIP_LIMIT if plan.settings.on_nonfinite == "skip" else 1


def _reuse_from(plan: Plan) -> int:
    """The first step at which a line search may trust the gradient that it stored."""
    mode = plan.training.mode
    moves = plan.feed.first.form.leaves or mode.task.is_stateful
    if not isinstance(mode, LineSearch) or moves or mode.keywords & {"key", "step"}:
        return _NEVER
    return plan.resumed_at + (2 if plan.changes else 0)


class Engine:
    """Trains one run. Its state is donated to each call, unless someone else holds it."""

    members: int | None = None

    def __init__(self, plans: Sequence[Plan], snapshots: Sequence[Snapshot]) -> None:
        self._plan = plans[0]
        self._streak_limit, self._reuse_from = streak_limit(self._plan), _reuse_from(self._plan)
        self._device_values = dict(snapshots[0].progress.device_values)
        self.step = snapshots[0].progress.step
        pairs = list(zip(plans, snapshots, strict=True))
        self._carry = self._joined([_carry(plan, snapshot) for plan, snapshot in pairs])
        self._context = self._joined(
            [plan.task.with_device_values(s.progress.device_values) for plan, s in pairs]
        )
        self._is_shared = True
        self._in_flight: Any = None

    def prepare(self, rounds: Sequence[Round]) -> list[Program]:
        """All that can fail or compile before a launch."""
        programs = self._plan.training.for_blocks(rounds[0].blocks, self.members)
        if self._is_shared and programs[0].donates:
            _copy_in_place(self._carry.state)
        return programs

    def launch(self, rounds: Sequence[Round], programs: Sequence[Program]) -> None:
        carry, results = self._carry, []
        schedules = self._joined([round_.schedules for round_ in rounds])
        position = self.step * self._plan.horizon.accum
        limits = self._streak_limit, self._reuse_in(rounds[0])
        for i, (block, program) in enumerate(zip(rounds[0].blocks, programs, strict=True)):
            tables = list(block.tables)
            if block.resident:
                tables = self._joined([list(round_.blocks[i].tables) for round_ in rounds])
            control = np.array(Control(position, block.size, self.step + 1, *limits), np.int32)
            carry, records = program(
                carry, self._context, schedules, tables, list(block.resident), control
            )
            results.append((block.size, records))
            position += block.size
        self._in_flight = carry, results, rounds[0].steps

    def _reuse_in(self, round_: Round) -> int:
        """A round that starts at new Device values reuses no gradient in its first step."""
        first = self._reuse_from
        for binding, column in round_.values.items() if first < _NEVER else ():
            if binding.target.sites is None:
                values, name = column[: round_.steps].astype(binding.type.dtype), binding.key.name
                if not np.array_equal(values[0], self._device_values.get(name, np.nan)):
                    first = max(first, self.step + 2)
                self._device_values[name] = values[-1]
        return first

    def wait(self) -> list[Records]:
        """Each member's records of the round in flight."""
        (carry, results, steps), self._in_flight = self._in_flight, None
        tables = [np.asarray(records.table)[..., :size, :] for size, records in results]
        self._carry, self.step, self._is_shared = carry, self.step + steps, False
        table, first = np.concatenate(tables, axis=-2), results[0][1]
        return [dataclasses.replace(first, table=t) for t in (table if self.members else [table])]

    def view(self, member: int) -> TrainState:
        """Valid until the next launch."""
        return TrainState(*map(list, self._carry.state))

    def keep(self, member: int) -> TrainState:
        """Valid for good: the next launch works on a copy."""
        self._is_shared = True
        return self.view(member)

    def stash(self, member: int) -> TrainState:
        """Valid for good, and off the device if it is large."""
        state = self.view(member)
        placement = self._plan.task.placement
        if placement.has_own_memory and total_bytes(state) > DONATED_BYTES:
            return placement.offloaded(state)
        return self.keep(member)

    @property
    def is_intact(self) -> bool:
        """False if a call that failed took the donated state with it."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._carry.state))

    def _joined(self, trees: Sequence[Any]) -> Any:
        return trees[0]


class StackedEngine(Engine):
    """Trains small runs in step under `vmap`. They are stacked and split on the host."""

    def __init__(self, plans: Sequence[Plan], snapshots: Sequence[Snapshot], members: int) -> None:
        self.members = members
        super().__init__(plans, snapshots)
        self._carry, self._context = jax.device_put((self._carry, self._context))
        self._host: tuple[int, TrainState] | None = None

    def view(self, member: int) -> TrainState:
        if self._host is None or self._host[0] != self.step:
            self._host = self.step, jax.tree.map(np.array, self._carry.state)
        return jax.device_put(jax.tree.map(lambda x: x[member].copy(), self._host[1]))

    keep = stash = view

    def _joined(self, trees: Sequence[Any]) -> Any:
        assert self.members is not None
        padded = [*trees, *[trees[-1]] * (self.members - len(trees))]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)


def _carry(plan: Plan, snapshot: Snapshot) -> Carry:
    types, put = plan.training.carry_types, plan.task.placement.put

    def zeros(like: Any) -> jax.Array:
        if like.size * like.dtype.itemsize < _LARGE and not is_key(like):
            return put(np.zeros(like.shape, like.dtype), like.sharding)  # Compiles nothing.
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)

    streak = put(np.int32(min(snapshot.progress.streak, streak_limit(plan) - 1)))
    state = TrainState(*map(list, snapshot.state))
    return Carry(state, streak, jax.tree.map(zeros, types.pending))


def _copy_in_place(state: TrainState) -> None:
    """Leaf by leaf, so that originals which nobody holds are freed as it goes."""
    for leaves in state:
        for i in range(len(leaves)):
            leaves[i] = copy_on_device(leaves[i])
            if leaves[i].size > _LARGE:
                leaves[i].block_until_ready()
