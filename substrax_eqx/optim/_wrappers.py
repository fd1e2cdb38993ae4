"""Wrappers around any optax transformation."""

import numbers

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from .._core.trees import strongly_typed
from ._demands import accepted_arguments, loss_arguments, with_extra_arguments
from ._state import SwitchState, holds, injected_paths


def with_strong_state_types(
    transformation: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """The same transformation, whose first state has the types of all later ones.

    A step then compiles once, and can run in a `scan`. Without this, `optax.lbfgs` starts with
    weakly typed leaves, and `optax.monitor` without its measurements, which here start at zero.

    Args:
        transformation: Any optax transformation.

    Returns:
        A transformation that makes the same updates.
    """
    inner = with_extra_arguments(transformation)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        updates, state = inner.update(updates, state, params, **extra)
        return updates, strongly_typed(state)

    return optax.GradientTransformationExtraArgs(lambda params: _first_state(inner, params), update)


def _first_state(transformation: optax.GradientTransformationExtraArgs, params: PyTree) -> PyTree:
    state = strongly_typed(transformation.init(params))
    if not holds(state, optax.MonitorState):
        return state

    def next_state(state: optax.OptState, params: PyTree) -> optax.OptState:
        loss = jnp.zeros(())  # Only types matter here.
        extra = accepted_arguments(state, loss_arguments(state, loss, params, lambda _: loss))
        return transformation.update(params, state, params, **extra)[1]

    known = dict(jax.tree.leaves_with_path(state))

    def known_or_zero(path: KeyPath, like: jax.ShapeDtypeStruct) -> Array:
        if path in known:
            return known[path]
        return jnp.zeros(like.shape, like.dtype)

    return jax.tree.map_with_path(known_or_zero, jax.eval_shape(next_state, state, params))


def switch_at(
    first: optax.GradientTransformation, second: optax.GradientTransformation, *, step: int
) -> optax.GradientTransformationExtraArgs:
    """One transformation and then another, in one compiled step.

    Args:
        first: Makes the first `step` updates.
        second: Makes the rest. Its state starts from the parameters at the switch.
        step: How many updates `first` makes.

    Returns:
        A transformation that holds the states of both.

    Raises:
        ValueError: `step` is not a whole number above 0.
        TypeError: `first` or `second` is not an optax transformation.

    Example:
        ```python
        solver = switch_at(optax.adam(1e-2), optax.lbfgs(), step=1000)
        ```
    """
    if not isinstance(step, numbers.Integral) or step <= 0:
        raise ValueError(f"switch_at needs a whole step above 0, not {step!r}.")
    for part in (first, second):
        if not isinstance(part, optax.GradientTransformation):
            raise TypeError(
                f"switch_at takes optax transformations, not {type(part).__name__}. "
                "create_transformation(model, config) makes one of a config."
            )
    before = with_strong_state_types(first)
    after = with_strong_state_types(second)

    def init(params: PyTree) -> SwitchState:
        return SwitchState(jnp.asarray(step, jnp.int32), before.init(params), after.init(params))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, SwitchState]:
        def restarted() -> optax.OptState:
            if params is None:
                return _with_injected_values(after.init(updates), state.second)
            return _with_injected_values(after.init(params), state.second)

        def update_first() -> tuple[PyTree, SwitchState]:
            steps, inner = before.update(updates, state.first, params, **extra)
            return optax.tree.cast_like(steps, updates), state._replace(first=inner)

        def update_second() -> tuple[PyTree, SwitchState]:
            inner = jax.lax.cond(state.remaining == 0, restarted, lambda: state.second)
            steps, inner = after.update(updates, inner, params, **extra)
            return optax.tree.cast_like(steps, updates), state._replace(second=inner)

        steps, stepped = jax.lax.cond(state.remaining > 0, update_first, update_second)
        return steps, stepped._replace(remaining=jnp.maximum(state.remaining - 1, -1))

    return optax.GradientTransformationExtraArgs(init, update)


def _with_injected_values(fresh: optax.OptState, old: optax.OptState) -> optax.OptState:
    """A restart keeps injected values: a schedule may have written them for this very update."""
    injected = injected_paths(old)

    def chosen(path: KeyPath, fresh_leaf: Array, old_leaf: Array) -> Array:
        if path in injected:
            return old_leaf
        return fresh_leaf

    return jax.tree.map_with_path(chosen, fresh, old)
