"""One update of a transformation that searches along a line, such as `optax.lbfgs`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._core.trees import is_weak
from ._optimizer import Model, Optimizer, steepest
from ._state import LINE_SEARCHES, nodes
from ._wrappers import SwitchState


def _stored(state: optax.OptState, nothing: Any) -> Any:
    """The value and gradient that the search making the next update holds, or `nothing`."""
    for _, node in nodes(state, SwitchState, *LINE_SEARCHES):
        if isinstance(node, SwitchState):
            first, second = _stored(node.first, nothing), _stored(node.second, nothing)
            return optax.tree.where(node.remaining > 0, first, second)
        if node.grad is not None:
            return optax.tree.cast_like((node.value, node.grad), nothing)
    return nothing


def update_with_line_search(
    model: Model,
    optimizer: Optimizer,
    loss_fn: Callable[[Model], ArrayLike],
    *,
    objective_changed: Bool[ArrayLike, ""],
) -> tuple[Model, Optimizer, Float[Array, ""]]:
    """Updates the model, supplying optax's `value`, `grad` and `value_fn` from `loss_fn(model)`.

    Args:
        objective_changed: A traced flag, true for a new batch or for parameters moved outside the
            search. When false, the value and gradient that the search stored are reused.

    Returns:
        The model, the optimizer, and the loss before the update.
    """
    trained: PyTree
    trained, rest = optimizer.partition(model)
    dtypes = {str(jnp.finfo(leaf.dtype).dtype) for leaf in jax.tree.leaves(trained)}
    if len(dtypes) > 1:
        raise ValueError(f"A line search needs parameters of one dtype, not {sorted(dtypes)}.")
    if any(map(is_weak, jax.tree.leaves(optimizer.opt_state))):
        raise ValueError(
            "The optimizer's state is weakly typed, so its step would compile twice. "
            "Wrap the transformation in with_strong_state_types."
        )
    params = optimizer.params(model)
    dtype = jnp.finfo(jax.tree.leaves(params)[0].dtype).dtype

    @jax.jit  # The search evaluates it in several places; this traces it once.
    def value_fn(params: PyTree) -> Float[Array, ""]:
        return jnp.asarray(loss_fn(eqx.combine(optax.tree.cast_like(params, trained), rest)), dtype)

    nothing = jnp.asarray(jnp.inf, dtype), optax.tree.zeros_like(params)
    stored = _stored(optimizer.opt_state, nothing)
    value, grads = jax.lax.cond(
        jnp.logical_or(objective_changed, ~jnp.isfinite(stored[0])),
        lambda: jax.value_and_grad(value_fn)(params),
        lambda: stored,
    )
    model, optimizer = optimizer.update(
        model, grads, value=value, grad=jax.tree.map(steepest, grads), value_fn=value_fn
    )
    return model, optimizer, value
