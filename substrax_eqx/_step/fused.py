"""The fused step: one program call runs a whole block of micro-batches.

The trip count is an input, so a shorter call compiles nothing. A call may start or end inside an
accumulated step, since batches of another shape belong to another program.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int32, PyTree

from .._data.batches import Form, read_batch, row_of
from ..optim._leaves import widened
from ..optim._transformation import squared_norm
from .modes import Automatic, Example, LineSearch, Mode, Proposal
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
    reuse_from: Any  # From this step on, nothing but the tables changes the objective.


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
        control: Int32[Array, " 5"],
    ) -> tuple[Carry, Records]:
        read = functools.partial(read_batch, self.form, tables, resident)
        call = _Call(self, context, schedules, Control(*control), read)
        first = jnp.zeros((), jnp.int32)
        shape = call.propose.eval_shape(carry.state, context, call.example(first))
        losses, rates = ("loss", *shape.terms), tuple(self.mode.rates(carry.state.optimizer))
        table = jnp.zeros((self.capacity, 2 + len(losses) + len(rates)), float)
        advance = (
            call.check_then_update if isinstance(self.mode, Automatic) else call.update_then_check
        )
        start = _Loop(first, call.control.size, carry, table)
        end = lax.while_loop(lambda loop: loop.i < call.control.size, advance, start)
        is_weighted = shape.weight is not None or self.form.rows is not None
        return end.carry, Records(end.table, losses, rates, is_weighted)


class _Loop(NamedTuple):
    i: Int32[Array, ""]  # The next micro-batch of the block.
    stop: Int32[Array, ""]  # Where a pass without a guard ends.
    carry: Carry
    table: Float[Array, "capacity columns"]


class _Call:
    """The bodies of the loop, over one call's traced inputs."""

    def __init__(
        self,
        step: FusedStep,
        context: Context,
        schedules: Schedules,
        control: Control,
        read: Callable[[Array], PyTree],
    ) -> None:
        self._step, self._mode, self._accum = step, step.mode, step.accum
        self._context, self._schedules, self.control, self._read = context, schedules, control, read
        self.propose = self._mode.task.around_hooks(self._mode.propose)
        self._keys = None
        if "key" in self._mode.keywords:
            self._keys = keys_from(context, TRAINING_KEYS, control.position, step.capacity)

    def example(self, i: Array) -> Example:
        key = None if self._keys is None else row_of(self._keys, i)
        step = self._step_at(i)
        return Example(self._read(i), key, step, step < self.control.reuse_from)

    def check_then_update(self, loop: _Loop) -> _Loop:
        """One step, or as much of it as the block holds. A finite gradient is applied in place."""
        i, _, (state, streak, pending), table = loop
        scheduled, context = self._written(state, i)
        if pending is None:
            proposal = self.propose(scheduled, context, self.example(i))
            end, is_complete, row = i + 1, True, self._measured(proposal)
        else:
            begins = (self._step_at(i) - 1) * self._accum - self.control.position
            end = jnp.minimum(self.control.size, begins + self._accum)

            def accumulate(j: Array, sums: tuple[Pending, Array]) -> tuple[Pending, Array]:
                pending, table = sums
                passing = scheduled._replace(layer_state=pending.layer_state)
                proposal = self.propose(passing, context, self.example(j))
                row = self._measured(proposal)
                return _merged(pending, proposal, row[0]), _recorded(table, j, 0, row)

            pending = _restarted(pending, state, when=i == begins)
            pending, table = lax.fori_loop(i, end, accumulate, (pending, table))
            proposal = Proposal(pending.grads, [], pending.layer_state, pending.loss, None, {})
            is_complete, row = end == begins + self._accum, []

        is_finite, squared = _inspected(proposal)
        is_due = is_complete & (streak < self.control.streak_limit)
        applied = is_due & is_finite
        state, rates = lax.cond(
            applied,
            lambda: self._updated(scheduled, proposal, squared),
            lambda: (state, list(self._mode.rates(scheduled.optimizer).values())),
        )
        streak = jnp.where(applied, 0, streak + is_due.astype(jnp.int32))
        row = [*row, applied, *rates]
        table = _recorded(table, end - 1, table.shape[1] - len(row), row)
        return _Loop(end, loop.stop, Carry(state, streak, pending), table)

    def update_then_check(self, loop: _Loop) -> _Loop:
        """Steps up to `stop`, or to the first that is not finite, for steps that update themselves.

        Keeping the old state through each step would cost a fifth of a small one. So a pass runs
        unguarded, and one that fails is run again up to the step before.
        """
        first, stop, (before, streak, _), table = loop

        def one_step(inner: tuple[Array, Array, TrainState, Array]) -> Any:
            i, _, state, table = inner
            scheduled, context = self._written(state, i)
            example = self.example(i)
            if isinstance(self._mode, LineSearch):
                # After a refused step, what the search stored is older than the step before.
                changed = (
                    example.objective_changed | self._rescheduled(i) | (i == first) & (streak > 0)
                )
                example = example._replace(objective_changed=changed)
            proposal = self.propose(scheduled, context, example)
            is_finite, squared = _inspected(proposal)
            state, rates = self._updated(scheduled, proposal, squared)
            row = [*self._measured(proposal), is_finite, *rates]
            return i + 1, is_finite, state, _recorded(table, i, 0, row)

        is_due = streak < self.control.streak_limit
        end, is_fine, after, table = lax.while_loop(
            lambda inner: (inner[0] < stop) & inner[1], one_step, (first, is_due, before, table)
        )
        is_refused = ~is_fine & (end == first + 1)
        is_repeated = is_due & ~is_fine & ~is_refused
        state = jax.tree.map(functools.partial(lax.select, is_fine), after, before)
        streak = jnp.where(is_fine, 0, streak + is_refused.astype(jnp.int32))
        i = jnp.where(is_repeated, first, jnp.where(is_due, end, self.control.size))
        stop = jnp.where(is_repeated, end - 1, self.control.size)
        return _Loop(i, stop, Carry(state, streak, None), table)

    def _step_at(self, i: Array) -> Array:
        return lax.div(self.control.position + i, jnp.int32(self._accum)) + 1

    def _rescheduled(self, i: Array) -> Array:
        """Whether a Device value differs from the row before. The host judges the first row."""
        row, differs = self._step_at(i) - self.control.first_step, jnp.bool_(False)
        for slot, table in zip(self._step.slots, self._schedules.tables, strict=True):
            if not slot.in_optimizer:
                differs |= (row_of(table, row) != row_of(table, jnp.maximum(row - 1, 0))).any()
        return differs

    def _written(self, state: TrainState, i: Array) -> tuple[TrainState, Context]:
        """The inputs, with this step's scheduled values in their slots."""
        optimizer, device = list(state.optimizer), list(self._context.device)
        row, (tables, varies, _) = self._step_at(i) - self.control.first_step, self._schedules
        for j, (slot, table) in enumerate(zip(self._step.slots, tables, strict=True)):
            leaves = optimizer if slot.in_optimizer else device
            leaves[slot.position] = lax.select(varies[j], row_of(table, row), leaves[slot.position])
        return state._replace(optimizer=optimizer), self._context._replace(device=device)

    def _measured(self, proposal: Proposal) -> list[Array]:
        weight = (self._step.form.rows or 1) if proposal.weight is None else proposal.weight
        return [jnp.asarray(weight, float), proposal.loss, *proposal.terms.values()]

    def _updated(
        self, state: TrainState, proposal: Proposal, squared: Array
    ) -> tuple[TrainState, list[Array]]:
        """The new state, and the rates that were applied."""
        params, optimizer = self._mode.apply(state, proposal, squared)
        averaged = zip(state.ema, map(widened, filter(is_inexact, params)), strict=False)
        ema = [e + self._schedules.ema_rate.astype(e.dtype) * (p - e) for e, p in averaged]
        rates = list(self._mode.rates(optimizer).values())
        return TrainState(params, proposal.layer_state, optimizer, ema), rates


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


def _inspected(proposal: Proposal) -> tuple[Array, Array]:
    """Whether the loss and the change are finite, and the change's squared norm, for clipping."""
    inexact = [widened(array) for array in proposal.change if is_inexact(array)]

    def exactly() -> Array:
        return jnp.stack([jnp.isfinite(array).all() for array in inexact]).all()

    # The norm is the cheaper test, but it also overflows on values that are merely huge.
    squared = squared_norm(inexact)
    is_small = jnp.isfinite(squared)
    return jnp.isfinite(proposal.loss) & lax.cond(is_small, lambda: is_small, exactly), squared
