"""Traced tests for NaN and infinity."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.trees import squared_norm, widened

_JOINED_ENTRIES = 4096


def is_inexact(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def all_of(flags: Iterable[Bool[Array, ""]]) -> Bool[Array, ""]:
    return functools.reduce(operator.and_, flags, jnp.bool_(True))


def stays_finite(new: Array, old: Array) -> Bool[Array, ""]:
    """Whether every NaN and infinity in `new` was in `old` already, as a mask's are."""
    if not is_inexact(new):
        return jnp.bool_(True)
    return jnp.all(jnp.isfinite(new) | (new == old) | jnp.isnan(old))


def all_stay_finite(new: Sequence[Array], old: Sequence[Array]) -> Bool[Array, ""]:
    """`stays_finite` for each pair of floating-point arrays."""
    joined = _joined(new)
    norm = squared_norm(list(map(widened, joined)))
    return _if_in_doubt(norm, lambda: map(stays_finite, joined, _joined(old)))


def are_surely_finite(arrays: Sequence[Array]) -> Bool[Array, ""]:
    """The cheapest test. It also fails on values that are merely huge."""
    return jnp.isfinite(squared_norm(list(map(widened, _joined(arrays)))))


def _joined(arrays: Sequence[Array]) -> list[Array]:
    """The small arrays of each dtype as one, as each kernel takes time to compile and to start."""
    large = [array for array in arrays if array.size > _JOINED_ENTRIES]
    small = collections.defaultdict(list)
    for array in arrays:
        if array.size <= _JOINED_ENTRIES:
            small[array.dtype].append(lax.reshape(array, (array.size,)))
    return [*large, *(lax.concatenate(parts, 0) for parts in small.values())]


class Magnitude(NamedTuple):
    """How large a gradient is."""

    norm: Float[Array, ""]
    is_finite: Bool[Array, ""]  # Whether every entry is.


def magnitude(gradients: Sequence[Array], squared: Float[Array, ""]) -> Magnitude:
    """That of the gradients, given their squared norm, which overflows on merely huge values."""
    if not is_inexact(squared):  # It is that of no arrays.
        return Magnitude(jnp.zeros(()), jnp.bool_(True))
    is_small = jnp.isfinite(squared)
    return lax.cond(
        is_small,
        lambda: Magnitude(jnp.sqrt(squared), is_small),
        lambda: _magnitude_of_huge(_joined(gradients), squared),
    )


def _magnitude_of_huge(gradients: Sequence[Array], squared: Float[Array, ""]) -> Magnitude:
    peaks = [jnp.abs(gradient).max(initial=0) for gradient in gradients]
    largest = functools.reduce(jnp.maximum, peaks)
    # The squares then fit, and unlike `1 / largest` this factor cannot be rounded to zero.
    factor = jnp.where(jnp.isfinite(largest), largest**-0.75, 1)
    scaled = squared_norm([gradient * factor for gradient in gradients])
    norm = jnp.sqrt(scaled) / factor
    return Magnitude(norm.astype(squared.dtype), jnp.isfinite(scaled))


def _if_in_doubt(norm: Array, tests: Callable[[], Iterable[Array]]) -> Bool[Array, ""]:
    """A norm is the cheapest test, but it also overflows on values that are merely huge."""
    if not is_inexact(norm):  # It is that of no arrays.
        return jnp.bool_(True)
    is_small = jnp.isfinite(norm)
    return lax.cond(is_small, lambda: is_small, lambda: all_of(tests()))
