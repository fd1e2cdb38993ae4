"""The owner of a run's arrays while it trains."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._compile.debugging import is_eager
from .._compile.program import DONATED_BYTES, Program
from .._core.arrays import total_bytes
from .._core.placement import Placement, copy_on_device
from .._data.batches import Block
from .._step.inputs import Carry, Control
from .._step.records import Records
from .._step.state import Context, TrainState
from .rounds import Landed, Round
from .step_errors import on_host, per_step, unwrapped

_WAITED_FOR_ENTRIES = 1 << 20  # The copy of a larger array ends before the next one starts.


class _Output(NamedTuple):
    """What one call of a program returned. Only the latest call's keeps its carry."""

    carry: Carry | None
    records: Records


class _Flight(NamedTuple):
    """A round on the device, with all that is needed to finish it from any point."""

    round: Round
    programs: Sequence[Program]
    outputs: list[_Output]
    errors: list[Exception]

    @property
    def can_go_back(self) -> bool:
        """Programs that call the host, and so can raise, never donate the state."""
        return not any(program.donates for program in self.programs)


class _Position(NamedTuple):
    """Where the engine stands. It is only ever replaced whole, so no exception can tear it."""

    step: int
    carry: Carry  # At `step`. A flight may have taken its buffers.
    landed: Landed | None = None
    error: Exception | None = None  # What the step after `step` raised.
    flight: _Flight | None = None


class Engine:
    """Runs rounds on the device: `prepare`, `launch`, then `land`, which finishes what was begun.

    A large state is donated to each call, unless someone else holds it.

    Args:
        programs: Gives the compiled program of each block.
        carry: The state to start from.
        context: What the programs read and never change.
        placement: Where the arrays live.
        step: The steps done so far.
        accum: Micro-batches in a step.
        key_offset: Micro-batches so far beyond `step * accum`, if `accum` was another before.
        streak_limit: After this many refused steps in a row, none is applied.
    """

    def __init__(
        self,
        programs: Callable[[Sequence[Block]], list[Program]],
        carry: Carry,
        context: Context,
        placement: Placement,
        *,
        step: int,
        accum: int,
        key_offset: int,
        streak_limit: int,
    ) -> None:
        self._programs = programs
        self._context = context
        self._placement = placement
        self._accum = accum
        self._key_offset = key_offset
        self._streak_limit = streak_limit
        self._now = _Position(step, carry)
        self._is_shared = True

    @property
    def step(self) -> int:
        """The steps that have landed."""
        return self._now.step

    @property
    def error(self) -> Exception | None:
        """What the step after those raised, such as the exception of an `eqx.error_if`."""
        return self._now.error

    @property
    def is_intact(self) -> bool:
        """False if the device failed in a call, and took the donated state with it."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._now.carry.state))

    def prepare(self, round_: Round) -> list[Program]:
        """All that can fail or compile before a launch."""
        programs = self._programs(round_.blocks)
        if self._is_shared and any(program.donates for program in programs):
            _copy_in_place(self._now.carry.state)
            self._is_shared = False
        return programs

    def launch(self, round_: Round, programs: Sequence[Program]) -> None:
        """Starts a round, and does not wait for it."""
        flight = _Flight(round_, programs, outputs=[], errors=[])
        self._now = self._now._replace(flight=flight)
        try:
            self._call(flight)
        except Exception as error:
            if not flight.can_go_back:
                raise
            flight.errors.append(error)

    def land(self) -> Landed | None:
        """The latest round, once it is finished. If a step raised, the part before that step."""
        flight = self._now.flight
        if flight is not None and not flight.errors:
            try:
                self._now = self._finished(flight)
            except Exception as error:
                if not flight.can_go_back:
                    raise
                flight.errors.append(error)
        if flight is not None and flight.errors:
            self._now = self._before_error(flight)
        return self._now.landed

    def borrowed_state(self) -> TrainState:
        return TrainState(*map(list, self._now.carry.state))

    def lasting_state(self) -> TrainState:
        self._is_shared = True
        return self.borrowed_state()

    def offloaded_state(self) -> TrainState:
        state = self.borrowed_state()
        if self._placement.has_own_memory and total_bytes(state) > DONATED_BYTES:
            return self._placement.offloaded(state)
        return self.lasting_state()

    def _call(self, flight: _Flight) -> None:
        """Makes those of the flight's calls that have not been made."""
        round_ = flight.round
        outputs = flight.outputs
        position = self.step * self._accum
        for i, (block, program) in enumerate(zip(round_.blocks, flight.programs, strict=False)):
            if i == len(outputs):
                control = Control(
                    position=position,
                    first_key=position + self._key_offset,
                    size=block.size,
                    first_step=self.step + 1,
                    streak_limit=self._streak_limit,
                    reuse_from=round_.reuse_from,
                )
                batches = (round_.tables(i), list(block.resident))
                inputs = (self._context, round_.schedules, *batches, np.array(control, np.int32))
                carry = outputs[-1].carry if outputs else self._now.carry
                # From this call on, its output is the only state there is: one line does both.
                outputs.append(_Output(*program(carry, *inputs)))
                if i:  # Frees a state that was not donated.
                    outputs[i - 1] = outputs[i - 1]._replace(carry=None)
            position += block.size

    def _finished(self, flight: _Flight) -> _Position:
        """Waits for the flight, and returns the position after it."""
        self._call(flight)
        tables = [
            np.asarray(output.records.table)[..., : block.size, :]
            for block, output in zip(flight.round.blocks, flight.outputs, strict=True)
        ]
        carry, records = flight.outputs[-1]
        assert carry is not None
        landed = Landed(self.step, flight.round, np.concatenate(tables, axis=-2), records.layout)
        return _Position(self.step + flight.round.steps, carry, landed)

    def _before_error(self, flight: _Flight) -> _Position:
        """Finds the step that raised by bisection, with shorter calls from the same state."""
        error = unwrapped(flight.errors[0])
        start = _Position(self.step, self._now.carry)
        if is_eager() and flight.round.steps == 1:  # Nothing is printed twice.
            return start._replace(error=self._located(error, flight.round, steps_before=0))
        if not self._placement.cluster.is_alone:  # The others would take no part in these calls.
            return start._replace(error=error)
        good = start
        passing_steps = 0
        failing_steps = flight.round.steps + 1
        while passing_steps + 1 < failing_steps:
            middle = (passing_steps + failing_steps) // 2
            try:
                shorter = flight._replace(round=flight.round.shortened(middle), outputs=[])
                good = self._finished(shorter)
                passing_steps = middle
            except Exception as earlier:
                error = unwrapped(earlier)
                failing_steps = middle
        if failing_steps > flight.round.steps:  # It did not recur, so any step may have raised it.
            return start._replace(error=error)
        return good._replace(error=self._located(error, flight.round, passing_steps))

    def _located(self, error: Exception, round_: Round, steps_before: int) -> Exception:
        """The error, with the step and the batch that raised it."""
        step = self.step + steps_before + 1
        vars(error).update(step=step)
        if self._placement.cluster.is_alone:
            batches = [on_host(batch.arrays) for batch in round_.batches_of(steps_before)]
            vars(error).update(batch=per_step(batches))
        return error


def _copy_in_place(state: TrainState) -> None:
    """Leaf by leaf, so that originals which nobody holds are freed as it goes."""
    for leaves in state:
        for i in range(len(leaves)):
            leaves[i] = copy_on_device(leaves[i])
            if leaves[i].size > _WAITED_FOR_ENTRIES:
                leaves[i].block_until_ready()
