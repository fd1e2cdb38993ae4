"""Which leaves weight decay applies to."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._core.trees import plain_path
from ._filters import (
    Filter,
    FilterLike,
    is_function,
    mask_from_filter,
    mask_over,
    select,
    select_among,
    trainable,
)
from ._rules import OptimizerConfig, Rule

_NORM_CLASS = re.compile(r"Norm(alization)?(\d+[dD])?$")
_BIAS_NAME = re.compile(r"(^|_)bias(es)?(_|\d*$)")
_WEIGHT_NAME = re.compile(r"(^|_)(w|weights?|kernel)(_|\d*$)")


class _ExcludeBiasAndNormScale(Filter):
    def select(self, tree: PyTree) -> set[int]:
        return {i for i, decayed in enumerate(_decayed_leaves(tree)) if decayed}

    def __repr__(self) -> str:
        return "EXCLUDE_BIAS_AND_NORM_SCALE"


def _decayed_leaves(owner: Any) -> Iterator[bool]:
    """Each leaf is judged by the module that holds it directly, so a wrapped layer is its own."""
    holds_no_weights = isinstance(owner, eqx.nn.PReLU | eqx.nn.StateIndex) or any(
        _NORM_CLASS.search(cls.__name__) for cls in type(owner).__mro__
    )
    children = jax.tree.leaves_with_path(
        owner, is_leaf=lambda x: x is None or (x is not owner and isinstance(x, eqx.Module))
    )
    for path, child in children:
        if isinstance(child, eqx.Module):
            yield from _decayed_leaves(child)
            continue
        name = next((key for key in reversed(plain_path(path)) if isinstance(key, str)), "")
        if holds_no_weights or not hasattr(child, "ndim") or _BIAS_NAME.search(name):
            yield False
        else:
            yield child.ndim >= 2 or bool(_WEIGHT_NAME.search(name))


EXCLUDE_BIAS_AND_NORM_SCALE: Filter = _ExcludeBiasAndNormScale()
"""Takes weights. Leaves out biases, the arrays of `PReLU` and of any class named `...Norm`, and
vectors and scalars that are not named as weights."""


@dataclasses.dataclass(frozen=True)
class _OptaxMask(Filter):
    """A mask as optax takes it: a tree of bools, or a function from the parameters to one."""

    mask: Any

    def select(self, tree: PyTree) -> set[int]:
        return select(self.mask(tree) if is_function(self.mask, tree) else self.mask, tree)


def decay_filter(config: OptimizerConfig | Rule) -> FilterLike | None:
    """A factory's own mask becomes a filter, so that it holds across groups and for anchors."""
    if isinstance(config, Rule) and config.own_mask is not None:
        return _OptaxMask(config.own_mask)
    return config.weight_decay_filter


def decayed(chosen: FilterLike | None, model: PyTree, wrt: set[int]) -> set[int]:
    if chosen is None:
        return wrt
    positions = select_among(chosen, model, wrt)
    if not positions:
        raise ValueError(
            f"weight_decay_filter={chosen!r:.200} selects none of the trained parameters. "
            "It must be true where a leaf is decayed; for no decay, leave weight_decay at 0."
        )
    return positions


def weight_decay_mask(model: PyTree, config: OptimizerConfig | Rule) -> PyTree:
    """Python bools over the `wrt` leaves, true where a leaf is decayed, and `None` elsewhere."""
    wrt = trainable(config.wrt, model)
    return mask_over(model, wrt, decayed(decay_filter(config), model, wrt))


def mask_callable(config: OptimizerConfig | Rule) -> Callable[[PyTree], PyTree]:
    """The config's decay filter as the `mask=` function that optax calls."""
    chosen = decay_filter(config)
    return lambda params: mask_from_filter(params, True if chosen is None else chosen)
