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
from .._experiment.metrics import Concat
from .._experiment.results import Loss
from .task import Task


class CheckedLoss(NamedTuple):
    value: Float[Array, ""]
    weight: Float[Array, ""] | None
    terms: dict[str, Array]
    metrics: Mapping[object, object]
    state: PyTree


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
    metrics = _checked_metrics(loss.metrics, taken={"loss", *terms}, hook=hook)
    return CheckedLoss(value, weight, terms, metrics, loss.state)


def _checked_metrics(metrics: object, taken: set[str], hook: str) -> Mapping[object, object]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise SetupError(f"metrics must be a dict, not a {type(metrics).__name__}.")
    for name, value in metrics.items():
        if name in taken:
            raise SetupError(f"{hook}() returned the metric {name!r}, whose name is taken.")
        if isinstance(value, Concat):
            raise SetupError(
                f"{hook}() returned the metric {name!r} as sx.Concat, which would keep every "
                "training batch. Return it from metrics(), or use sx.Mean or sx.Sum."
            )
        if any(map(np.iscomplexobj, jax.tree.leaves(value))):
            raise SetupError(f"The metric {name!r} is complex. Take its abs, real or imag.")
    return metrics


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
    """The arrays of the state that a hook returned. It may leave out that of an `sx.State`."""
    if not task.is_stateful:
        if jax.tree.leaves(state):
            raise SetupError(
                f"{hook}() returned a state, but the model has none. Return "
                "(model, sx.State(tree)) from build_model()."
            )
        return []
    if state is None and not task.has_stateful_layers:
        return old
    if state is None:
        wrapper = "Step(model, optimizers, loss" if hook == "train_step" else "Loss(value"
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
                f"{after.dtype}{list(after.shape)}. Only values may change, so cast it back. "
                "Under vmap, give the state out_axes=None."
            )
    return new
