"""The filter language: which leaves of a model something applies to."""

import abc
import dataclasses
import inspect
from collections.abc import Callable
from typing import Literal, TypeAlias

import equinox as eqx
import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.trees import is_none, leaves_of, only, paths_of, pick, plain_path

FilterLike: TypeAlias = PyTree
"""A `Filter`, a bool, a predicate of `(leaf)` or `(path, leaf)`, or a pytree of those."""

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Filter(abc.ABC):
    """Chooses leaves of a model. Filters combine with `&`, `|` and `~`.

    Example:
        ```python
        PathContains("weight") & ~OfType(eqx.nn.Embedding)
        ```
    """

    @abc.abstractmethod
    def select(self, tree: PyTree) -> set[int]:
        """The positions taken among the leaves of `tree`, where `None` counts as a leaf."""

    def __and__(self, other: FilterLike) -> "Filter":
        return _Combined(self, "&", other)

    def __or__(self, other: FilterLike) -> "Filter":
        return _Combined(self, "|", other)

    def __invert__(self) -> "Filter":
        return _Not(self)

    __rand__ = __and__
    __ror__ = __or__


@dataclasses.dataclass(frozen=True, repr=False)
class _Combined(Filter):
    """The leaves that both of two filters take, or either."""

    left: Filter
    symbol: Literal["&", "|"]
    right: FilterLike

    def __post_init__(self) -> None:
        check_filter(self.right, f"The operand of {self.symbol}")

    def select(self, tree: PyTree) -> set[int]:
        left = select(self.left, tree)
        right = select(self.right, tree)
        if self.symbol == "&":
            return left & right
        return left | right

    def __repr__(self) -> str:
        return f"({self.left!r} {self.symbol} {self.right!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Filter):
    """The leaves that a filter does not take."""

    inner: Filter

    def select(self, tree: PyTree) -> set[int]:
        return select(True, tree) - self.inner.select(tree)

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


@dataclasses.dataclass(frozen=True)
class PathContains(Filter):
    """Leaves whose path has `entry` as one whole attribute name, dict key or index.

    Attributes:
        entry: `"encoder"` takes `model.encoder.weight`, but not `model.encoder_2.weight`.
    """

    entry: str | int

    def select(self, tree: PyTree) -> set[int]:
        return {i for i, path in enumerate(paths_of(tree)) if self.entry in path}


@dataclasses.dataclass(frozen=True)
class _Position:
    """Stands in for a leaf. Unlike a bare int, it cannot be mistaken for a static field."""

    index: int


@dataclasses.dataclass(frozen=True)
class Where(Filter):
    """Leaves under the node, or nodes, that a function picks from the model.

    Attributes:
        where: As in `eqx.tree_at`, such as `lambda model: model.layers[-1]`. It is called on a
            model whose leaves are placeholders.
    """

    where: Callable[[PyTree], PyTree]

    def select(self, tree: PyTree) -> set[int]:
        numbered = only(tree, {i: _Position(i) for i in select(True, tree)})
        found = jax.tree.leaves(self.where(numbered))
        return {leaf.index for leaf in found if isinstance(leaf, _Position)}


class OfType(Filter):
    """Leaves under any node that is an instance of one of some classes.

    Attributes:
        types: The classes, as in `OfType(eqx.nn.Embedding, eqx.nn.LayerNorm)`.
    """

    def __init__(self, *types: type | tuple[type, ...]) -> None:
        self.types = types

    def select(self, tree: PyTree) -> set[int]:
        def matches(node: object) -> bool:
            return isinstance(node, self.types)

        nodes = jax.tree.leaves(tree, is_leaf=lambda node: node is None or matches(node))
        flags = [matches(node) for node in nodes for _ in leaves_of(node)]
        return {i for i, flag in enumerate(flags) if flag}

    def __repr__(self) -> str:
        return f"OfType{self.types!r}"


class _Parameters(Filter):
    """The type of `PARAMETERS`."""

    def select(self, tree: PyTree) -> set[int]:
        layer_state = OfType(eqx.nn.StateIndex, eqx.nn.State)
        return select(eqx.is_inexact_array, tree) - layer_state.select(tree)

    def __repr__(self) -> str:
        return "PARAMETERS"


PARAMETERS: Filter = _Parameters()
"""Every inexact array that is not layer state."""


def check_filter(chosen: FilterLike, role: str) -> None:
    """Catches the two likely mistakes: a name or a class where a filter belongs.

    Args:
        chosen: What was given as a filter.
        role: What it was given to, as the subject of the error's sentence.

    Raises:
        TypeError: It holds a string or a class.
    """
    for leaf in jax.tree.leaves(chosen):
        if isinstance(leaf, str):
            raise TypeError(
                f"{role} is given the string {leaf!r}, which is not a filter. "
                f"To select by name, write PathContains({leaf!r})."
            )
        if isinstance(leaf, type):
            raise TypeError(
                f"{role} is given the class {leaf.__name__}, which is not a filter. "
                f"To select by type, write OfType({leaf.__name__})."
            )


def is_function(chosen: object, tree: PyTree) -> bool:
    """Whether `chosen` is to be called. A tree of bools shaped like a model is callable too."""
    return callable(chosen) and type(chosen) is not type(tree)


def select(chosen: FilterLike, tree: PyTree) -> set[int]:
    """The positions of the leaves of `tree` that any kind of filter takes.

    Raises:
        TypeError: The filter holds something other than filters, bools and predicates.
        ValueError: It is a pytree that does not fit `tree`.
    """
    if isinstance(chosen, Filter):
        return chosen.select(tree)
    check_filter(chosen, "A filter")
    is_predicate = is_function(chosen, tree)
    specs, prefix = jax.tree.flatten(chosen, is_leaf=lambda node: is_predicate or node is None)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            "A pytree used as a filter must have the model's structure, or a prefix of it. "
            "To join several filters, use `|`."
        ) from error

    # Each leaf of the filter decides on one subtree, whose leaves lie next to each other.
    entries = jax.tree.leaves_with_path(tree, is_leaf=is_none)
    taken: set[int] = set()
    start = 0
    for spec, subtree in zip(specs, subtrees, strict=True):
        stop = start + len(leaves_of(subtree))
        if isinstance(spec, Filter):
            taken.update(start + i for i in spec.select(subtree))
        else:
            takes = _as_predicate(spec)
            for i, (path, leaf) in enumerate(entries[start:stop], start):
                if leaf is not None and takes(path, leaf):
                    taken.add(i)
        start = stop
    return taken


def select_among(chosen: FilterLike, model: PyTree, positions: set[int]) -> set[int]:
    """Those of `positions` that the filter takes.

    Predicates meet only these leaves, so `x.ndim > 1` never meets an activation function.
    """
    return positions & select(chosen, only(model, pick(model, positions)))


def _as_predicate(spec: FilterLike) -> Callable[[KeyPath, object], object]:
    """One leaf of a filter as a function of a path and a leaf."""
    is_bool = getattr(spec, "dtype", type(spec)) == bool  # noqa: E721 (NumPy's too)
    if spec is None or is_bool:
        return lambda path, leaf: spec
    if not callable(spec):
        raise TypeError(f"A filter holds bools and predicates, not {type(spec).__name__}.")
    parameters = inspect.signature(spec).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind in _POSITIONAL]
    if len(required) == 2:
        return lambda path, leaf: spec(plain_path(path), leaf)
    return lambda path, leaf: spec(leaf)


def trainable(wrt: FilterLike, model: PyTree) -> set[int]:
    """The parameters that `wrt` takes. No filter makes integers or layer state trainable.

    Raises:
        ValueError: It takes none.
    """
    positions = PARAMETERS.select(model)
    if wrt is not PARAMETERS:
        positions = select_among(wrt, model, positions)
    if not positions:
        raise ValueError(f"wrt={wrt!r:.200} selects no floating-point array of the model.")
    return positions


def mask_over(tree: PyTree, within: set[int], taken: set[int] | frozenset[int]) -> PyTree:
    """The shape of `tree`: at each position `within`, whether it is `taken`; elsewhere `None`."""
    return only(tree, {i: i in taken for i in within})


def mask_from_filter(params: PyTree, chosen: FilterLike) -> PyTree:
    """Shows what a filter takes.

    Args:
        params: A model, or any other pytree.
        chosen: A filter of any kind.

    Returns:
        The shape of `params`, with a Python bool for each leaf.

    Raises:
        TypeError: `chosen` is not a filter.
        ValueError: It is a pytree that does not fit `params`.
    """
    return mask_over(params, select(True, params), select(chosen, params))
