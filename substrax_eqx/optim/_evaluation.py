"""Optimizers that take gradients at one set of weights, and are to be evaluated at another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree
from optax.contrib import ScheduleFreeState

from ._buffers import is_absent
from ._state import nodes
from ._wrappers import SwitchState


class SlowWeights(NamedTuple):
    """The state of a transformation that holds `optax.lookahead`, with the slow weights."""

    inner: optax.OptState
    slow: PyTree


def keeping_slow_weights(
    transformation: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Lets `optax.lookahead`, which wants a pair of models, update a plain one.

    The model holds the fast weights and the state the slow ones. Any other transformation keeps
    its own state and updates.
    """
    inner = optax.with_extra_args_support(transformation)

    def init(params: PyTree) -> optax.OptState:
        state = inner.init(params)
        found = nodes(state, SlowWeights, optax.LookaheadState)
        if any(isinstance(node, optax.LookaheadState) for _, node in found):
            return SlowWeights(state, jax.tree.map(jnp.copy, params))
        return state

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        if not isinstance(state, SlowWeights):
            return inner.update(updates, state, params, **extra)
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        steps: PyTree
        steps, new_state = inner.update(updates, state.inner, both, **extra)
        return steps.fast, SlowWeights(new_state, optax.apply_updates(state.slow, steps.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def prescribes_weights(state: optax.OptState) -> bool:
    """Whether `prescribed_weights` has anything to give for this state."""
    return any(nodes(state, SlowWeights, ScheduleFreeState))


def prescribed_weights(state: optax.OptState, params: dict[int, Array]) -> dict[int, Array]:
    """The weights to evaluate, by position, given those that are trained."""
    weights = dict(params)
    for _, node in nodes(state, SwitchState, SlowWeights, ScheduleFreeState):
        if isinstance(node, SwitchState):
            weights = _of_running_branch(node, weights)
        elif isinstance(node, SlowWeights):
            weights |= _by_position(node.slow)
        else:
            for i, z in _by_position(node.z).items():
                weights[i] = _schedule_free_average(node.b1, params[i], z)
    return weights


def _of_running_branch(state: SwitchState, params: dict[int, Array]) -> dict[int, Array]:
    first = prescribed_weights(state.first, params)
    second = prescribed_weights(state.second, params)
    return {i: jnp.where(state.remaining >= 0, first[i], second[i]) for i in params}


def _by_position(tree: PyTree) -> dict[int, Array]:
    leaves = jax.tree.leaves(tree, is_leaf=is_absent)
    return {i: leaf for i, leaf in enumerate(leaves) if not is_absent(leaf)}


@jax.jit
def _schedule_free_average(b1: Array, trained: Array, z: Array) -> Array:
    state = ScheduleFreeState(**dict.fromkeys(ScheduleFreeState._fields, b1) | {"z": z})
    average: PyTree = optax.contrib.schedule_free_eval_params(state, trained)
    # A weight that has not moved keeps its bits, which the formula would round.
    return jnp.where(trained == z, trained, average.astype(trained.dtype))
