"""The step that the user writes, as `train_step`."""

import functools
from collections.abc import Sequence

import optax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from .._arrays import Skeleton
from .._errors import SetupError
from .._experiment.results import Loss, Step
from ..optim._leaves import pick, replaced
from .outputs import checked_loss, same_leaves
from .rule import MicroBatch, Owner, Proposal, Stages, StepRule, already_applied
from .state import Context, TrainState
from .zeros import ZeroAnalysis


class Manual(StepRule):
    """Calls `train_step`, which takes its own gradients and makes its own updates."""

    hook = "train_step"

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        # The gradients are inside the hook, so each optimizer names those that it is given.
        naming = self._wrapped(self._naming_gradients)
        propose = self.task.around_hooks(functools.partial(self._propose, naming))
        zeros = ZeroAnalysis(propose.trace(state, context, micro_batch).jaxpr).names
        buffers = {i for i in range(len(state.params)) if _gradient_name(i) in zeros}
        if buffers:
            propose = self.task.around_hooks(
                functools.partial(self._propose, self._sparing(buffers))
            )
        return Stages(propose, already_applied, buffers)

    def _naming_gradients(
        self, owner: Owner, transformation: optax.GradientTransformationExtraArgs
    ) -> optax.GradientTransformationExtraArgs:
        places = self.trained[owner]

        def update(
            gradients: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
        ) -> tuple[PyTree, optax.OptState]:
            named = {
                i: checkpoint_name(gradient, _gradient_name(places[i]))
                for i, gradient in pick(gradients, places).items()
            }
            return transformation.update(replaced(gradients, named), state, params, **extra)

        return optax.GradientTransformationExtraArgs(transformation.init, update)

    def _propose(
        self, optimizers: Skeleton, state: TrainState, context: Context, micro_batch: MicroBatch
    ) -> Proposal:
        model = self.task.model.fill(state.params)
        step = self._call_hook(state, context, micro_batch, model, optimizers.fill(state.optimizer))
        if not isinstance(step, Step):
            raise SetupError(
                "train_step() must return sx.Step(model, optimizers, loss), not a "
                f"{type(step).__name__}."
            )
        loss = checked_loss(Loss(step.loss, terms=step.terms, state=step.state), self.hook)
        returned = "that train_step() returned"
        params = same_leaves(self.task.model, step.model, state.params, f"The model {returned}")
        stepped = same_leaves(optimizers, step.optimizers, state.optimizer, f"The dict {returned}")

        has_moved = _any_replaced(self.task.model.take(step.model), state.params)
        has_stepped = _any_replaced(optimizers.take(step.optimizers), state.optimizer)
        if stepped and has_moved != has_stepped:
            raise SetupError(
                f"train_step() returned the {'optimizers' if has_moved else 'model'} that it was "
                "given. Optimizer.update changes nothing in place: return both of its results."
            )
        return self._proposal(loss, state._replace(params=params, optimizer=stepped))


def _gradient_name(position: int) -> str:
    return f"substrax_gradient_{position}"


def _any_replaced(new: Sequence[Array], old: Sequence[Array]) -> bool:
    return any(after is not before for after, before in zip(new, old, strict=True))
