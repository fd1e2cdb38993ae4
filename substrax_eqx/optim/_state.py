"""Reading an optax state through any wrappers around it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ._groups import DEFAULT
from ._wrappers import INJECTED, SwitchState, injected_paths

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def nodes(state: Any, *types: type) -> Iterator[tuple[str, Any]]:
    """The outermost nodes of these types, each with its group: the first dict key above it."""
    for path, node in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, types)):
        if isinstance(node, types):
            yield _group_on(path), node


def _group_on(path: Any) -> str:
    return next((str(k.key) for k in path if isinstance(k, jax.tree_util.DictKey)), DEFAULT)


def has_line_search(state: optax.OptState) -> bool:
    return any(nodes(state, *LINE_SEARCHES))


def line_search_notes(state: Any) -> list[Any]:
    """The leaves in which line searches report on their trials. No update reads them."""
    return jax.tree.leaves([search.info for _, search in nodes(state, *LINE_SEARCHES)])


def applied_rates(state: optax.OptState) -> dict[str, Float[Array, ""]]:
    """The injected rate that each group's last update applied."""
    rates = {}
    for group, node in nodes(state, SwitchState, *INJECTED):
        if isinstance(node, SwitchState):
            found = _rates_of_switch(node)
        elif "learning_rate" in node.hyperparams:
            found = {DEFAULT: jnp.real(node.hyperparams["learning_rate"])}
        else:
            found = applied_rates(node.inner_state)
        for name, rate in found.items():
            rates.setdefault(group if name == DEFAULT else name, rate)
    return rates


def _rates_of_switch(state: SwitchState) -> dict[str, Float[Array, ""]]:
    def rate(branch: Any, rates: dict[str, Array], group: str) -> Any:
        step_sizes = (search.learning_rate for _, search in nodes(branch, *LINE_SEARCHES))
        return rates.get(group, rates.get(DEFAULT, next(step_sizes, jnp.nan)))

    first, second = applied_rates(state.first), applied_rates(state.second)
    return {
        group: jnp.where(
            state.remaining >= 0, rate(state.first, first, group), rate(state.second, second, group)
        )
        for group in first | second
    }


class Hyperparameter(NamedTuple):
    """An injected value, at `position` among the leaves of the tree that was searched."""

    group: str
    field: str
    position: int
    scheduled: bool  # By optax, which would overwrite anything written there.


def hyperparameters(state: Any) -> list[Hyperparameter]:
    injected = injected_paths(state)
    return [
        Hyperparameter(_group_on(path[:-2]), path[-1].key, i, injected[path])
        for i, (path, _) in enumerate(jax.tree.leaves_with_path(state))
        if path in injected
    ]
