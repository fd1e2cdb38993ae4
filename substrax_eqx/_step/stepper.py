"""One step, traced: its scheduled values, its micro-batches, its update and its record."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, PyTree

from .._compile.control_flow import opened
from .._compile.lineage import Change, Lineage
from .._core.trees import squared_norm
from .._data.batches import Form, row_of
from .._experiment.hooks import defines, keywords_of
from .accumulation import Pending
from .after_update import after_update_of
from .finite import magnitude
from .inputs import AFTER_UPDATE_KEYS, TRAINING_KEYS, Carry, Control, Schedules, keys_from
from .journal import Journal, call_with_journals, fenced
from .records import UNTRACED, RecordLayout, Records, Table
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
        eager_buffers: Under `jax.disable_jit` no hook may be traced, so the step is told its
            buffers. `None` for a step that is traced.
    """

    rule: StepRule
    slots: Sequence[Slot]
    accum: int
    form: Form
    capacity: int
    is_stacked: bool
    eager_buffers: Collection[int] | None = None

    @property
    def is_eager(self) -> bool:
        return self.eager_buffers is not None

    def eager(self, traced: Records) -> "StepShape":
        """The shape of the same step under `jax.disable_jit`, given what its trace found."""
        buffers = [i for i, name in enumerate(self.rule.task.model.names) if name in traced.buffers]
        if traced is UNTRACED:  # Any leaf is then left alone in a step that gives it no gradient.
            buffers = self.rule.trained
        return dataclasses.replace(self, eager_buffers=buffers)


class Attempt(NamedTuple):
    """A step up to its update, or as much of that as the block holds."""

    proposal: Proposal
    squared_norm: Float[Array, ""]  # Of the gradients. It may have overflowed.
    norm: Float[Array, ""]  # Of the gradients, also of those that `propose` has applied.
    is_finite: Bool[Array, ""]  # Whether the loss and the gradients are.
    is_complete: Bool[Array, ""]  # False where the block ends inside the step.
    end: Int32[Array, ""]  # The block's next micro-batch.
    pending: Pending | None
    context: Context  # With the step's scheduled values.
    table: Table
    journals: dict[int, Journal]  # By position among the state's leaves.


class Stepper:
    """The parts of a step over one call's traced inputs. A guard joins them into a loop.

    Attributes:
        stages: The rule's functions.
        layout: The table's columns. An eager step learns them from its first micro-batch.
        is_weighted: Whether the loss states its weight, which is learnt likewise.
        program: One step on one micro-batch, from the state's leaves to the new ones. An eager
            step has none.
        changes_by_hook: What the loss, or `train_step`, does to each leaf of the state.
    """

    layout: RecordLayout
    is_weighted: bool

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
        self._state = state
        self._keys = None
        if "key" in shape.rule.keywords:
            self._keys = keys_from(context, TRAINING_KEYS, control.first_key, shape.capacity)

        task = shape.rule.task
        self._after_update = None
        if defines(task.experiment, "after_update"):
            self._after_update = after_update_of(task)
        self._after_update_keys = None
        if "key" in keywords_of(task.experiment, "after_update"):
            steps_done = self.step_at(jnp.int32(0)) - 1
            self._after_update_keys = keys_from(
                context, AFTER_UPDATE_KEYS, steps_done, shape.capacity
            )
        self._averaged = jax.jit(self._with_average)

        self.program = None
        self.changes_by_hook = [Change.OTHER] * len(jax.tree.leaves(state))
        first = self._micro_batch(jnp.int32(0), follows_refusal=jnp.bool_(False))
        if shape.eager_buffers is None:
            self.stages = shape.rule.stages(state, context, first)
        else:
            self.stages = shape.rule.stages_sparing(shape.eager_buffers)
        self._apply = jax.jit(self.stages.apply)
        if not shape.is_eager:
            self._trace(state, first)
        changes = jax.tree.structure(state).unflatten(self.changes_by_hook).layer_state
        self._written_by_loss = {i for i, change in enumerate(changes) if change is not Change.NONE}

    def _trace(self, state: TrainState, first: MicroBatch) -> None:
        """Finds out what a step records, and what it does to each array."""
        context = self._context
        trace = jax.make_jaxpr(self.stages.propose, return_shape=True)
        proposing, proposal = trace(state, context, first)
        self._learn_layout(proposal)
        lineage = Lineage()
        positions = range(len(self.changes_by_hook))
        self.changes_by_hook = [lineage.change(opened(proposing), i) for i in positions]

        def whole_step(state: TrainState, micro_batch: MicroBatch) -> TrainState:
            proposal = self.stages.propose(state, context, micro_batch)
            state = self._apply(proposal, squared_norm(proposal.gradients))
            return self._finished(state, context, first.step, journaled=())[0]

        self.program = jax.make_jaxpr(whole_step)(state, first)

    def _learn_layout(self, proposal: Proposal) -> None:
        outcomes = self._outcomes(self._state, norm=jnp.zeros(()))
        self.layout = RecordLayout.of(
            ("loss", *proposal.terms), proposal.statistics, list(outcomes)
        )
        self.is_weighted = proposal.weight is not None

    @property
    def has_after_update(self) -> bool:
        return self._after_update is not None

    def empty_table(self) -> Table | None:
        """`None` for an eager step, which makes its table when it knows the columns."""
        if self.shape.is_eager:
            return None
        return self.layout.empty(self.shape.capacity)

    def step_at(self, i: Int32[Array, ""]) -> Int32[Array, ""]:
        """The step, from 1, that micro-batch `i` of the block belongs to."""
        return lax.div(self.control.position + i, jnp.int32(self.shape.accum)) + 1

    def end_of(self, step: Int32[Array, ""]) -> Int32[Array, ""]:
        """The micro-batch after the last of that step. It may lie outside the block."""
        return step * self.shape.accum - self.control.position

    def attempt(
        self, carry: Carry, table: Table | None, i: Int32[Array, ""], journaled: Sequence[int] = ()
    ) -> Attempt:
        """The step that micro-batch `i` belongs to, from there on."""
        state, context = self._scheduled(carry.state, i)
        journals: dict[int, Journal] = {}
        if carry.pending is None:
            micro_batch = self._micro_batch(i, follows_refusal=carry.streak > 0)
            inputs = (state, context, micro_batch)
            proposal, journals = _journaling(self.stages.propose, inputs, journaled)
            table = self._with_losses(table, i, proposal)
            pending = None
            end = i + 1
            is_complete = jnp.bool_(True)
        else:
            step = self.step_at(i)
            end = jnp.minimum(self.control.size, self.end_of(step))
            is_first = i == self.end_of(step - 1)
            pending = carry.pending.restarted(state, is_first, self._written_by_loss)
            pending, table = self._accumulated(state, context, pending, table, i, end)
            proposal = pending.as_proposal(state, self._written_by_loss)
            is_complete = end == self.end_of(step)
        squared = squared_norm(proposal.gradients)
        norm, is_finite = magnitude(proposal.gradients, squared)
        if self.shape.rule.optimizers.handle_nonfinite_gradients:
            is_finite = jnp.bool_(True)  # The guard still checks what the update writes.
        is_finite &= jnp.isfinite(proposal.loss)
        if proposal.gradient_norm is not None:
            norm = proposal.gradient_norm
        return Attempt(
            proposal, squared, norm, is_finite, is_complete, end, pending, context, table, journals
        )

    def updated(self, attempt: Attempt) -> TrainState:
        """The state after the optimizer's update."""
        return self._apply(attempt.proposal, attempt.squared_norm)

    def applied(self, attempt: Attempt) -> TrainState:
        """The state after the whole step."""
        return self.applied_with_journals(attempt, journaled=())[0]

    def applied_with_journals(
        self, attempt: Attempt, journaled: Sequence[int]
    ) -> tuple[TrainState, dict[int, Journal]]:
        """The same, with what `after_update` wrote into these leaves of the state."""
        leaves, structure = jax.tree.flatten(self.updated(attempt))
        if journaled and self.has_after_update:
            # The verdict and the record come after all that the loss reads.
            is_done = attempt.is_finite & (row_of(attempt.table, attempt.end - 1)[0] != 0)
            for i in journaled:
                leaves[i] = fenced(leaves[i], after=is_done)
        step = self.step_at(attempt.end - 1)
        return self._finished(structure.unflatten(leaves), attempt.context, step, journaled)

    def with_outcome(self, attempt: Attempt, streak: Array, state: TrainState) -> Table:
        """The attempt's table, with the streak after it and the rates that `state` applied."""
        outcomes = self._outcomes(state, attempt.norm)
        return self.layout.with_outcome(attempt.table, attempt.end - 1, streak, outcomes)

    def _outcomes(self, state: TrainState, norm: Float[Array, ""]) -> dict[str, Array]:
        rates = self.shape.rule.optimizers.rates(state.optimizer)
        if self.shape.rule.takes_gradient:
            return {"grad_norm": norm, **rates}
        return rates

    def _finished(
        self, state: TrainState, context: Context, step: Int32[Array, ""], journaled: Sequence[int]
    ) -> tuple[TrainState, dict[int, Journal]]:
        """What follows the update: `after_update`, and then the average."""
        journals = {}
        if self._after_update is not None:
            key = None
            if self._after_update_keys is not None:
                key = row_of(self._after_update_keys, step - self.step_at(jnp.int32(0)))
            inputs = (state, context, key, step)
            state, journals = _journaling(self._after_update, inputs, journaled)
        if state.ema_weight:
            rate = row_of(self._schedules.ema_rates, step - self.control.first_step)
            state = self._averaged(state, rate)
        return state, journals

    def _with_average(self, state: TrainState, rate: Float[Array, ""]) -> TrainState:
        rule = self.shape.rule
        return rule.task.average.updated(state, rule.optimizers.prescribed_params(state), rate)

    def _accumulated(
        self,
        state: TrainState,
        context: Context,
        pending: Pending,
        table: Table | None,
        start: Int32[Array, ""],
        end: Int32[Array, ""],
    ) -> tuple[Pending, Array]:
        def add_one(i: Array, sums: tuple[Pending, Array]) -> tuple[Pending, Array]:
            pending, table = sums
            passing = pending.laid_over(state, self._written_by_loss)
            micro_batch = self._micro_batch(i, follows_refusal=jnp.bool_(False))
            proposal = self.stages.propose(passing, context, micro_batch)
            pending = pending.merged(proposal, self._weight(proposal), self._written_by_loss)
            return pending, self._with_losses(table, i, proposal)

        return lax.fori_loop(start, end, add_one, (pending, table))

    def _micro_batch(self, i: Int32[Array, ""], follows_refusal: Bool[Array, ""]) -> MicroBatch:
        key = None if self._keys is None else row_of(self._keys, i)
        step = self.step_at(i)
        has_changed = step < self.control.reuse_from
        if self.shape.rule.reuses_gradients:
            # After a refused step, what a search stored is older than the step before.
            has_changed |= follows_refusal | self._is_rescheduled(i)
        return MicroBatch(self._read_batch(i), key, step, has_changed, self.shape.form.rows or 1)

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

    def _with_losses(self, table: Table | None, i: Int32[Array, ""], proposal: Proposal) -> Table:
        if table is None:
            self._learn_layout(proposal)
            table = self.layout.empty(self.shape.capacity)
        losses = {"loss": proposal.loss, **proposal.terms}
        weight = self._weight(proposal)
        return self.layout.with_losses(table, i, weight, losses, proposal.statistics)


def _journaling(
    function: Callable[..., PyTree], inputs: tuple[PyTree, ...], journaled: Sequence[int]
) -> tuple[PyTree, dict[int, Journal]]:
    """Calls a function whose arguments and results both start with the state's leaves."""
    if not journaled:
        return function(*inputs), {}
    program, types = jax.make_jaxpr(function, return_shape=True)(*inputs)
    results, journals = call_with_journals(program, jax.tree.leaves(inputs), journaled)
    return jax.tree.structure(types).unflatten(results), journals
