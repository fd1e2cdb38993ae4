"""An exception from inside a step, put into the user's terms."""

import re
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PyTree

from .._core.arrays import is_key

T = TypeVar("T")

# JAX puts the whole traceback of a failed callback into its message. The exception is at its end.
_RAISED = re.compile(
    r".*callback.*Traceback \(most recent call last\):\n(?:[ \t][^\n]*\n)+(.*)", re.DOTALL
)
# What `eqx.error_if` puts around a message.
_EQUINOX = re.compile(r"[\w.]*EquinoxRuntimeError: (.*?)(?:\n+-{10,}\n.*)?", re.DOTALL)


def unwrapped(error: Exception) -> Exception:
    """JAX's error for a failed callback, with only the message that the user's code raised."""
    raised = _RAISED.fullmatch(str(error))
    if raised is None:
        return error
    if from_equinox := _EQUINOX.fullmatch(raised[1]):
        return jax.errors.JaxRuntimeError(from_equinox[1].strip())
    plain = jax.errors.JaxRuntimeError(raised[1].strip())
    plain.__cause__ = error  # It shows the callback's own lines.
    return plain


def per_step(of_each_batch: Sequence[T]) -> T | list[T]:
    """As an error holds them: a list with accumulation, and else the one value itself."""
    if len(of_each_batch) == 1:
        return of_each_batch[0]
    return list(of_each_batch)


def on_host(batch: PyTree) -> PyTree:
    """The whole batch as NumPy arrays. With several processes, all must ask for it."""

    def fetched(array: Array) -> Array | np.ndarray:
        if is_key(array):
            return array
        if not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.array(array)

    return jax.tree.map(fetched, batch)
