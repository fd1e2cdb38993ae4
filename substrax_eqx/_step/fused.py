"""The fused step: one program call runs a whole block of micro-batches.

The trip count is an input, so a shorter call compiles nothing. A call may start or end inside an
accumulated step, since batches of another shape belong to another program.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from .._data.batches import Form, read_batch, row_of
from ..optim._leaves import widened
from ..optim._transformation import squared_norm
from .modes import Example, Mode, Proposal
from .state import Context, Slot, TrainState
from .task import is_inexact

TRAINING_KEYS, EVALUATION_KEYS = 0, 1


class Pending(NamedTuple):
    """The weighted mean of the micro-batches of a step that is not complete."""

    grads: list[Array]
    loss: Float[Array, ""]
    weight: Float[Array, ""]
    layer_state: list[Array]


class Carry(NamedTuple):
    state: TrainState
    streak: Int32[Array, ""]  # Refused updates in a row.
    pending: Pending | None


class Schedules(NamedTuple):
    """For each slot a table with one row per step, and whether it is in use."""

    tables: list[Array]
    varies: Bool[Array, " slots"]
    ema_rate: Float[Array, ""]


class Control(NamedTuple):
    """It crosses to the device as one array."""

    position: Any  # Micro-batches before this block, in the whole run.
    size: Any
    first_step: Any  # The step of the tables' first row.
    streak_limit: Any  # At this streak, no further update is applied.
    reuse_from: Any  # From this step on, the objective is the same as at the step before.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records:
    """A row per micro-batch: weight, the losses, then for a whole step `applied` and the rates."""

    table: Float[Array, "capacity columns"]
    losses: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    rates: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    is_weighted: bool = dataclasses.field(metadata={"static": True})


def keys_from(context: Context, purpose: int, first: ArrayLike, count: int) -> Array:
    """A key for each position. Made all at once, they cost far less than one per iteration."""
    root = jax.random.fold_in(jax.random.wrap_key_data(context.key_bits), purpose)
    return jax.vmap(functools.partial(jax.random.fold_in, root))(first + jnp.arange(count))


@dataclasses.dataclass(frozen=True, eq=False)
class FusedStep:
    mode: Mode
    slots: Sequence[Slot]
    accum: int
    form: Form
    capacity: int

    def __call__(
        self,
        carry: Carry,
        context: Context,
        schedules: Schedules,
        tables: Sequence[Array],
        resident: Sequence[Array],
        packed_control: Int32[Array, " 5"],
    ) -> tuple[Carry, Records]:
        control = Control(*packed_control)
        propose = self.mode.task.around_hooks(self.mode.propose)
        keys = None
        if "key" in self.mode.keywords:
            keys = keys_from(context, TRAINING_KEYS, control.position, self.capacity)

        def example(i: Array, step: Array) -> Example:
            batch = read_batch(self.form, tables, resident, i)
            key = None if keys is None else row_of(keys, i)
            return Example(batch, key, step, step < control.reuse_from)

        zero = jnp.zeros((), jnp.int32)
        shape = propose.eval_shape(carry.state, context, example(zero, zero))
        losses = ("loss", *shape.terms)
        rates = tuple(self.mode.rates(carry.state.optimizer))

        def one_step(loop: tuple[Array, Carry, Array]) -> tuple[Array, Carry, Array]:
            i, (state, streak, pending), table = loop
            step = lax.div(control.position + i, jnp.int32(self.accum)) + 1
            scheduled, inputs = self._written(state, context, schedules, step - control.first_step)
            if pending is None:
                proposal = propose(scheduled, inputs, example(i, step))
                end, is_complete, row = i + 1, True, self._measured(proposal)
            else:
                begins = (step - 1) * self.accum - control.position
                end = jnp.minimum(control.size, begins + self.accum)

                def accumulate(j: Array, sums: tuple[Pending, Array]) -> tuple[Pending, Array]:
                    pending, table = sums
                    passing = scheduled._replace(layer_state=pending.layer_state)
                    proposal = propose(passing, inputs, example(j, step))
                    row = self._measured(proposal)
                    return _merged(pending, proposal, row[0]), _recorded(table, j, 0, row)

                pending = _restarted(pending, state, when=i == begins)
                pending, table = lax.fori_loop(i, end, accumulate, (pending, table))
                proposal = Proposal(pending.grads, [], pending.layer_state, pending.loss, None, {})
                is_complete, row = end == begins + self.accum, []

            is_due = is_complete & (streak < control.streak_limit)
            applied, state, used = self._guarded(is_due, state, scheduled, proposal, schedules)
            streak = jnp.where(applied, 0, streak + is_due.astype(jnp.int32))
            row = [*row, applied, *(used[name] for name in rates)]
            table = _recorded(table, end - 1, table.shape[1] - len(row), row)
            return end, Carry(state, streak, pending), table

        table = jnp.zeros((self.capacity, 2 + len(losses) + len(rates)), float)
        start = zero, carry, table
        _, carry, table = lax.while_loop(lambda loop: loop[0] < control.size, one_step, start)
        is_weighted = shape.weight is not None or self.form.rows is not None
        return carry, Records(table, losses, rates, is_weighted)

    def _written(
        self, state: TrainState, context: Context, schedules: Schedules, row: Array
    ) -> tuple[TrainState, Context]:
        """The inputs, with this step's scheduled values in their slots."""
        optimizer, device = list(state.optimizer), list(context.device)
        for i, (slot, table) in enumerate(zip(self.slots, schedules.tables, strict=True)):
            leaves = optimizer if slot.in_optimizer else device
            leaves[slot.position] = lax.select(
                schedules.varies[i], row_of(table, row), leaves[slot.position]
            )
        return state._replace(optimizer=optimizer), context._replace(device=device)

    def _measured(self, proposal: Proposal) -> list[Array]:
        weight = (self.form.rows or 1) if proposal.weight is None else proposal.weight
        return [jnp.asarray(weight, float), proposal.loss, *proposal.terms.values()]

    def _guarded(
        self,
        is_due: Array,
        state: TrainState,
        scheduled: TrainState,
        proposal: Proposal,
        schedules: Schedules,
    ) -> tuple[Array, TrainState, dict[str, Array]]:
        """Applies a proposal that is finite. Returns whether it did, the state and the rates."""
        is_finite, squared = _measure(proposal.change)
        applied = is_due & is_finite & jnp.isfinite(proposal.loss)

        def update() -> tuple[TrainState, dict[str, Array]]:
            params, optimizer = self.mode.apply(scheduled, proposal, squared)
            averaged = zip(state.ema, map(widened, filter(is_inexact, params)), strict=False)
            ema = [e + schedules.ema_rate.astype(e.dtype) * (p - e) for e, p in averaged]
            updated = TrainState(params, proposal.layer_state, optimizer, ema)
            return updated, self.mode.rates(optimizer)

        kept = state, self.mode.rates(scheduled.optimizer)
        if proposal.optimizer:  # The update is computed already, so a branch would only copy it.
            return applied, *jax.tree.map(functools.partial(lax.select, applied), update(), kept)
        return applied, *lax.cond(applied, update, lambda: kept)


def _recorded(table: Array, row: Array, column: int, values: Sequence[Array]) -> Array:
    entries = jnp.stack([jnp.real(value).astype(table.dtype) for value in values])[None]
    start = row, jnp.int32(column)
    return lax.dynamic_update_slice(table, entries, start, allow_negative_indices=False)


def _restarted(pending: Pending, state: TrainState, when: Array) -> Pending:
    pairs = zip(state.layer_state, pending.layer_state, strict=True)
    layer_state = [lax.select(when, settled, passing) for settled, passing in pairs]
    return pending._replace(weight=jnp.where(when, 0, pending.weight), layer_state=layer_state)


def _merged(pending: Pending, proposal: Proposal, weight: Array) -> Pending:
    """A running mean. Whatever has weight 0 may be NaN, so it is selected away, not scaled."""
    total = pending.weight + weight
    share = weight / total

    def mean(old: Array, new: Array) -> Array:
        mixed = old + share.astype(old.dtype) * (new.astype(old.dtype) - old)
        return jnp.where(
            pending.weight == 0, new.astype(old.dtype), jnp.where(weight == 0, old, mixed)
        )

    grads = list(map(mean, pending.grads, proposal.change))
    return Pending(grads, mean(pending.loss, proposal.loss), total, proposal.layer_state)


def _measure(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """Whether all values are finite, and their squared norm, which clipping reuses."""
    inexact = [widened(array) for array in arrays if is_inexact(array)]

    def exactly() -> Array:
        return jnp.stack([jnp.isfinite(array).all() for array in inexact]).all()

    # The norm is the cheaper test, but it also overflows on values that are merely huge.
    squared = squared_norm(inexact)
    is_small = jnp.isfinite(squared)
    return lax.cond(is_small, lambda: is_small, exactly), squared
