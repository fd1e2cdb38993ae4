"""Wrappers around any optax transformation."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, GetAttrKey, KeyPath
from jaxtyping import Array, Int32, PyTree

from .._core.trees import strongly_typed

INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def injected_paths(state: Any, prefix: KeyPath = ()) -> dict[KeyPath, bool]:
    """The path of each value that `optax.inject_hyperparams` holds, and if optax schedules it."""
    paths = {}
    for path, node in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, INJECTED)):
        if isinstance(node, INJECTED):
            scheduled = getattr(node, "hyperparams_states", ())
            for name in node.hyperparams:
                paths[*prefix, *path, GetAttrKey("hyperparams"), DictKey(name)] = name in scheduled
            paths |= injected_paths(node.inner_state, (*prefix, *path, GetAttrKey("inner_state")))
    return paths


def with_strong_state_types(
    transformation: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """The same transformation with no weakly typed leaf in its state, so a step compiles once."""
    inner = optax.with_extra_args_support(transformation)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        updates, state = inner.update(updates, state, params, **extra)
        return updates, strongly_typed(state)

    return optax.GradientTransformationExtraArgs(
        lambda params: strongly_typed(inner.init(params)), update
    )


class SwitchState(NamedTuple):
    remaining: Int32[Array, ""]  # Updates left to `first`; -1 once `second` has made one.
    first: optax.OptState
    second: optax.OptState


def switch_at(
    first: optax.GradientTransformation, second: optax.GradientTransformation, *, step: int
) -> optax.GradientTransformationExtraArgs:
    """`first` for `step` updates, then `second`, started from the parameters at the switch."""
    if not isinstance(step, numbers.Integral) or step <= 0:
        raise ValueError(f"switch_at needs a whole step above 0, not {step!r}.")
    for part in (first, second):
        if not isinstance(part, optax.GradientTransformation):
            raise TypeError(
                f"switch_at takes optax transformations, not {type(part).__name__}. "
                "create_transformation(model, config) makes one of a config."
            )
    before, after = with_strong_state_types(first), with_strong_state_types(second)

    def init(params: PyTree) -> SwitchState:
        return SwitchState(jnp.asarray(step, jnp.int32), before.init(params), after.init(params))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        def restarted() -> optax.OptState:
            # Injected values are kept: a schedule may have written them for this very update.
            kept = injected_paths(state.second)
            return jax.tree.map_with_path(
                lambda path, fresh, old: old if path in kept else fresh,
                after.init(updates if params is None else params),
                state.second,
            )

        def update_first() -> Any:
            steps, inner = before.update(updates, state.first, params, **extra)
            return optax.tree.cast_like(steps, updates), inner, state.second

        def update_second() -> Any:
            inner = jax.lax.cond(state.remaining == 0, restarted, lambda: state.second)
            steps, inner = after.update(updates, inner, params, **extra)
            return optax.tree.cast_like(steps, updates), state.first, inner

        steps, *states = jax.lax.cond(state.remaining > 0, update_first, update_second)
        return steps, SwitchState(jnp.maximum(state.remaining - 1, -1), *states)

    return optax.GradientTransformationExtraArgs(init, update)
