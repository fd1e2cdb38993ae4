"""One update of a transformation that evaluates the loss itself, such as `optax.lbfgs`."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._core.trees import is_weak, replaced
from ._demands import loss_arguments
from ._optimizer import Model, Optimizer
from ._state import LINE_SEARCHES, SwitchState, by_position, nodes


class _Evaluation(NamedTuple):
    """The loss and its gradient at one point."""

    value: Float[Array, ""]
    gradients: PyTree


def update_with_line_search(
    model: Model,
    optimizer: Optimizer,
    loss_fn: Callable[[Model], ArrayLike],
    *,
    objective_changed: Bool[ArrayLike, ""],
) -> tuple[Model, Optimizer, Float[Array, ""]]:
    """Updates the model with an optimizer that calls the loss itself.

    It supplies what optax asks for: `value`, `grad` and `value_fn` for a line search, `obj_fn` for
    Sophia, and `grad_fn` for SAM in opaque mode.

    Args:
        model: The model that the optimizer was built on, or a later one.
        optimizer: Its optimizer.
        loss_fn: From a model to its loss.
        objective_changed: A traced flag, true for a new batch or for parameters moved outside the
            search. When false, the value and gradient that the search stored are reused.

    Returns:
        The model, the optimizer, and the loss before the update.

    Raises:
        ValueError: The trained leaves differ in precision, or the state is weakly typed.

    Example:
        ```python
        optimizer = Optimizer(model, with_strong_state_types(optax.lbfgs()))
        model, optimizer, value = update_with_line_search(
            model, optimizer, loss, objective_changed=False
        )
        ```
    """
    trained: PyTree
    trained, rest = optimizer.partition(model)
    _check_types(trained, optimizer)
    params = optimizer.params(model)
    real_dtype = jnp.finfo(jax.tree.leaves(params)[0].dtype).dtype

    @jax.jit  # The search evaluates it in several places; this traces it once.
    def loss_at(params: PyTree) -> Float[Array, ""]:
        candidate = eqx.combine(optax.tree.cast_like(params, trained), rest)
        return jnp.asarray(loss_fn(candidate), real_dtype)

    def loss_at_part(part: PyTree) -> Float[Array, ""]:
        """A rule that trains one group passes that group's leaves alone."""
        return loss_at(replaced(params, by_position(part, optimizer.blueprint.structure)))

    # An infinite value is also how optax marks a search that has stored nothing yet.
    nothing = _Evaluation(jnp.asarray(jnp.inf, real_dtype), optax.tree.zeros_like(params))
    stored = _stored(optimizer.opt_state, nothing)
    value, gradients = jax.lax.cond(
        jnp.logical_or(objective_changed, ~jnp.isfinite(stored.value)),
        lambda: _Evaluation(*jax.value_and_grad(loss_at)(params)),
        lambda: stored,
    )
    extra = loss_arguments(optimizer.opt_state, value, gradients, loss_at_part)
    model, optimizer = optimizer.update(model, gradients, **extra)
    return model, optimizer, value


def _check_types(trained: PyTree, optimizer: Optimizer) -> None:
    dtypes = {str(jnp.finfo(leaf.dtype).dtype) for leaf in jax.tree.leaves(trained)}
    if len(dtypes) > 1:
        raise ValueError(f"A line search needs parameters of one dtype, not {sorted(dtypes)}.")
    if any(map(is_weak, jax.tree.leaves(optimizer.opt_state))):
        raise ValueError(
            "The optimizer's state is weakly typed, so its step would compile twice. "
            "Wrap the transformation in with_strong_state_types."
        )


def _stored(state: optax.OptState, nothing: _Evaluation) -> PyTree:
    """The evaluation that the search making the next update holds, or else `nothing`."""
    for node in nodes(state, SwitchState, *LINE_SEARCHES):
        if isinstance(node, SwitchState):
            first = _stored(node.first, nothing)
            second = _stored(node.second, nothing)
            return optax.tree.where(node.remaining > 0, first, second)
        if node.grad is not None:
            return optax.tree.cast_like(_Evaluation(jnp.asarray(node.value), node.grad), nothing)
    return nothing
