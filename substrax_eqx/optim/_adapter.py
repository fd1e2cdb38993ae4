"""One way to call every optax transformation: on plain parameters, with any keywords."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._core.muting import muted
from ._demands import accepted_arguments, with_extra_arguments
from ._state import nodes


class SlowWeights(NamedTuple):
    """The state of a transformation that holds `optax.lookahead`, with the slow weights."""

    inner: optax.OptState
    slow: PyTree


def adapted(
    transformation: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """The transformation, with the two of optax's that are called differently brought in line.

    `optax.lookahead` wants a pair of models. Here the model holds the fast weights, and the state
    the slow ones. SAM is spared the keywords that it does not know. Any other transformation keeps
    its own state and updates.
    """
    inner = with_extra_arguments(transformation)

    def init(params: PyTree) -> optax.OptState:
        # Lookahead warns that it takes plain parameters for the fast ones, which here they are.
        # It cannot be given a pair instead: whatever comes before it in a chain needs plain ones.
        with muted("absl", "has no attribute `fast`"):
            state = inner.init(params)
        # A lookahead inside `SlowWeights` is adapted already.
        outermost = nodes(state, SlowWeights, optax.LookaheadState)
        if any(isinstance(node, optax.LookaheadState) for node in outermost):
            return SlowWeights(state, jax.tree.map(jnp.copy, params))
        return state

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        extra = accepted_arguments(state, extra)
        if not isinstance(state, SlowWeights):
            return inner.update(updates, state, params, **extra)
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        steps: PyTree
        steps, new_state = inner.update(updates, state.inner, both, **extra)
        return steps.fast, SlowWeights(new_state, optax.apply_updates(state.slow, steps.slow))

    return optax.GradientTransformationExtraArgs(init, update)
