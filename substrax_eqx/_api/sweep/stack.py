"""Several small runs trained in step with each other, as one program under `vmap`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..._compile.debugging import checking_hooks_alone
from ..._data.sources import BatchSource, Taken
from ..._loop.engine import Engine
from ..._loop.rounds import Landed, Round, StepBatch
from ..._loop.trainee import SingleRun
from ..._progress.snapshot import Snapshot, StopReason
from ..._step.state import TrainState
from ...loggers import Outcome
from ..assembly import loop
from ..assembly.plan import Plan
from ..run import Run, carrying_last_run, run_of


def train_stacked(
    starts: Sequence[tuple[Plan, Snapshot]], size: int, session: loop.Session
) -> list[Run[Any]]:
    """Trains runs that have one program and stand at one step, in a stack padded to `size`."""
    plan, first = starts[0]
    carry = _stacked([loop.first_carry(*start) for start in starts], size)
    context = _stacked([own.evaluator.context_at(start) for own, start in starts], size)
    carry, context = jax.device_put((carry, context))
    engine = loop.engine_for(plan, carry, context, first.progress, size)
    states = _HostStates(engine)
    members = []
    for i, (own, start) in enumerate(starts):
        arrays = _MemberState(states, i)
        publish = functools.partial(run_of, own)
        members.append((own, loop.trainee_for(own, start.progress, arrays, session, publish)))
    stack = Stack([member for _, member in members], size)
    with carrying_last_run(members):
        loop.driver_for(plan, engine, stack, session).train()
    return [run_of(own, member.run.result) for own, member in members if member.run.result]


def _stacked(trees: Sequence[PyTree], size: int) -> PyTree:
    """On the host. The last is repeated, so that a short stack needs no program of its own."""
    padded = [*trees, *[trees[-1]] * (size - len(trees))]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)


class _HostStates:
    """The stack's state in host memory, copied at most once for each step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._copies: dict[int, TrainState] = {}

    def of_member(self, index: int) -> TrainState:
        step = self._engine.step
        if step not in self._copies:
            self._copies = {step: jax.tree.map(np.array, self._engine.borrowed_state())}
        return jax.device_put(jax.tree.map(lambda x: x[index].copy(), self._copies[step]))


@dataclasses.dataclass(frozen=True)
class _MemberState:
    """One member's arrays. They are copies, so all three kinds are valid for good."""

    states: _HostStates
    index: int

    def borrowed_state(self) -> TrainState:
        return self.states.of_member(self.index)

    lasting_state = offloaded_state = borrowed_state


@dataclasses.dataclass(frozen=True)
class _StackedRound(Round):
    """A round whose inputs have a leading axis of members.

    Attributes:
        parts: The round of each member that is still training, by its index.
        inputs: The round that each place in the stack runs. A member that has stopped, like the
            padding, runs another's and is ignored.
    """

    parts: dict[int, Round]
    inputs: Sequence[Round]

    def tables(self, block: int) -> list[ArrayLike]:
        if not self.blocks[block].resident:  # All members read one stream.
            return super().tables(block)
        return _stacked([part.tables(block) for part in self.inputs], len(self.inputs))

    def batches_of(self, steps_before: int) -> list[StepBatch]:
        """Where members have batches of their own, the arrays have a leading axis of members."""
        if not self.blocks[0].resident:
            return super().batches_of(steps_before)
        of_members = [part.batches_of(steps_before) for part in self.parts.values()]
        stacked = []
        with checking_hooks_alone():
            for batches in zip(*of_members, strict=True):
                arrays = jax.tree.map(lambda *x: jnp.stack(x), *(one.arrays for one in batches))
                stacked.append(StepBatch(batches[0].block, arrays))
        return stacked

    def shortened(self, steps: int) -> Self:
        if steps == self.steps:
            return self
        parts = {i: part.shortened(steps) for i, part in self.parts.items()}
        return dataclasses.replace(super().shortened(steps), parts=parts)


class Stack:
    """The members of a stack, as one trainee of the driver. It is never spread over processes."""

    def __init__(self, members: Sequence[SingleRun], size: int) -> None:
        self._members = members
        self._size = size

    @property
    def _live(self) -> dict[int, SingleRun]:
        return {i: member for i, member in enumerate(self._members) if not member.is_over}

    @property
    def is_over(self) -> bool:
        return not self._live

    def open(self, resources: contextlib.ExitStack) -> None:
        for member in self._members:
            member.open(resources)

    def pause(self) -> None:
        for member in self._live.values():
            member.pause()

    def next_step(self, step: int) -> int:
        return min(member.next_step(step) for member in self._live.values())

    def stage(self, steps: int, previous: Round | None) -> Round:
        """Each member's round, all as long as the shortest."""
        live = self._live
        before = previous.parts if isinstance(previous, _StackedRound) else {}
        values = {}
        for i, member in live.items():
            values[i] = member.stager.values(member.run.progress, steps, before.get(i))
            steps = values[i].steps
        parts = {}
        taken: dict[BatchSource, Taken] = {}  # Members may share one.
        for i, member in live.items():
            stager = member.stager
            progress = member.run.progress
            if stager.source not in taken:
                taken[stager.source] = stager.batches(progress, steps, before.get(i))
            parts[i] = stager.joined(values[i], taken[stager.source], progress, before.get(i))
            steps = parts[i].steps
        return self._joined({i: part.shortened(steps) for i, part in parts.items()})

    def poll(self) -> list[int]:
        return []  # With no other process to hear them, `respond` asks each member itself.

    def respond(self, answers: Sequence[Sequence[int]]) -> None:
        for member in self._live.values():
            member.respond([member.poll()])

    def meanwhile(self) -> None:
        for member in self._live.values():
            member.meanwhile()

    def absorb(self, landed: Landed) -> None:
        assert isinstance(landed.round, _StackedRound)
        for i, part in landed.round.parts.items():
            self._members[i].absorb(landed._replace(round=part, table=landed.table[i]))

    def failure(self) -> BaseException | None:
        return next(filter(None, (member.failure() for member in self._members)), None)

    def stop_at(self, step: int, reason: StopReason) -> None:
        for member in self._members:
            member.stop_at(step, reason)

    def finish(self) -> None:
        with contextlib.ExitStack() as each:  # A save that fails keeps no other from being made.
            for member in reversed(self._members):
                each.callback(member.finish)

    def close(self, outcome: Callable[[StopReason | None], Outcome]) -> None:
        for member in self._members:
            member.close(outcome)

    def _joined(self, parts: dict[int, Round]) -> Round:
        first = next(iter(parts.values()))
        inputs = [parts.get(i, first) for i in range(self._size)]
        errors = [part.error for part in parts.values() if part.error is not None]
        return _StackedRound(
            steps=first.steps,
            blocks=first.blocks,
            values=first.values,
            schedules=_stacked([part.schedules for part in inputs], self._size),
            bookmark=first.bookmark,
            reuse_from=first.reuse_from,
            error=errors[-1] if errors else None,
            parts=parts,
            inputs=inputs,
        )
