"""The step of an optimizer that evaluates the loss itself, such as L-BFGS."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

from .._compile.zeros import ZeroAnalysis
from .._core.arrays import Skeleton
from ..optim import update_with_line_search
from ..optim._description import OptimizerDescription
from .rule import MicroBatch, Proposal, Stages, StepRule, already_applied
from .state import Context, TrainState


class LineSearch(StepRule):
    """Hands `loss` to the optimizer, which searches along a line and so updates by itself."""

    reuses_gradients = True

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        loss = jax.jit(self._loss)  # The search evaluates it in several places, with one trace.
        gradient = jax.make_jaxpr(jax.grad(lambda *inputs: loss(*inputs)[0]))
        is_zero = ZeroAnalysis(gradient(state.params, state, context, micro_batch)).results
        buffers = {i for i, flag in enumerate(is_zero) if flag}
        propose = functools.partial(self._propose, loss, self.optimizers.sparing(buffers))
        return Stages(self.task.around_hooks(propose), already_applied, buffers)

    def _propose(
        self,
        loss: Callable[[list[Array], TrainState, Context, MicroBatch], tuple[Array, Proposal]],
        optimizers: Skeleton,
        state: TrainState,
        context: Context,
        micro_batch: MicroBatch,
    ) -> Proposal:
        def params_of(model: PyTree) -> list[Array]:
            return self.task.model.take(model)[: len(state.params)]

        optimizer = optimizers.fill(state.optimizer)
        is_stale = (
            micro_batch.objective_changed | OptimizerDescription(optimizer).moves_after_search
        )
        model, optimizer, value = update_with_line_search(
            self.task.model.fill([*state.params, *context.frozen]),
            optimizer,
            lambda model: loss(params_of(model), state, context, micro_batch)[0],
            objective_changed=is_stale,
        )
        # XLA drops this evaluation where the loss has neither terms nor layer state.
        _, proposal = loss(state.params, state, context, micro_batch)
        moved = proposal.state._replace(
            params=params_of(model), optimizer=jax.tree.leaves(optimizer)
        )
        return proposal._replace(state=moved, loss=value, weight=None)
