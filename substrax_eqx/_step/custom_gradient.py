"""The step whose gradient the user gives, as `loss_and_gradient`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.errors import SetupError
from .._core.trees import is_none, widened
from .._experiment.gradient import training_only
from .automatic import Automatic
from .outputs import checked_loss
from .rule import MicroBatch, Proposal
from .state import Context, TrainState


class CustomGradient(Automatic):
    """As the usual step, which accumulates, checks and applies whatever the hook returns."""

    hook = "loss_and_gradient"
    scales_gradients = True

    def propose(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Proposal:
        skeleton = self.task.model
        model = self.task.for_hooks(skeleton.fill([*state.params, *context.frozen]))
        with training_only(skeleton.structure, {skeleton.holes[i] for i in self.trained}):
            returned = self._call_hook(state, context, micro_batch, model)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise SetupError(
                "loss_and_gradient() must return (loss, grads), as eqx.filter_value_and_grad "
                f"does, not a {type(returned).__name__}."
            )
        loss, gradients = returned
        proposal = self._proposal(checked_loss(loss, self.hook), state, micro_batch)
        return proposal._replace(gradients=self._of_trained(gradients, state.params))

    def _of_trained(self, gradients: PyTree, params: list[Array]) -> list[Array]:
        """The gradient of each trained leaf. `None` stands for zero."""
        skeleton = self.task.model
        if jax.tree.structure(gradients, is_leaf=is_none) != skeleton.structure:
            raise SetupError(
                "The grads that loss_and_gradient() returned do not have the model's structure. "
                "Return them as eqx.filter_grad does, with None for what has no gradient."
            )
        leaves = skeleton.take(gradients)
        checked = []
        for i in self.trained:
            like = widened(params[i])
            gradient = jnp.zeros_like(like) if leaves[i] is None else jnp.asarray(leaves[i])
            if gradient.shape != like.shape:
                raise SetupError(
                    f"loss_and_gradient() gave {skeleton.names[i]} a gradient of shape "
                    f"{gradient.shape}, not {like.shape}. Average per-example gradients first."
                )
            checked.append(gradient.astype(like.dtype))
        return checked
