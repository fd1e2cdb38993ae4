"""A user's schedule as a function of the step, which counts from 1."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.arrays import as_array

_OPTAX_BLOCK = 4096


def is_optax_schedule(curve: Callable[[int], Any] | None) -> bool:
    # Not by `__module__`, which `functools.wraps` copies to the user's own function.
    return getattr(curve, "__globals__", {}).get("__name__", "").startswith("optax.sched")


def stepwise(curve: Callable[[int], Any], total: int) -> Callable[[int], Any]:
    """The curve's value at each step from 1 to `total`, which later calls leave as it is."""
    if is_optax_schedule(curve):
        return _OptaxCurve(curve, total)

    def copying(t: int) -> Any:
        """An array is copied at once, in case the schedule refills it for the next step."""
        value = curve(t)
        if type(value) is float:
            return value
        array = as_array(value)
        if array is None:
            return copy.deepcopy(value)
        return np.array(array)

    return copying


class _OptaxCurve:
    """An optax schedule, on `t - 1`. One eager call costs many small steps, so it gets blocks."""

    def __init__(self, schedule: Callable[[Any], Any], total: int) -> None:
        self._schedule = schedule
        self._total = total
        self._first = -1
        self._values: list[Any] | None = []  # `None` once it has refused a block.

    def __call__(self, t: int) -> Any:
        # Blocks lie on a fixed grid, so a value does not depend on where calls are cut.
        offset = (t - 1) % _OPTAX_BLOCK
        if self._values is not None and self._first != t - 1 - offset:
            self._first = t - 1 - offset
            self._values = self._block()
        if self._values is None:
            return self._schedule(t - 1)
        return self._values[offset]

    def _block(self) -> list[Any] | None:
        counts = np.minimum(self._first + np.arange(_OPTAX_BLOCK), self._total - 1)
        try:
            # Given the array itself, a user's piece in `join_schedules` might reduce over it.
            return np.asarray(jax.vmap(self._schedule)(jax.device_put(counts))).tolist()
        except Exception:  # Plain Python inside it. A real fault recurs in the single call.
            return None
