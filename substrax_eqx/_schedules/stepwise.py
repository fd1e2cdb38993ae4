"""A user's schedule as a function of the step, which counts from 1."""

import copy
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

from .._core.arrays import as_array

# How many steps of an optax schedule are computed in one call.
_OPTAX_BLOCK = 4096

Curve: TypeAlias = Callable[[int], PyTree]
"""From a step to whatever the user's code returns for it, which is checked later."""


def is_optax_schedule(curve: Curve | None) -> bool:
    """Whether optax made this function, which then counts steps from 0."""
    # Not by `__module__`, which `functools.wraps` copies to the user's own function.
    module = getattr(curve, "__globals__", {}).get("__name__", "")
    return module.startswith("optax.schedules")


def stepwise(curve: Curve, total: int) -> Curve:
    """A user's or optax's schedule in the one form that the trainer calls.

    Args:
        curve: A function of the step. One of optax's counts from 0, and any other from 1.
        total: The last step.

    Returns:
        A function from each step `1 ... total` to its value, which later calls leave as it is.
    """
    if is_optax_schedule(curve):
        return _OptaxCurve(curve, total)

    def copying(t: int) -> PyTree:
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
    """An optax schedule, counted from 1.

    One eager call of it takes as long as many small training steps, so it is computed for a whole
    block of steps at once.
    """

    def __init__(self, schedule: Curve, total: int) -> None:
        self._schedule = schedule
        self._total = total
        self._takes_blocks = True
        # The latest block alone, under optax's count of its first step.
        self._blocks: dict[int, list[PyTree]] = {}

    def __call__(self, t: int) -> PyTree:
        count = t - 1
        # Blocks lie on a fixed grid, so a value does not depend on which steps were asked before.
        offset = count % _OPTAX_BLOCK
        start = count - offset
        if self._takes_blocks and start not in self._blocks:
            self._compute_block(start)
        if self._takes_blocks:
            return self._blocks[start][offset]
        return self._schedule(count)

    def _compute_block(self, start: int) -> None:
        # The last block keeps the common shape, without asking for a step beyond the horizon.
        counts = np.minimum(start + np.arange(_OPTAX_BLOCK), self._total - 1)
        try:
            # Given the array itself, a user's piece in `join_schedules` might reduce over it.
            values = jax.vmap(self._schedule)(jax.device_put(counts))
            self._blocks = {start: np.asarray(values).tolist()}
        except Exception:  # Plain Python inside it. A real fault recurs in the single call.
            self._takes_blocks = False
