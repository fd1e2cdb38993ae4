"""Which leaves weight decay applies to."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
from jax.tree_util import KeyPath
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

# LayerNorm, BatchNorm2d, LayerNormalization
_NORM_CLASS = re.compile(r"Norm(alization)?(\d+[dD])?$")
# bias, bias_n, in_biases, bias2
_BIAS_NAME = re.compile(r"(^|_)bias(es)?(_|\d*$)")
# w, weight_ih, conv_kernel, w2
_WEIGHT_NAME = re.compile(r"(^|_)(w|weights?|kernel)(_|\d*$)")


class _ExcludeBiasAndNormScale(Filter):
    """The type of `EXCLUDE_BIAS_AND_NORM_SCALE`."""

    def select(self, tree: PyTree) -> set[int]:
        return {i for i, decayed in enumerate(_decayed_leaves(tree)) if decayed}

    def __repr__(self) -> str:
        return "EXCLUDE_BIAS_AND_NORM_SCALE"


def _decayed_leaves(owner: PyTree) -> Iterator[bool]:
    """For each leaf, whether it is decayed.

    Each is judged by the module that holds it directly. The layer inside a `WeightNorm` is
    therefore decayed like any other.
    """

    def is_child(node: object) -> bool:
        return node is None or (node is not owner and isinstance(node, eqx.Module))

    holds_weights = _may_hold_weights(owner)
    for path, child in jax.tree.leaves_with_path(owner, is_leaf=is_child):
        if isinstance(child, eqx.Module):
            yield from _decayed_leaves(child)
        else:
            yield holds_weights and _is_weight(_last_name(path), child)


def _may_hold_weights(owner: PyTree) -> bool:
    if isinstance(owner, eqx.nn.PReLU | eqx.nn.StateIndex):
        return False
    return not any(_NORM_CLASS.search(cls.__name__) for cls in type(owner).__mro__)


def _last_name(path: KeyPath) -> str:
    """The last attribute name or text key, so that `weights[0]` is named `weights`."""
    for entry in reversed(plain_path(path)):
        if isinstance(entry, str):
            return entry
    return ""


def _is_weight(name: str, leaf: PyTree) -> bool:
    if not hasattr(leaf, "ndim") or _BIAS_NAME.search(name):
        return False
    return leaf.ndim >= 2 or bool(_WEIGHT_NAME.search(name))


EXCLUDE_BIAS_AND_NORM_SCALE: Filter = _ExcludeBiasAndNormScale()
"""Takes weights. Leaves out biases, the arrays of `PReLU` and of any class named `...Norm`, and
vectors and scalars that are not named as weights."""


@dataclasses.dataclass(frozen=True)
class _OptaxMask(Filter):
    """A mask as optax takes it: a tree of bools, or a function from the parameters to one."""

    mask: PyTree | Callable[[PyTree], PyTree]

    def select(self, tree: PyTree) -> set[int]:
        if is_function(self.mask, tree):
            return select(self.mask(tree), tree)
        return select(self.mask, tree)


def decay_filter(config: OptimizerConfig | Rule) -> FilterLike | None:
    """The filter that takes the leaves to decay, or `None` for all.

    A factory's own mask becomes a filter, so that it holds across groups and for anchors.
    """
    if isinstance(config, Rule) and config.own_mask is not None:
        return _OptaxMask(config.own_mask)
    return config.weight_decay_filter


def decayed(chosen: FilterLike | None, model: PyTree, wrt: set[int]) -> set[int]:
    """Those of the positions in `wrt` that a decay filter takes.

    Raises:
        ValueError: It takes none.
    """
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
    """Shows which leaves a config decays.

    Args:
        model: The model to train.
        config: Its `weight_decay_filter` and `wrt` are read.

    Returns:
        The model's shape, with `True` or `False` at each trained leaf and `None` elsewhere.

    Raises:
        ValueError: One of the two filters takes nothing.
    """
    wrt = trainable(config.wrt, model)
    return mask_over(model, wrt, decayed(decay_filter(config), model, wrt))


def mask_callable(config: OptimizerConfig | Rule) -> Callable[[PyTree], PyTree]:
    """The config's decay filter, for use with plain optax.

    Args:
        config: Its `weight_decay_filter` is read.

    Returns:
        A function from the parameters to a tree of bools.

    Example:
        ```python
        optax.adamw(1e-3, mask=mask_callable(config))
        ```
    """
    chosen = decay_filter(config)
    if chosen is None:
        chosen = True
    return lambda params: mask_from_filter(params, chosen)
