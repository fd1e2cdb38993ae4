"""The checksum of arrays' bits, which tells whether two sets of arrays are the same."""

import zlib
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import PyTree

from .arrays import bits_of


def checksum(arrays: Iterable[object]) -> int:
    """The CRC-32 of the arrays' bytes, one after another. All must be readable here."""
    value = 0
    for array in arrays:
        value = zlib.crc32(np.asarray(bits_of(array)).tobytes(), value)
    return value


def is_readable(array: object) -> bool:
    """False for an array of which other processes hold a part that this one lacks."""
    if not isinstance(array, jax.Array):
        return True
    return array.is_fully_addressable or array.is_fully_replicated


def digest(tree: PyTree) -> int:
    """A checksum of the tree's readable numbers and arrays. It fits a signed 32-bit integer."""
    kinds = (int, float, complex, np.generic, np.ndarray, jax.Array)
    leaves = jax.tree.leaves(tree)
    return checksum(leaf for leaf in leaves if isinstance(leaf, kinds) and is_readable(leaf)) >> 1
