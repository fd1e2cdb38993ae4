"""Optimizers that take gradients at one set of weights, and are to be evaluated at another."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree
from optax.contrib import SAMState, ScheduleFreeState, SophiaState

from .._core.trees import Structure, is_none, leaves_of
from ._adapter import SlowWeights
from ._state import SwitchState, by_position, holds, nodes


def prescribes_weights(state: optax.OptState) -> bool:
    """Whether `prescribed_weights` has anything to give for this state."""
    caches_weights = any(sam.cache is not None for sam in nodes(state, SAMState))
    return caches_weights or holds(state, SlowWeights, ScheduleFreeState)


def prescribed_weights(
    state: optax.OptState, params: dict[int, Array], structure: Structure
) -> dict[int, Array]:
    """The weights to evaluate, by position.

    Args:
        state: The transformation's state.
        params: The weights that it trains, by position.
        structure: That of the model, with `None` as a leaf.
    """
    weights = dict(params)
    for node in nodes(state, SwitchState, SlowWeights, SAMState, ScheduleFreeState):
        if isinstance(node, SwitchState):
            weights = _of_running_branch(node, weights, structure)
        elif isinstance(node, SlowWeights):
            weights |= by_position(node.slow, structure)
        elif isinstance(node, SAMState):
            weights = _before_adversarial_steps(node, weights, structure)
        else:
            for i, z in by_position(node.z, structure).items():
                weights[i] = _schedule_free_average(node.b1, params[i], z)
    return weights


def _of_running_branch(
    state: SwitchState, params: dict[int, Array], structure: Structure
) -> dict[int, Array]:
    first = prescribed_weights(state.first, params, structure)
    second = prescribed_weights(state.second, params, structure)
    return {i: jnp.where(state.remaining >= 0, first[i], second[i]) for i in params}


def _before_adversarial_steps(
    state: SAMState, params: dict[int, Array], structure: Structure
) -> dict[int, Array]:
    """Between two of SAM's true updates the model is perturbed, and the true weights are cached."""
    weights = dict(params)
    for i, cached in by_position(state.cache, structure).items():
        weights[i] = jnp.where(state.steps_since_sync > 0, cached, params[i])
    return prescribed_weights(state.opt_state, weights, structure)


@jax.jit
def _schedule_free_average(b1: Array, trained: Array, z: Array) -> Array:
    # optax's formula takes a whole state, of which it reads `b1` and `z`.
    fields = dict.fromkeys(ScheduleFreeState._fields, b1) | {"z": z}
    average: PyTree = optax.contrib.schedule_free_eval_params(ScheduleFreeState(**fields), trained)
    # A weight that has not moved keeps its bits, which the formula would round.
    return jnp.where(trained == z, trained, average.astype(trained.dtype))


def check_sees_the_model(state: optax.OptState, params: PyTree) -> None:
    """Refuses a part whose weights are to be evaluated, if a wrapper reshapes them on the way.

    Raises:
        ValueError: Such a part lies inside `optax.flatten` or `split_real_and_imaginary`.
    """
    own_arrays = [
        *(("schedule_free", node.z) for node in nodes(state, ScheduleFreeState)),
        *(("sam", node.cache) for node in nodes(state, SAMState)),
        *(("sophia", node.nu) for node in nodes(state, SophiaState)),
    ]
    for name, arrays in own_arrays:
        if not _is_shaped_like(arrays, params):
            raise ValueError(
                f"{name} must see the parameters as the model has them, so it cannot be inside "
                "optax.flatten or split_real_and_imaginary. Drop that wrapper, or move it inside."
            )


def _is_shaped_like(part: PyTree, params: PyTree) -> bool:
    try:
        arrays = by_position(part, jax.tree.structure(params, is_leaf=is_none))
    except ValueError:
        return False
    leaves = leaves_of(params)
    return all(array.shape == leaves[i].shape for i, array in arrays.items())
