"""The loop over a block's steps, which refuses any step that would leave a NaN or an infinity.

There are two ways to keep that promise, with the same results and different costs.

`check_each_pass` lets steps update in place, and looks at most of the state only after a pass of
many. A pass that fails is undone from a copy, and run again in shorter passes. That is almost free
for a small state, where a look at each array in each step would cost as much as the step.

`check_each_step` looks at what a step writes before it lets the step count. It needs no copy, and
runs nothing twice, which suits a large state, a replay buffer and a hook that prints.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from .._compile.control_flow import opened
from .._compile.jaxprs import calls_host, equations
from .._compile.lineage import Change, Lineage
from .._core.arrays import total_bytes
from .finite import all_of, all_stay_finite, are_surely_finite, is_inexact
from .inputs import Carry
from .records import Table
from .state import TrainState
from .stepper import Stepper

# Above this, a second copy of the state is worth more than a second pass over it in each step.
COPIED_BYTES = 64 << 20
# Up to this, the trial of an update is kept, and chosen over the old arrays if it passes.
SELECTED_BYTES = 1 << 20
# Below this, a pass over an array costs less than keeping a journal of the writes into it.
JOURNALED_BYTES = 64 << 10


class Position(NamedTuple):
    """How far a call has come."""

    i: Int32[Array, ""]  # The next micro-batch of the block.
    carry: Carry
    table: Table | None  # `None` before the first micro-batch of an eager step.


def run_block(stepper: Stepper, carry: Carry) -> Position:
    """Traced: all steps of the block, under the guard that suits the program."""
    leaves = Leaves.of(stepper, carry.state)
    start = Position(jnp.int32(0), carry, stepper.empty_table())
    if stepper.program is None:
        return check_each_step(stepper, leaves, start)
    is_large = stepper.shape.rule.has_gradients and total_bytes(carry.state) > COPIED_BYTES
    # Under `vmap` a pass that fails for one run would be run again for all.
    must_run_once = stepper.shape.is_stacked or calls_host(equations(opened(stepper.program)))
    if leaves.journaled or is_large or must_run_once:
        return check_each_step(stepper, leaves, start)
    return check_each_pass(stepper, leaves, start)


@dataclasses.dataclass(frozen=True)
class Leaves:
    """The positions among the state's leaves, by what a step does to them.

    Attributes:
        journaled: Large arrays of which a step overwrites a part.
        replaced: All others that a step changes.
        checked: Those of `replaced` that must stay finite.
        fleeting: Those of `checked` where a later step could hide a NaN that an earlier one wrote.
        projected: Parameters of that kind, which are left out of `fleeting`: `after_update` may
            clip them, and keeping their old values for a comparison would slow every step.
    """

    journaled: list[int]
    replaced: list[int]
    checked: list[int]
    fleeting: list[int]
    projected: list[int]

    @classmethod
    def of(cls, stepper: Stepper, state: TrainState) -> "Leaves":
        arrays, structure = jax.tree.flatten(state)
        numbered = structure.unflatten(range(len(arrays)))
        shape = stepper.shape
        lineage = Lineage()
        changes = [Change.OTHER] * len(arrays)
        if stepper.program is not None:
            changes = [lineage.change(opened(stepper.program), i) for i in range(len(arrays))]

        written_by_hook = {*numbered.layer_state}
        if stepper.has_after_update or not shape.rule.has_gradients:
            written_by_hook |= {*numbered.params, *numbered.optimizer}
        # A journal does not outlast a micro-batch.
        can_be_undone = [Change.NONE, Change.PARTIAL] if shape.accum == 1 else [Change.NONE]
        journaled = [
            i
            for i in sorted(written_by_hook)
            if changes[i] is Change.PARTIAL and total_bytes(arrays[i]) > JOURNALED_BYTES
            if stepper.changes_by_hook[i] in can_be_undone
        ]
        scheduled = {numbered.optimizer[s.position] for s in shape.slots if s.in_optimizer}
        changed = scheduled | {i for i, change in enumerate(changes) if change is not Change.NONE}
        replaced = sorted(changed - set(journaled))

        # A schedule may switch a clip off with infinity, and a line search notes failed trials so.
        optimizers = shape.rule.optimizers.described(numbered.optimizer).values()
        exempt = scheduled.union(*(optimizer.line_search_notes for optimizer in optimizers))
        checked = [i for i in replaced if is_inexact(arrays[i]) and i not in exempt]
        # The average is finite wherever the arrays that it averages are.
        averaged = {*numbered.ema, *numbered.ema_layer_state, *numbered.ema_weight}
        fleeting = [i for i in checked if changes[i] is not Change.ADDITIVE and i not in averaged]
        projected = []
        if stepper.has_after_update and shape.rule.has_gradients:
            projected = [i for i in shape.rule.trained if i in fleeting]  # Parameters come first.
        fleeting = [i for i in fleeting if i not in projected]
        return cls(journaled, replaced, checked, fleeting, projected)


def _stays_finite(new: TrainState, old: TrainState, positions: Sequence[int]) -> Bool[Array, ""]:
    after = jax.tree.leaves(new)
    before = jax.tree.leaves(old)
    return all_stay_finite([after[i] for i in positions], [before[i] for i in positions])


def _picked(state: TrainState, positions: Iterable[int]) -> dict[int, Array]:
    leaves = jax.tree.leaves(state)
    return {i: leaves[i] for i in positions}


def _with_leaves(state: TrainState, arrays: dict[int, Array]) -> TrainState:
    leaves, structure = jax.tree.flatten(state)
    return structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))


def check_each_step(stepper: Stepper, leaves: Leaves, start: Position) -> Position:
    """Tries each update, and makes it only if all that it writes is finite."""
    # A second run of `after_update` would print again, or need a buffer as it was before.
    may_repeat = stepper.program is not None and not (
        stepper.has_after_update
        and (leaves.journaled or calls_host(equations(opened(stepper.program))))
    )

    def one_step(position: Position) -> Position:
        before, streak, _ = position.carry
        attempt = stepper.attempt(position.carry, position.table, position.i, leaves.journaled)
        if stepper.shape.is_eager and not attempt.is_complete:
            carry = position.carry._replace(pending=attempt.pending)
            return Position(attempt.end, carry, attempt.table)
        trial, later = stepper.applied_with_journals(attempt, leaves.journaled)
        journals = [*attempt.journals.items(), *later.items()]
        written = _picked(trial, leaves.journaled)
        is_finite = attempt.is_finite & _stays_finite(trial, before, leaves.checked)
        is_finite &= all_of(journal.is_finite(written[i]) for i, journal in journals)
        is_due = attempt.is_complete & (streak < stepper.control.streak_limit)
        is_applied = is_due & is_finite

        old = _picked(before, leaves.replaced)
        if may_repeat and total_bytes(old) > SELECTED_BYTES:
            # Computed again in a branch, the update can overwrite the old arrays. Of the trial,
            # only the verdict is kept.
            arrays = lax.cond(
                is_applied, lambda: _picked(stepper.applied(attempt), leaves.replaced), lambda: old
            )
        else:
            arrays = jax.tree.map(
                functools.partial(lax.select, is_applied), _picked(trial, old), old
            )
        arrays |= written
        for i, journal in reversed(journals):
            arrays[i] = journal.undone(arrays[i], unless=is_applied)
        streak = jnp.where(is_applied, 0, streak + is_due.astype(jnp.int32))
        carry = Carry(_with_leaves(before, arrays), streak, attempt.pending)
        return Position(attempt.end, carry, stepper.with_outcome(attempt, streak, trial))

    return lax.while_loop(lambda position: position.i < stepper.control.size, one_step, start)


class _Pass(NamedTuple):
    """How far a pass has come, and what its last step looked like."""

    position: Position
    looks_fine: Bool[Array, ""]
    is_sure: Bool[Array, ""]  # If not, only a comparison with the step before can tell.


def check_each_pass(stepper: Stepper, leaves: Leaves, start: Position) -> Position:
    """Runs passes of steps in place. A step is refused when it fails as a pass of its own."""
    control = stepper.control

    def one_step(inner: _Pass) -> _Pass:
        position = inner.position
        before, streak, _ = position.carry
        attempt = stepper.attempt(position.carry, position.table, position.i)
        if stepper.shape.rule.has_gradients:
            # In a branch, XLA runs the update's many small kernels faster than beside the others.
            is_due = attempt.is_complete & attempt.is_finite
            state = lax.cond(
                is_due, lambda: stepper.applied(attempt), lambda: attempt.proposal.state
            )
        else:
            state = stepper.applied(attempt)
        state = _with_leaves(before, _picked(state, leaves.replaced))
        looks_fine = attempt.is_finite & _stays_finite(state, before, leaves.fleeting)
        looks_fine |= ~attempt.is_complete
        carry = Carry(state, jnp.where(attempt.is_complete, 0, streak), attempt.pending)
        table = stepper.with_outcome(attempt, carry.streak, state)
        is_sure = inner.is_sure
        if leaves.projected:
            is_sure = are_surely_finite(list(_picked(state, leaves.projected).values()))
        return _Pass(Position(attempt.end, carry, table), looks_fine, is_sure)

    def one_pass(outer: tuple[Position, Array]) -> tuple[Position, Array]:
        first, most_steps = outer
        first_step = stepper.step_at(first.i)
        stop = jnp.minimum(control.size, stepper.end_of(first_step + most_steps - 1))
        last, looks_fine, is_sure = lax.while_loop(
            lambda inner: (inner.position.i < stop) & inner.looks_fine & inner.is_sure,
            one_step,
            _Pass(first, looks_fine=jnp.bool_(True), is_sure=jnp.bool_(True)),
        )
        is_fine = looks_fine & _stays_finite(last.carry.state, first.carry.state, leaves.checked)
        steps = stepper.step_at(last.i - 1) - first_step + 1
        is_fine &= is_sure | (steps == 1)
        is_refused = ~is_fine & (steps == 1)

        undone = first.carry._replace(streak=first.carry.streak + is_refused.astype(jnp.int32))
        carry = jax.tree.map(lambda new, old: lax.select(is_fine, new, old), last.carry, undone)
        kept = _with_leaves(first.carry.state, _picked(carry.state, leaves.replaced))
        assert last.table is not None
        position = Position(
            i=jnp.where(is_fine | is_refused, last.i, first.i),
            carry=carry._replace(state=kept),
            table=stepper.layout.with_outcome(last.table, last.i - 1, carry.streak, outcomes={}),
        )
        # A step that looked wrong is the last of its pass. Otherwise any of them may be at fault.
        after_failure = jnp.where(looks_fine & is_sure, 1, jnp.maximum(steps - 1, 1))
        return position, jnp.where(is_fine, 2 * steps, after_failure)

    def goes_on(outer: tuple[Position, Array]) -> Array:
        position, _ = outer
        return (position.i < control.size) & (position.carry.streak < control.streak_limit)

    # With accumulation a block of `size` micro-batches can touch that many steps, and no more.
    return lax.while_loop(goes_on, one_pass, (start, jnp.asarray(control.size)))[0]
