"""Reading an optax state through any wrappers around it."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, GetAttrKey, KeyPath
from jaxtyping import Array, ArrayLike, Float, Int32, PyTree

from .._core.trees import Structure
from ._buffers import is_absent
from ._groups import DEFAULT

INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)

Node = TypeVar("Node")


class SwitchState(NamedTuple):
    """The state of `switch_at`.

    Attributes:
        remaining: The updates left to `first`, or -1 once `second` has made one.
        first: The state of the transformation that runs up to the switch.
        second: The state of the one that runs after it.
    """

    remaining: Int32[Array, ""]
    first: optax.OptState
    second: optax.OptState


class Hyperparameter(NamedTuple):
    """A value that `optax.inject_hyperparams` keeps in a state.

    Attributes:
        group: The parameter group whose rule it belongs to.
        field: The name of the factory's argument.
        position: Where it is among the leaves of the tree that was searched.
        scheduled: Whether optax schedules it, and so would overwrite anything written there.
    """

    group: str
    field: str
    position: int
    scheduled: bool


def nodes(state: PyTree, *types: type[Node]) -> Iterator[Node]:
    """The outermost nodes of these types."""
    for _, node in _nodes_with_paths(state, types):
        yield node


def holds(state: PyTree, *types: type) -> bool:
    """Whether the state has a node of one of these types."""
    return bool(list(nodes(state, *types)))


def _nodes_with_paths(
    state: PyTree, types: tuple[type[Node], ...]
) -> Iterator[tuple[KeyPath, Node]]:
    for path, node in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, types)):
        if isinstance(node, types):
            yield path, node


def _group_on(path: KeyPath) -> str:
    """Groups are kept in a dict, here and in `optax.partition`, so the first key names one."""
    for entry in path:
        if isinstance(entry, DictKey):
            return str(entry.key)
    return DEFAULT


def by_position(part: PyTree, structure: Structure) -> dict[int, Array]:
    """The arrays of a tree shaped like the model, by their positions among the model's leaves.

    Args:
        part: It may leave out leaves, or whole branches as `optax.masked` does.
        structure: That of the model, with `None` as a leaf.

    Raises:
        ValueError: `part` is not shaped like the model.
    """
    leaves, outline = jax.tree.flatten(part, is_leaf=is_absent)
    numbered = structure.unflatten(range(structure.num_leaves))
    found = {}
    for position, leaf in zip(outline.flatten_up_to(numbered), leaves, strict=True):
        if is_absent(leaf):
            continue
        if not isinstance(position, int):
            raise ValueError("The optimizer holds one array where the model has several.")
        found[position] = leaf
    return found


def has_line_search(state: optax.OptState) -> bool:
    """Whether any part of the transformation searches along a line."""
    return holds(state, *LINE_SEARCHES)


def line_search_notes(state: optax.OptState) -> list[PyTree]:
    """The leaves in which line searches report on their trials. No update reads them."""
    return jax.tree.leaves([search.info for search in nodes(state, *LINE_SEARCHES)])


def moves_after_search(state: optax.OptState) -> bool:
    """Whether a chain goes on after a line search, which makes its stored gradient stale."""
    for node in nodes(state, tuple):
        is_chain = type(node) is tuple  # Any other state is a named tuple.
        if is_chain and has_line_search(node[:-1]):
            return True
        if moves_after_search(list(node)):
            return True
    return False


def applied_rates(state: optax.OptState) -> dict[str, Float[Array, ""]]:
    """The injected rate that each group's last update applied."""
    rates = {}
    for path, node in _nodes_with_paths(state, (SwitchState, *INJECTED)):
        if isinstance(node, SwitchState):
            found = _rates_of_switch(node)
        elif "learning_rate" in node.hyperparams:
            found = {DEFAULT: jnp.real(node.hyperparams["learning_rate"])}
        else:
            found = applied_rates(node.inner_state)
        for group, rate in found.items():
            if group == DEFAULT:  # Nothing inside the node names a group, so its place does.
                group = _group_on(path)
            rates.setdefault(group, rate)
    return rates


def _rates_of_switch(state: SwitchState) -> dict[str, Float[Array, ""]]:
    rates = {}
    for group in applied_rates(state.first) | applied_rates(state.second):
        first = _rate_of_branch(state.first, group)
        second = _rate_of_branch(state.second, group)
        rates[group] = jnp.where(state.remaining >= 0, first, second)
    return rates


def _rate_of_branch(branch: optax.OptState, group: str) -> ArrayLike:
    """The group's rate, else the base rate, else a line search's step size, else NaN."""
    rates = applied_rates(branch)
    if group in rates:
        return rates[group]
    if DEFAULT in rates:
        return rates[DEFAULT]
    for search in nodes(branch, *LINE_SEARCHES):
        return search.learning_rate
    return jnp.nan


def injected_paths(state: PyTree, prefix: KeyPath = ()) -> dict[KeyPath, bool]:
    """The path of each value that `optax.inject_hyperparams` holds, and if optax schedules it."""
    paths = {}
    for path, node in _nodes_with_paths(state, INJECTED):
        here = (*prefix, *path)
        scheduled = getattr(node, "hyperparams_states", ())
        for name in node.hyperparams:
            paths[*here, GetAttrKey("hyperparams"), DictKey(name)] = name in scheduled
        paths |= injected_paths(node.inner_state, (*here, GetAttrKey("inner_state")))
    return paths


def hyperparameters(state: PyTree) -> list[Hyperparameter]:
    """Every injected value, in the order of the leaves."""
    is_scheduled = injected_paths(state)
    found = []
    for position, (path, _) in enumerate(jax.tree.leaves_with_path(state)):
        if path in is_scheduled:
            *owner, _, field = path  # It ends in `.hyperparams[field]`.
            group = _group_on(tuple(owner))
            found.append(Hyperparameter(group, field.key, position, is_scheduled[path]))
    return found
