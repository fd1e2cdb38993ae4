"""A run's optimizers, split into their structure and a flat list of arrays."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jaxtyping import Array, PyTree

from .._core.arrays import Skeleton
from ..optim import Optimizer
from ..optim._description import OptimizerDescription
from .state import TrainState

Owner: TypeAlias = tuple[str, ...]
"""An optimizer's path in the dict of manual mode. The one optimizer of other modes has `()`."""


def named_optimizers(tree: PyTree) -> dict[Owner, Any]:
    """Each entry of the nested dicts by its path, in the order of the tree's leaves."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not isinstance(node, dict))
    return {tuple(entry.key for entry in path): optimizer for path, optimizer in found}


def describe(tree: PyTree) -> dict[Owner, OptimizerDescription]:
    """A description of each optimizer in the tree."""
    return {owner: OptimizerDescription(found) for owner, found in named_optimizers(tree).items()}


def with_optimizer(tree: PyTree, owner: Owner, optimizer: Optimizer) -> PyTree:
    """The tree with one optimizer replaced."""
    if not owner:
        return optimizer
    return tree | {owner[0]: with_optimizer(tree[owner[0]], owner[1:], optimizer)}


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizers:
    """The `Optimizer`, or the dict of them, whose arrays are `TrainState.optimizer`.

    Attributes:
        skeleton: Their structure.
        places: For each, from the position of a leaf that it trains to its place in
            `TrainState.params`. One that was built on a copy of the model lacks those entries.
    """

    skeleton: Skeleton
    places: Mapping[Owner, Mapping[int, int]]

    def described(self, leaves: Sequence[Any]) -> dict[Owner, OptimizerDescription]:
        return describe(self.skeleton.fill(leaves))

    @functools.cached_property
    def numbered(self) -> dict[Owner, OptimizerDescription]:
        """Descriptions in which each leaf is its own position in `TrainState.optimizer`."""
        return self.described(range(len(self.skeleton.holes)))

    @functools.cached_property
    def prescribe_weights(self) -> bool:
        """Whether one of them is to be evaluated at other weights than it trains."""
        return any(optimizer.prescribes_weights for optimizer in self.numbered.values())

    @functools.cached_property
    def handle_nonfinite_gradients(self) -> bool:
        """Whether one of them mends or skips such a gradient itself, and so must be given it."""
        return any(optimizer.handles_nonfinite_gradients for optimizer in self.numbered.values())

    def rates(self, leaves: Sequence[Array]) -> dict[str, Array]:
        """The learning rates that the last update applied, by their names in the history."""
        return {
            "/".join(("learning_rate", *owner, *group)): rate
            for owner, optimizer in self.described(leaves).items()
            for group, rate in optimizer.rates().items()
        }

    def prescribed_params(self, state: TrainState) -> list[Array]:
        """The parameters to evaluate, such as the average of a schedule-free optimizer."""
        params = list(state.params)
        if not self.prescribe_weights:
            return params
        for owner, optimizer in self.described(state.optimizer).items():
            if optimizer.prescribes_weights:
                places = self.places[owner]
                own = {i: params[place] for i, place in places.items()}
                for i, weight in optimizer.prescribed_weights(own).items():
                    params[places[i]] = weight
        return params

    def changed(self, change: Callable[[Owner, OptimizerDescription], Optimizer]) -> Skeleton:
        """The structure after a change to each optimizer that leaves its arrays as they are."""
        tree = self.skeleton.fill(range(len(self.skeleton.holes)))
        for owner, optimizer in self.numbered.items():
            tree = with_optimizer(tree, owner, change(owner, optimizer))
        return Skeleton.of(tree)[0]

    def sparing(self, buffers: Collection[int]) -> Skeleton:
        """The structure of optimizers that leave these parameters alone unless given a gradient."""

        def change(owner: Owner, optimizer: OptimizerDescription) -> Optimizer:
            own = [i for i, place in self.places[owner].items() if place in buffers]
            return optimizer.sparing(own)

        return self.changed(change) if buffers else self.skeleton
