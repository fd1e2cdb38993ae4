"""The usual step: the gradient of `loss`, then one update."""

import functools
import itertools
from collections.abc import Collection
from typing import ClassVar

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
    scales_gradients: ClassVar[bool] = False
    """Whether `propose` may compute with the gradients after it has taken them."""

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        propose = self.task.around_hooks(self.propose)
        traced = propose.trace(state, context, micro_batch)
        zeros = ZeroAnalysis(traced.jaxpr, through_products=self.scales_gradients)
        is_zero = jax.tree.structure(traced.out_info).unflatten(zeros.results).gradients
        buffers = set(itertools.compress(self.trained, is_zero))
        return self.stages_sparing(buffers)._replace(propose=propose)

    def stages_sparing(self, buffers: Collection[int]) -> Stages:
        apply = functools.partial(self._apply, self.optimizers.sparing(buffers))
        return Stages(self.task.around_hooks(self.propose), apply, buffers)

    def propose(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Proposal:
        """Traced: the loss on one micro-batch, and its gradient."""
        gradient = jax.grad(self._loss, has_aux=True)
        trained = [state.params[i] for i in self.trained]
        gradients, proposal = gradient(trained, state, context, micro_batch)
        return proposal._replace(gradients=list(map(widened, gradients)))

    def _apply(
        self, optimizers: Skeleton, proposal: Proposal, squared_norm: Float[Array, ""]
    ) -> TrainState:
        state = proposal.state
        optimizer = OptimizerDescription(optimizers.fill(state.optimizer))
        empty = self.task.model.fill([None] * len(self.task.model.holes))
        positions = optimizer.trained
        trained = [state.params[i] for i in self.trained]
        params = only(empty, dict(zip(positions, trained, strict=True)))
        gradients = only(empty, dict(zip(positions, proposal.gradients, strict=True)))
        params, stepped = optimizer.update(params, gradients, proposal.loss, squared_norm)
        return state._replace(
            params=self.with_trained(state, jax.tree.leaves(params)),
            optimizer=jax.tree.leaves(stepped),
        )
