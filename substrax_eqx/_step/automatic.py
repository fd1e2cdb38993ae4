"""The usual step: the gradient of `loss`, then one update."""

import functools

import jax
from jaxtyping import Array, Float

from .._compile.zeros import ZeroAnalysis
from .._core.arrays import Skeleton
from .._core.trees import only, widened
from ..optim._description import OptimizerDescription
from .rule import MicroBatch, Proposal, Stages, StepRule
from .state import Context, TrainState


class Automatic(StepRule):
    """Differentiates `loss`. The gradient can be accumulated and checked before it is applied."""

    has_gradients = True

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        propose = self.task.around_hooks(self.propose)
        traced = propose.trace(state, context, micro_batch)
        is_zero = jax.tree.structure(traced.out_info).unflatten(ZeroAnalysis(traced.jaxpr).results)
        buffers = {i for i, flag in enumerate(is_zero.gradients) if flag}
        return Stages(
            propose, functools.partial(self._apply, self.optimizers.sparing(buffers)), buffers
        )

    def propose(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Proposal:
        """Traced: the loss on one micro-batch, and its gradient."""
        gradient = jax.grad(self._loss, has_aux=True)
        gradients, proposal = gradient(state.params, state, context, micro_batch)
        return proposal._replace(gradients=list(map(widened, gradients)))

    def _apply(
        self, optimizers: Skeleton, proposal: Proposal, squared_norm: Float[Array, ""]
    ) -> TrainState:
        state = proposal.state
        optimizer = OptimizerDescription(optimizers.fill(state.optimizer))
        empty = self.task.model.fill([None] * len(self.task.model.holes))
        positions = optimizer.trained
        params = only(empty, dict(zip(positions, state.params, strict=True)))
        gradients = only(empty, dict(zip(positions, proposal.gradients, strict=True)))
        params, stepped = optimizer.update(params, gradients, proposal.loss, squared_norm)
        return state._replace(params=jax.tree.leaves(params), optimizer=jax.tree.leaves(stepped))
