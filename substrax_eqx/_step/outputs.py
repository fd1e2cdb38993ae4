"""Checks of what traced hooks return, in the user's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._core.arrays import Skeleton
from .._core.errors import SetupError
from .._core.trees import is_none, widened
from .._experiment.results import Loss
from .task import Task


class CheckedLoss(NamedTuple):
    value: Float[Array, ""]
    weight: Float[Array, ""] | None
    terms: dict[str, Array]
    state: eqx.nn.State | None


def checked_loss(result: Any, hook: str) -> CheckedLoss:
    if isinstance(result, tuple | list | Mapping):
        raise SetupError(
            f"{hook}() returned a {type(result).__name__}. Return a scalar, or "
            "sx.Loss(value, terms={...}, state=state)."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    value = _scalar(loss.value, f"The loss that {hook}() returned")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise SetupError(f"The loss that {hook}() returned is {value.dtype}, not a real float.")
    if not isinstance(loss.terms, Mapping | None):
        raise SetupError(f"terms must be a dict of scalars, not a {type(loss.terms).__name__}.")
    weight = None if loss.weight is None else _scalar(loss.weight, "Loss.weight")
    terms = {f"loss/{k}": _scalar(v, f"The term {k!r}") for k, v in (loss.terms or {}).items()}
    return CheckedLoss(value, weight, terms, loss.state)


def _scalar(value: Any, subject: str) -> Array:
    if not eqx.is_array_like(value):
        raise SetupError(f"{subject} must be a scalar, not {value!r:.80}.")
    if jnp.ndim(value):
        raise SetupError(
            f"{subject} must be a scalar, but has shape {jnp.shape(value)}. "
            "Reduce it, with .mean() for example."
        )
    if isinstance(value, int | np.integer) and abs(int(value)) > np.iinfo(np.int32).max:
        value = float(value)  # JAX would wrap or refuse such a count.
    return widened(jnp.asarray(value))


def new_layer_state(task: Task, state: Any, old: list[Array], hook: str) -> list[Array]:
    if not task.is_stateful:
        return []
    if not isinstance(state, eqx.nn.State):
        wrapper = "Loss(value" if hook == "loss" else "Step(model, optimizers, loss"
        raise SetupError(
            f"The model has layer state, so {hook}() must take `state` as a keyword and return the "
            f"new one: sx.{wrapper}, state=state)."
        )
    return same_leaves(task.layer_state, state, old, f"The state that {hook}() returned")


def same_leaves(skeleton: Skeleton, tree: PyTree, old: list[Array], subject: str) -> list[Array]:
    """The arrays of a tree that goes round the loop, and so may change in nothing but values."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
    holes = set(skeleton.holes)
    static = [None if i in holes else leaf for i, leaf in enumerate(leaves)]
    if structure != skeleton.structure or not eqx.tree_equal(static, list(skeleton.static)):
        raise SetupError(
            f"{subject} differs from the one given in its structure, or in a value that is not "
            "an array, such as an inference flag."
        )
    new = [jnp.asarray(leaves[i]) for i in skeleton.holes]
    for name, before, after in zip(skeleton.names, old, new, strict=True):
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise SetupError(
                f"{subject} changed {name} from {before.dtype}{list(before.shape)} to "
                f"{after.dtype}{list(after.shape)}. Under vmap, give the state out_axes=None."
            )
    return new
