"""Traced tests for NaN and infinity."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def is_inexact(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def all_of(flags: Iterable[Bool[Array, ""]]) -> Bool[Array, ""]:
    return functools.reduce(operator.and_, flags, jnp.bool_(True))


def stays_finite(new: Array, old: Array) -> Bool[Array, ""]:
    """Whether every NaN and infinity in `new` was in `old` already, as a mask's are."""
    if not is_inexact(new):
        return jnp.bool_(True)
    return jnp.all(jnp.isfinite(new) | (new == old) | jnp.isnan(old))


def are_finite(gradients: Sequence[Array], squared_norm: Float[Array, ""]) -> Bool[Array, ""]:
    """The norm is the cheaper test, but it also overflows on values that are merely huge."""
    if not gradients:
        return jnp.bool_(True)

    def exactly() -> Array:
        return all_of(jnp.isfinite(gradient).all() for gradient in gradients)

    is_small = jnp.isfinite(squared_norm)
    return lax.cond(is_small, lambda: is_small, exactly)
