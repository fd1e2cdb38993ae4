"""The step of an optimizer that evaluates the loss itself, such as L-BFGS."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import optax
from jaxtyping import Array, PyTree

from .._compile.zeros import ZeroAnalysis
from .._core.arrays import Skeleton
from .._core.trees import squared_norm
from .._experiment.hooks import defines
from ..optim import update_with_line_search
from ..optim._description import OptimizerDescription
from .finite import magnitude
from .rule import MicroBatch, Proposal, Stages, StepRule, already_applied
from .state import Context, TrainState

_Loss: TypeAlias = Callable[[list[Array], TrainState, Context, MicroBatch], tuple[Array, Proposal]]


class LineSearch(StepRule):
    """Hands `loss` to the optimizer, which searches along a line and so updates by itself."""

    reuses_gradients = True

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        loss = jax.jit(self._loss)  # The search evaluates it in several places, with one trace.
        gradient = jax.make_jaxpr(jax.grad(lambda *inputs: loss(*inputs)[0]))
        trained = [state.params[i] for i in self.trained]
        is_zero = ZeroAnalysis(gradient(trained, state, context, micro_batch)).results
        return self._stages(loss, set(itertools.compress(self.trained, is_zero)))

    def stages_sparing(self, buffers: Collection[int]) -> Stages:
        return self._stages(self._loss, buffers)

    def _stages(self, loss: _Loss, buffers: Collection[int]) -> Stages:
        propose = functools.partial(self._propose, loss, self.optimizers.sparing(buffers))
        return Stages(self.task.around_hooks(propose), already_applied, buffers)

    def _propose(
        self,
        loss: _Loss,
        optimizers: Skeleton,
        state: TrainState,
        context: Context,
        micro_batch: MicroBatch,
    ) -> Proposal:
        def trained_in(model: PyTree) -> list[Array]:
            arrays = self.task.model.take(model)
            return [arrays[i] for i in self.trained]

        optimizer = optimizers.fill(state.optimizer)
        is_stale = (
            micro_batch.objective_changed | OptimizerDescription(optimizer).moves_after_search
        )
        is_stale |= defines(self.task.experiment, "after_update")
        start = self.task.model.fill([*state.params, *context.frozen])
        gradients: list[Array] = []
        optimizer = OptimizerDescription(optimizer).wrapped(functools.partial(_noting, gradients))
        model, optimizer, value = update_with_line_search(
            start,
            optimizer,
            lambda model: loss(trained_in(model), state, context, micro_batch)[0],
            objective_changed=is_stale,
        )
        # XLA drops this evaluation where the loss has neither terms nor layer state.
        _, proposal = loss(trained_in(start), state, context, micro_batch)
        moved = proposal.state._replace(
            params=self.with_trained(state, trained_in(model)), optimizer=jax.tree.leaves(optimizer)
        )
        norm = magnitude(gradients, squared_norm(gradients)).norm
        return proposal._replace(state=moved, loss=value, weight=None, gradient_norm=norm)


def _noting(
    gradients: list[Array], inner: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    """The transformation, which also puts the gradient that it is given into the list."""

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        gradients[:] = jax.tree.leaves(updates)
        return inner.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)
