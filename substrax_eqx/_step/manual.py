"""The step that the user writes, as `train_step`."""

import functools
from collections.abc import Collection, Mapping, Sequence

import optax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from .._compile.zeros import ZeroAnalysis
from .._core.arrays import Skeleton
from .._core.errors import SetupError
from .._core.trees import pick, replaced
from .._experiment.results import Loss, Step
from ..optim import Optimizer
from ..optim._description import OptimizerDescription
from .optimizers import Owner
from .outputs import checked_loss, same_leaves
from .rule import MicroBatch, Proposal, Stages, StepRule, already_applied
from .state import Context, TrainState


class Manual(StepRule):
    """Calls `train_step`, which takes its own gradients and makes its own updates."""

    hook = "train_step"
    takes_gradient = False
    trains_all_params = False

    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        # The gradients are inside the hook, so each optimizer names those that it is given.
        naming = self.optimizers.changed(self._naming_gradients)
        propose = self.task.around_hooks(functools.partial(self._propose, naming))
        zeros = ZeroAnalysis(propose.trace(state, context, micro_batch).jaxpr).names
        buffers = {i for i in range(len(state.params)) if _gradient_name(i) in zeros}
        if buffers:
            return self.stages_sparing(buffers)
        return Stages(propose, already_applied, buffers)

    def stages_sparing(self, buffers: Collection[int]) -> Stages:
        propose = functools.partial(self._propose, self.optimizers.sparing(buffers))
        return Stages(self.task.around_hooks(propose), already_applied, buffers)

    def _naming_gradients(self, owner: Owner, optimizer: OptimizerDescription) -> Optimizer:
        return optimizer.wrapped(functools.partial(_naming, self.optimizers.places[owner]))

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
        result = Loss(step.loss, terms=step.terms, metrics=step.metrics, state=step.state)
        loss = checked_loss(result, self.hook)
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
        return self._proposal(loss, state._replace(params=params, optimizer=stepped), micro_batch)


def _naming(
    places: Mapping[int, int], inner: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        named = {
            i: checkpoint_name(gradient, _gradient_name(places[i]))
            for i, gradient in pick(updates, places).items()
        }
        return inner.update(replaced(updates, named), state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _gradient_name(position: int) -> str:
    return f"substrax_gradient_{position}"


def _any_replaced(new: Sequence[Array], old: Sequence[Array]) -> bool:
    return any(after is not before for after, before in zip(new, old, strict=True))
