"""The default of the hook `loss_and_gradient`, which an override reaches through `super()`."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .._core.errors import SetupError
from .._core.trees import is_none, only, replaced
from .keywords import KEYWORDS
from .results import Loss


class _Trained(NamedTuple):
    """The positions of the trained leaves in a model of this structure."""

    structure: object
    positions: Collection[int]


_trained = contextvars.ContextVar[_Trained | None]("trained", default=None)


@contextlib.contextmanager
def training_only(structure: object, positions: Collection[int]) -> Iterator[None]:
    """Inside, the other leaves of a model of this structure get a gradient of zero.

    So they cost no backward pass, and add nothing to a norm that an override takes.
    """
    token = _trained.set(_Trained(structure, positions))
    try:
        yield
    finally:
        _trained.reset(token)


def differentiated(
    loss: Callable[..., ArrayLike | Loss],
    model: PyTree,
    batch: PyTree,
    keywords: Mapping[str, object],
) -> tuple[ArrayLike | Loss, PyTree]:
    """What `loss` returns, and its gradient in the form that `eqx.filter_grad` gives."""
    leaves, structure = jax.tree.flatten(model, is_leaf=is_none)
    floats = {i: leaf for i, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf)}
    varied = floats
    trained = _trained.get()
    if trained is not None and trained.structure == structure:
        varied = {i: leaf for i, leaf in floats.items() if i in trained.positions}

    def value_of(arrays: dict[int, Array]) -> tuple[ArrayLike, ArrayLike | Loss]:
        result = loss(replaced(model, arrays), batch, **keywords)
        if isinstance(result, Loss):
            return result.value, result
        return result, result

    gradients, result = jax.grad(value_of, has_aux=True)(varied)
    zeros = {i: jnp.zeros_like(leaf) for i, leaf in floats.items() if i not in varied}
    return result, only(model, gradients | zeros)


def keywords_for_loss(given: Mapping[str, object], declared: set[str]) -> dict[str, object]:
    """Those of the keywords given to `super().loss_and_gradient` that `loss` gets."""
    if missing := sorted(declared - given.keys()):
        raise SetupError(
            f"loss() takes {', '.join(missing)}, which super().loss_and_gradient() was not given. "
            "Give the override a **keywords parameter, and pass that on."
        )
    keywords = {k: v for k, v in given.items() if k in declared or k not in KEYWORDS}
    if "state" in keywords:  # An `eqx.nn.State` can be used only once, and SAM calls twice.
        keywords["state"] = jax.tree.map(lambda leaf: leaf, keywords["state"])
    return keywords
