"""What some of optax's transformations need beside the gradient of the batch's loss.

A transformation is a pair of closures, which say nothing about themselves. Its state does: each
part has a state of its own type, however deep in chains and wrappers it lies.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree
from optax.contrib import DifferentiallyPrivateAggregateState, HutchinsonState, SAMState

from ._state import has_line_search, holds, nodes


def loss_evaluator(state: optax.OptState) -> str | None:
    """The name of a part that calls the loss itself, as the subject of a sentence, or `None`."""
    if has_line_search(state):
        return "A line search"
    if holds(state, HutchinsonState):
        return "Sophia's estimate of the Hessian"
    if has_opaque_sam(state):
        return "SAM in opaque mode"
    return None


def has_opaque_sam(state: optax.OptState) -> bool:
    """Whether a SAM takes its adversarial steps inside one update. It then caches no weights."""
    return any(sam.cache is None for sam in nodes(state, SAMState))


def handles_nonfinite_gradients(state: optax.OptState) -> bool:
    """Whether a part exists to mend or skip gradients that are not finite."""
    # `MultiSteps` has a `skip_state` only where it was given a `should_skip_update_fn`.
    may_skip = any(jax.tree.leaves(part.skip_state) for part in nodes(state, optax.MultiStepsState))
    return may_skip or holds(state, optax.ZeroNansState, optax.ApplyIfFiniteState)


def steepest(gradient: Array) -> Array:
    """JAX's gradient of a complex parameter is the conjugate of the direction of ascent."""
    if jnp.iscomplexobj(gradient):
        return gradient.conj()
    return gradient


def loss_arguments(
    state: optax.OptState,
    value: Float[Array, ""],
    gradients: PyTree,
    loss_fn: Callable[[PyTree], Float[Array, ""]],
) -> dict[str, object]:
    """The keywords under which the transformation's `update` expects the loss.

    Args:
        state: The transformation's state.
        value: The loss at the present parameters.
        gradients: Its gradient there, as `jax.grad` gives it.
        loss_fn: From parameters to the loss.
    """

    def grad_fn(params: PyTree, adversarial_step: int) -> PyTree:
        return jax.tree.map(steepest, jax.grad(loss_fn)(params))

    arguments = {"value": value, "grad": jax.tree.map(steepest, gradients), "value_fn": loss_fn}
    if holds(state, HutchinsonState):
        arguments["obj_fn"] = loss_fn
    if has_opaque_sam(state):
        arguments["grad_fn"] = grad_fn
    return arguments


def accepted_arguments(state: optax.OptState, extra: dict[str, object]) -> dict[str, object]:
    """Those of these keywords that `update` takes. Only SAM fails on one that it does not use."""
    if holds(state, SAMState):
        return {name: value for name, value in extra.items() if name == "grad_fn"}
    return extra


def check_takes_mean_gradient(state: optax.OptState) -> None:
    """Refuses a transformation that would take a gradient's first axis for the examples.

    Raises:
        ValueError: It wants a gradient for each example.
    """
    if holds(state, DifferentiallyPrivateAggregateState):
        raise ValueError(
            "dpsgd and differentially_private_aggregate need a gradient for each example, and an "
            "optimizer gets one for the batch. Take those gradients with jax.vmap and pass them "
            "through differentially_private_aggregate yourself, in an experiment's "
            "loss_and_gradient(model, batch). Then use optax.sgd as the optimizer."
        )


def with_extra_arguments(
    transformation: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """The transformation, with an `update` that takes any keyword."""
    if isinstance(transformation, optax.MultiSteps):
        # Its own `gradient_transformation()` would keep the keywords from the optimizer inside.
        return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)  # pyright: ignore[reportArgumentType]
    return optax.with_extra_args_support(transformation)
