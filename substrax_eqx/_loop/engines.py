"""The owners of the device state while it trains: of one run, or of several stacked."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import is_key, total_bytes
from .._data.batches import Block
from .._data.feeds import cut
from .._data.stream import Bookmark
from .._placement import copy_on_device
from .._plan.bindings import Binding
from .._plan.plan import Plan
from .._snapshot import Snapshot
from .._step.inputs import Carry, Control, Records, Schedules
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
    bookmark: Bookmark | None  # At or before its end, if one is known.

    def shortened(self, steps: int) -> "Round":
        """The same round, with only its first `steps` steps."""
        if steps == self.steps:
            return self
        accum = sum(block.size for block in self.blocks) // self.steps
        blocks = cut(self.blocks, steps * accum)
        return dataclasses.replace(self, steps=steps, blocks=blocks, bookmark=None)


class Landed(NamedTuple):
    """A round that the device has finished, with an entry for each member."""

    start: int  # The step that it started from.
    rounds: Sequence[Round] = ()
    records: Sequence[Records] = ()
    error: Exception | None = None  # What the step after these raised.


class _Flight(NamedTuple):
    """A round on the device, with all that is needed to finish it from any point."""

    rounds: Sequence[Round]
    programs: Sequence[Program]
    reuse_from: int
    outputs: list[tuple[Carry | None, Records]]  # Of each call so far. The last has its carry.
    errors: list[Exception]


class _Position(NamedTuple):
    """Where the engine stands. It is only ever replaced whole, so no exception can tear it."""

    step: int
    carry: Carry  # At `step`. A flight may have taken its buffers.
    landed: Landed
    flight: _Flight | None = None


def streak_limit(plan: Plan) -> int:
    return SKIP_LIMIT if plan.settings.on_nonfinite == "skip" else 1


def _reuse_from(plan: Plan) -> int:
    """The first step at which a line search may trust the gradient that it stored."""
    mode = plan.training.mode
    moves = plan.feed.first.form.leaves or mode.task.is_stateful
    if not mode.reuses_gradients or moves or mode.keywords & {"key", "step"}:
        return _NEVER
    return plan.resumed_at + (2 if plan.changes else 0)


class Engine:
    """Trains one run: `prepare`, `launch`, then `land`, which finishes whatever was begun.

    A large state is donated to each call, unless someone else holds it.
    """

    members: int | None = None

    def __init__(self, plans: Sequence[Plan], snapshots: Sequence[Snapshot]) -> None:
        self._plan = plans[0]
        self._streak_limit, self._reuse_from = streak_limit(self._plan), _reuse_from(self._plan)
        self._device_values = dict(snapshots[0].progress.device_values)
        step = snapshots[0].progress.step
        pairs = list(zip(plans, snapshots, strict=True))
        carry = self._joined([_carry(plan, snapshot) for plan, snapshot in pairs])
        self._now = _Position(step, carry, Landed(step))
        self._context = self._joined(
            [plan.task.with_device_values(s.progress.device_values) for plan, s in pairs]
        )
        self._is_shared = True

    @property
    def step(self) -> int:
        """The steps that have landed."""
        return self._now.step

    def prepare(self, rounds: Sequence[Round]) -> list[Program]:
        """All that can fail or compile before a launch."""
        programs = self._plan.training.for_blocks(rounds[0].blocks, self.members)
        if self._is_shared and any(program.donates for program in programs):
            _copy_in_place(self._now.carry.state)
            self._is_shared = False
        return programs

    def launch(self, rounds: Sequence[Round], programs: Sequence[Program]) -> None:
        """Starts a round, and does not wait for it."""
        flight = _Flight(rounds, programs, self._reuse_in(rounds[0]), [], [])
        self._now = self._now._replace(flight=flight)
        try:
            self._call(flight)
        except Exception as error:
            if not self._can_go_back(flight):
                raise
            flight.errors.append(error)

    def land(self) -> Landed:
        """The latest round, once it is finished. If a step raised, the part before that step."""
        flight = self._now.flight
        if flight is not None and not flight.errors:
            try:
                self._now = self._finished(flight)
            except Exception as error:
                if not self._can_go_back(flight):
                    raise
                flight.errors.append(error)
        if flight is not None and flight.errors:
            self._now = self._before_error(flight)
        return self._now.landed

    def _call(self, flight: _Flight) -> None:
        """Makes those of the flight's calls that have not been made."""
        rounds, outputs = flight.rounds, flight.outputs
        blocks = rounds[0].blocks
        if len(outputs) == len(blocks):
            return
        schedules = self._joined([round_.schedules for round_ in rounds])
        limits = self._streak_limit, flight.reuse_from
        position = self.step * self._plan.horizon.accum
        for i, (block, program) in enumerate(zip(blocks, flight.programs, strict=False)):
            if i == len(outputs):
                tables = list(block.tables)
                if block.resident:
                    tables = self._joined([list(round_.blocks[i].tables) for round_ in rounds])
                control = np.array(Control(position, block.size, self.step + 1, *limits), np.int32)
                inputs = self._context, schedules, tables, list(block.resident), control
                carry = outputs[-1][0] if outputs else self._now.carry
                # From this call on, its output is the only state there is: one line does both.
                outputs.append(program(carry, *inputs))
                if i:
                    outputs[i - 1] = None, outputs[i - 1][1]  # Frees a state that was not donated.
            position += block.size

    def _finished(self, flight: _Flight) -> _Position:
        """Waits for the flight, and returns the position after it."""
        self._call(flight)
        first_round = flight.rounds[0]
        tables = [
            np.asarray(records.table)[..., : block.size, :]
            for block, (_, records) in zip(first_round.blocks, flight.outputs, strict=True)
        ]
        table = np.concatenate(tables, axis=-2)
        carry, like = flight.outputs[-1]
        assert carry is not None
        records = [dataclasses.replace(like, table=t) for t in (table if self.members else [table])]
        landed = Landed(self.step, flight.rounds, records)
        return _Position(self.step + first_round.steps, carry, landed)

    def _can_go_back(self, flight: _Flight) -> bool:
        """Programs that call the host, and so can raise, never donate the state."""
        return not any(program.donates for program in flight.programs)

    def _before_error(self, flight: _Flight) -> _Position:
        """Finds the step that raised by bisection, with shorter calls from the same state."""
        error = flight.errors[0]
        start = good = _Position(self.step, self._now.carry, Landed(self.step))
        steps = flight.rounds[0].steps
        passes = 0
        fails = steps + 1
        # The other processes would take no part in these calls.
        while passes + 1 < fails and not self._plan.task.placement.spans_processes:
            middle = (passes + fails) // 2
            rounds = [round_.shortened(middle) for round_ in flight.rounds]
            try:
                good = self._finished(flight._replace(rounds=rounds, outputs=[]))
                passes = middle
            except Exception as earlier:
                error = earlier
                fails = middle
        if fails > steps:  # It did not recur, so any of the steps may have raised it.
            good = start
        else:
            vars(error)["step"] = self.step + fails
        return good._replace(landed=good.landed._replace(error=error))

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

    def borrowed_state(self, member: int) -> TrainState:
        """The engine's own arrays, which the next launch may delete."""
        return TrainState(*map(list, self._now.carry.state))

    def lasting_state(self, member: int) -> TrainState:
        """Arrays that stay valid, because the next launch works on a copy."""
        self._is_shared = True
        return self.borrowed_state(member)

    def offloaded_state(self, member: int) -> TrainState:
        """Arrays that stay valid, and take no room on the device if they are large."""
        state = self.borrowed_state(member)
        placement = self._plan.task.placement
        if placement.has_own_memory and total_bytes(state) > DONATED_BYTES:
            return placement.offloaded(state)
        return self.lasting_state(member)

    @property
    def is_intact(self) -> bool:
        """False if the device failed in a call, and took the donated state with it."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._now.carry.state))

    def _joined(self, trees: Sequence[Any]) -> Any:
        return trees[0]


class StackedEngine(Engine):
    """Trains small runs in step under `vmap`. They are stacked and split on the host."""

    def __init__(self, plans: Sequence[Plan], snapshots: Sequence[Snapshot], members: int) -> None:
        self.members = members
        super().__init__(plans, snapshots)
        self._now = self._now._replace(carry=jax.device_put(self._now.carry))
        self._context = jax.device_put(self._context)
        self._host: tuple[int, TrainState] | None = None

    def borrowed_state(self, member: int) -> TrainState:
        """A copy, so it is valid for good."""
        if self._host is None or self._host[0] != self.step:
            self._host = self.step, jax.tree.map(np.array, self._now.carry.state)
        return jax.device_put(jax.tree.map(lambda x: x[member].copy(), self._host[1]))

    lasting_state = offloaded_state = borrowed_state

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
