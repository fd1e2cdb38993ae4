"""Leaves that an optimizer holds but must not move, although decay or momentum would."""

import sys
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from .._core.trees import leaves_of, replaced
from ._filters import OfType


def non_trainable(model: PyTree) -> set[int]:
    """The positions of the leaves inside a `paramax.NonTrainable`."""
    paramax = sys.modules.get("paramax")  # A model can hold one only after the user imported it.
    if paramax is None:
        return set()
    return OfType(paramax.NonTrainable).select(model)


def is_absent(node: object) -> bool:
    """Whether this stands where a tree shaped like the parameters leaves one of them out."""
    return node is None or isinstance(node, optax.MaskedNode)


def leaving_alone(
    transformation: optax.GradientTransformationExtraArgs,
    positions: Collection[int],
    *,
    unless_reached: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The transformation with no update for these leaves, and no change to their moments.

    The state keeps its structure, so one that was saved without this wrapper still loads.

    Args:
        transformation: The one to wrap.
        positions: Those of the leaves, in the model.
        unless_reached: Update such a leaf after all in a step where its gradient is not zero.
    """
    if not positions:
        return transformation

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        gradients = leaves_of(updates)
        present = [i for i in positions if gradients[i] is not None]
        if unless_reached:
            is_idle = {i: ~jnp.any(gradients[i] != 0) for i in present}
        else:
            is_idle = dict.fromkeys(present, True)
            # Such a gradient must not count toward the norm that clips the others.
            updates = replaced(updates, {i: jnp.zeros_like(gradients[i]) for i in present})

        steps, new_state = transformation.update(updates, state, params, **extra)
        taken = leaves_of(steps)
        # Adding +0.0 would turn a weight of -0.0 into +0.0.
        stopped = {i: jnp.where(is_idle[i], -jnp.zeros_like(taken[i]), taken[i]) for i in present}
        return replaced(steps, stopped), _with_old_moments(new_state, state, updates, is_idle)

    return optax.GradientTransformationExtraArgs(transformation.init, update)


def _with_old_moments(
    new: optax.OptState, old: optax.OptState, gradients: PyTree, is_idle: Mapping[int, ArrayLike]
) -> optax.OptState:
    """The new state, in which each idle leaf has the moments that it had before.

    Moments are the parts of a state that have the structure and shapes of the gradients.
    """
    gradient_leaves, structure = jax.tree.flatten(gradients, is_leaf=is_absent)

    def holds_moments(node: object) -> bool:
        return jax.tree.structure(node, is_leaf=is_absent) == structure

    def restored(new_node: PyTree, old_node: PyTree) -> PyTree:
        if not holds_moments(new_node):
            return new_node
        moments: list[Array] = jax.tree.leaves(new_node, is_leaf=is_absent)
        old_moments = jax.tree.leaves(old_node, is_leaf=is_absent)
        for i, idle in is_idle.items():
            if not is_absent(moments[i]) and jnp.shape(moments[i]) == gradient_leaves[i].shape:
                moments[i] = jnp.where(idle, old_moments[i], moments[i])
        return structure.unflatten(moments)

    return jax.tree.map(restored, new, old, is_leaf=holds_moments)
