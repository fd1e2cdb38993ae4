"""One array at several paths of a model, which PyTorch would tie and JAX trains as several."""

import collections
from collections.abc import Collection, Sequence
from typing import TypeAlias

from jaxtyping import PyTree

from ..._core.errors import SetupError
from ..._core.trees import dotted, leaves_of, paths_of
from ...optim import PARAMETERS

Tie: TypeAlias = tuple[str, ...]
"""The paths that hold one array."""


def ties_in(model: PyTree) -> list[Tie]:
    """An array whose entries are all equal is left out: it is an initial value used twice."""
    leaves = leaves_of(model)
    by_identity = collections.defaultdict(list)
    for i in sorted(PARAMETERS.select(model)):
        by_identity[id(leaves[i])].append(i)
    ties = []
    for positions in by_identity.values():
        array = leaves[positions[0]]
        if len(positions) > 1 and array.size and (array != array.ravel()[0]).any():
            paths = paths_of(model)
            ties.append(tuple(dotted(paths[i]) for i in positions))
    return ties


def check_ties(ties: Sequence[Tie], trained: Collection[str]) -> None:
    """Refuses an array that is trained at two of its paths."""
    for tie in ties:
        paths = [path for path in tie if path in trained]
        if len(paths) > 1:
            raise SetupError(
                f"{paths[0]} and {paths[1]} are one array, but would be trained as two and drift "
                "apart. To tie them, wrap the model in eqx.nn.Shared. To train them apart from "
                "the same start, give one of them a copy: jnp.copy(array)."
            )
