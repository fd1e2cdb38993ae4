"""Calling the schedules, and turning their values into the program's tables."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import as_array
from .._errors import SetupError
from .._plan.bindings import Binding
from .._plan.plan import Plan
from .._snapshot import Stall
from .._step.fused import Schedules

_OPTAX_BLOCK = 4096


class _OptaxCurve:
    """An optax schedule, on `t - 1`. One eager call costs many small steps, so it gets blocks."""

    def __init__(self, schedule: Callable[[Any], Any], total: int) -> None:
        self._schedule, self._total = schedule, total
        self._first = -1
        self._values: list[Any] | None = []  # `None` once it has refused a block.

    def __call__(self, t: int) -> Any:
        # Blocks lie on a fixed grid, so a value does not depend on where calls are cut.
        offset = (t - 1) % _OPTAX_BLOCK
        if self._values is not None and self._first != t - 1 - offset:
            self._first = t - 1 - offset
            self._values = self._block()
        return self._schedule(t - 1) if self._values is None else self._values[offset]

    def _block(self) -> list[Any] | None:
        counts = np.minimum(self._first + np.arange(_OPTAX_BLOCK), self._total - 1)
        try:
            # Given the array itself, a user's piece in `join_schedules` might reduce over it.
            return np.asarray(jax.vmap(self._schedule)(jax.device_put(counts))).tolist()
        except Exception:  # Plain Python inside it. A real fault recurs in the single call.
            return None


class Scheduler:
    def __init__(self, plan: Plan) -> None:
        self._varying = [binding for binding in plan.bindings if binding.varies]
        self._curves = [_curve_of(binding, plan.horizon.total) for binding in self._varying]
        self._slots, self._length = plan.training.slots, plan.training.table_steps
        put = plan.task.placement.put
        written = {slot for binding in self._varying for slot in binding.writes}
        self._idle = Schedules(
            [put(np.zeros((self._length, *s.type.shape), s.type.dtype)) for s in self._slots],
            put(np.array([slot in written for slot in self._slots], bool)),
            put(np.asarray(1 - (plan.settings.ema or 0), jnp.result_type(float))),
        )

    def values(
        self, done: int, steps: int, stalls: Mapping[str, Stall]
    ) -> tuple[int, dict[Binding, np.ndarray], BaseException | None]:
        """For the steps after `done`: how many have values, those values, and why no more do."""
        if not self._varying:
            return steps, {}, None
        rows: list[tuple[Any, ...]] = []
        error: BaseException | None = None
        upcoming = range(done + 1, done + steps + 1)
        try:
            rows.extend(zip(*(map(curve, upcoming) for curve in self._curves), strict=False))
            if len(rows) < steps:
                raise SetupError(f"A schedule raised StopIteration at step {done + len(rows) + 1}.")
        except BaseException as raised:
            error = raised
        steps, values = len(rows), {}
        for binding, column in zip(self._varying, zip(*rows, strict=True), strict=False):
            converted = _fit_rows(binding, column)
            if len(converted) < steps:
                steps = len(converted)
                error = binding.unfit(column[steps], f"at step {done + steps + 1}")
            if binding.plateau:
                converted = converted * stalls.get(str(binding.key), Stall()).scale
            values[binding] = converted
        return steps, values if steps else {}, error

    def tables(self, values: Mapping[Binding, np.ndarray]) -> Schedules:
        """Only what varies is sent. The other tables are on the device already."""
        tables: dict[Any, Any] = dict(zip(self._slots, self._idle.tables, strict=True))
        for binding, column in values.items():
            for slot, factor in binding.writes.items():
                tables[slot] = np.zeros((self._length, *slot.type.shape), slot.type.dtype)
                tables[slot][: len(column)] = column if factor == 1 else column * factor
        return self._idle._replace(tables=list(tables.values()))


def _fit_rows(binding: Binding, column: Sequence[Any]) -> np.ndarray:
    """The values converted, up to the first that is unfit."""
    if (converted := binding.converted(column)) is not None:
        return converted
    rows = []
    for value in column:
        if (row := binding.converted([value])) is None:
            break
        rows.append(row[0])
    return np.array(rows)


def _curve_of(binding: Binding, total: int) -> Callable[[int], Any]:
    curve = binding.curve
    if curve is None:
        return lambda t: binding.constant
    if binding.counts_from_zero:
        return _OptaxCurve(curve, total)

    def copying(t: int) -> Any:
        """An array is copied at once, in case the schedule refills it for the next step."""
        value = curve(t)
        return value if type(value) is float else _copied(value)

    return copying


def _copied(value: Any) -> Any:
    array = as_array(value)
    return copy.deepcopy(value) if array is None else np.array(array)
