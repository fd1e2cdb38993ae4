"""One step, traced: its scheduled values, its micro-batches, its update and its record."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, PyTree

from .._core.trees import squared_norm
from .._data.batches import Form, row_of
from .accumulation import Pending
from .finite import are_finite
from .inputs import TRAINING_KEYS, Carry, Control, Schedules, keys_from
from .journal import Journal, call_with_journals
from .records import RecordLayout, Table
from .rule import MicroBatch, Proposal, StepRule
from .state import Context, Slot, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class StepShape:
    """All that is fixed in a program of the fused step.

    Attributes:
        rule: The kind of step.
        slots: The leaves that schedules can write.
        accum: Micro-batches in a step.
        form: The structure and types of a batch.
        capacity: The most micro-batches in a block.
        is_stacked: Whether the step is mapped over several runs.
    """

    rule: StepRule
    slots: Sequence[Slot]
    accum: int
    form: Form
    capacity: int
    is_stacked: bool


class Attempt(NamedTuple):
    """A step up to its update, or as much of that as the block holds."""

    proposal: Proposal
    squared_norm: Float[Array, ""]  # Of the gradients.
    is_finite: Bool[Array, ""]  # Whether the loss and the gradients are.
    is_complete: Bool[Array, ""]  # False where the block ends inside the step.
    end: Int32[Array, ""]  # The block's next micro-batch.
    pending: Pending | None
    table: Table
    journals: dict[int, Journal]  # By position among the state's leaves.


class Stepper:
    """The parts of a step over one call's traced inputs. A guard joins them into a loop."""

    def __init__(
        self,
        shape: StepShape,
        state: TrainState,
        context: Context,
        schedules: Schedules,
        control: Control,
        read_batch: Callable[[Array], PyTree],
    ) -> None:
        self.shape = shape
        self.control = control
        self._context = context
        self._schedules = schedules
        self._read_batch = read_batch
        self._keys = None
        if "key" in shape.rule.keywords:
            self._keys = keys_from(context, TRAINING_KEYS, control.position, shape.capacity)

        first = self._micro_batch(jnp.int32(0), follows_refusal=jnp.bool_(False))
        self.stages = shape.rule.stages(state, context, first)
        self.proposal_types = jax.eval_shape(self.stages.propose, state, context, first)
        self.apply = jax.jit(self._apply)
        self.layout = RecordLayout(
            losses=("loss", *self.proposal_types.terms),
            rates=tuple(shape.rule.optimizers.rates(state.optimizer)),
        )

        def whole_step(state: TrainState, micro_batch: MicroBatch) -> TrainState:
            proposal = self.stages.propose(state, context, micro_batch)
            return self.apply(
                proposal, squared_norm(proposal.gradients), self._ema_rate(first.step)
            )

        self.program = jax.make_jaxpr(whole_step)(state, first)
        """One step on one micro-batch, from the state's leaves to the new ones."""

    def step_at(self, i: Int32[Array, ""]) -> Int32[Array, ""]:
        """The step, from 1, that micro-batch `i` of the block belongs to."""
        return lax.div(self.control.position + i, jnp.int32(self.shape.accum)) + 1

    def end_of(self, step: Int32[Array, ""]) -> Int32[Array, ""]:
        """The micro-batch after the last of that step. It may lie outside the block."""
        return step * self.shape.accum - self.control.position

    def attempt(
        self, carry: Carry, table: Array, i: Int32[Array, ""], journaled: Sequence[int] = ()
    ) -> Attempt:
        """The step that micro-batch `i` belongs to, from there on."""
        state, context = self._scheduled(carry.state, i)
        journals: dict[int, Journal] = {}
        if carry.pending is None:
            micro_batch = self._micro_batch(i, follows_refusal=carry.streak > 0)
            proposal, journals = self._propose(state, context, micro_batch, journaled)
            table = self._with_losses(table, i, proposal)
            pending = None
            end = i + 1
            is_complete = jnp.bool_(True)
        else:
            step = self.step_at(i)
            end = jnp.minimum(self.control.size, self.end_of(step))
            pending = carry.pending.restarted(state, when=i == self.end_of(step - 1))
            pending, table = self._accumulated(state, context, pending, table, i, end)
            proposal = pending.as_proposal(state)
            is_complete = end == self.end_of(step)
        norm = squared_norm(proposal.gradients)
        is_finite = jnp.isfinite(proposal.loss) & are_finite(proposal.gradients, norm)
        return Attempt(proposal, norm, is_finite, is_complete, end, pending, table, journals)

    def applied(self, attempt: Attempt) -> TrainState:
        """The state after the attempt's update."""
        ema_rate = self._ema_rate(self.step_at(attempt.end - 1))
        return self.apply(attempt.proposal, attempt.squared_norm, ema_rate)

    def with_outcome(self, attempt: Attempt, streak: Array, state: TrainState) -> Table:
        """The attempt's table, with the streak after it and the rates that `state` applied."""
        rates = self.shape.rule.optimizers.rates(state.optimizer)
        return self.layout.with_outcome(attempt.table, attempt.end - 1, streak, rates)

    def _ema_rate(self, step: Int32[Array, ""]) -> Float[Array, ""]:
        return row_of(self._schedules.ema_rates, step - self.control.first_step)

    def _apply(self, proposal: Proposal, norm: Array, ema_rate: Array) -> TrainState:
        rule = self.shape.rule
        state = self.stages.apply(proposal, norm)
        if state.ema_weight:
            return rule.task.average.updated(
                state, rule.optimizers.prescribed_params(state), ema_rate
            )
        return state

    def _propose(
        self,
        state: TrainState,
        context: Context,
        micro_batch: MicroBatch,
        journaled: Sequence[int],
    ) -> tuple[Proposal, dict[int, Journal]]:
        inputs = (state, context, micro_batch)
        if not journaled:
            return self.stages.propose(*inputs), {}
        # The state's leaves come first among both the arguments and the results.
        program = jax.make_jaxpr(self.stages.propose)(*inputs)
        results, journals = call_with_journals(program, jax.tree.leaves(inputs), journaled)
        return jax.tree.structure(self.proposal_types).unflatten(results), journals

    def _accumulated(
        self,
        state: TrainState,
        context: Context,
        pending: Pending,
        table: Array,
        start: Int32[Array, ""],
        end: Int32[Array, ""],
    ) -> tuple[Pending, Array]:
        def add_one(i: Array, sums: tuple[Pending, Array]) -> tuple[Pending, Array]:
            pending, table = sums
            passing = state._replace(layer_state=pending.layer_state)
            micro_batch = self._micro_batch(i, follows_refusal=jnp.bool_(False))
            proposal = self.stages.propose(passing, context, micro_batch)
            return pending.merged(proposal, self._weight(proposal)), self._with_losses(
                table, i, proposal
            )

        return lax.fori_loop(start, end, add_one, (pending, table))

    def _micro_batch(self, i: Int32[Array, ""], follows_refusal: Bool[Array, ""]) -> MicroBatch:
        key = None if self._keys is None else row_of(self._keys, i)
        step = self.step_at(i)
        has_changed = step < self.control.reuse_from
        if self.shape.rule.reuses_gradients:
            # After a refused step, what a search stored is older than the step before.
            has_changed |= follows_refusal | self._is_rescheduled(i)
        return MicroBatch(self._read_batch(i), key, step, has_changed)

    def _is_rescheduled(self, i: Int32[Array, ""]) -> Bool[Array, ""]:
        """Whether a Device value differs from the row before. The host judges the first row."""
        row = self.step_at(i) - self.control.first_step
        differs = jnp.bool_(False)
        for slot, table in zip(self.shape.slots, self._schedules.tables, strict=True):
            if not slot.in_optimizer:
                differs |= (row_of(table, row) != row_of(table, jnp.maximum(row - 1, 0))).any()
        return differs

    def _scheduled(self, state: TrainState, i: Int32[Array, ""]) -> tuple[TrainState, Context]:
        """The inputs, with this step's scheduled values in their slots."""
        optimizer = list(state.optimizer)
        device = list(self._context.device)
        row = self.step_at(i) - self.control.first_step
        for j, slot in enumerate(self.shape.slots):
            leaves = optimizer if slot.in_optimizer else device
            value = row_of(self._schedules.tables[j], row)
            leaves[slot.position] = lax.select(
                self._schedules.varies[j], value, leaves[slot.position]
            )
        return state._replace(optimizer=optimizer), self._context._replace(device=device)

    def _weight(self, proposal: Proposal) -> Float[Array, ""]:
        if proposal.weight is None:
            return jnp.asarray(self.shape.form.rows or 1, float)
        return jnp.asarray(proposal.weight, float)

    def _with_losses(self, table: Table, i: Int32[Array, ""], proposal: Proposal) -> Table:
        losses = {"loss": proposal.loss, **proposal.terms}
        return self.layout.with_losses(table, i, self._weight(proposal), losses)
