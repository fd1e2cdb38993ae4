"""Calling the schedules, and turning their values into the program's tables."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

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
        self._first, self._values = -1, []
        self._vectorises = True

    def __call__(self, t: int) -> Any:
        # Blocks lie on a fixed grid, so a value does not depend on where calls are cut.
        offset = (t - 1) % _OPTAX_BLOCK
        if self._vectorises and self._first != t - 1 - offset:
            self._first = t - 1 - offset
            counts = np.minimum(self._first + np.arange(_OPTAX_BLOCK), self._total - 1)
            self._vectorises = False
            with contextlib.suppress(TypeError, ValueError):  # A Python `if` inside it.
                values = np.asarray(self._schedule(counts.astype(np.int32)))
                self._values = np.broadcast_to(values, counts.shape).tolist()
                self._vectorises = True
        return self._values[offset] if self._vectorises else self._schedule(t - 1)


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
            converted = binding.converted(column)
            if converted is None:
                bad = next(i for i, x in enumerate(column) if binding.converted([x]) is None)
                if bad < steps:
                    steps, error = bad, binding.unfit(column[bad], f"at step {done + bad + 1}")
                converted = binding.converted(column[:bad])
            if converted is not None and binding.plateau:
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


def _curve_of(binding: Binding, total: int) -> Callable[[int], Any]:
    curve = binding.curve
    if curve is None:
        return lambda t: binding.constant
    if binding.counts_from_zero:
        return _OptaxCurve(curve, total)
    # An array is copied at once, in case the schedule refills it for the next step.
    return (lambda t: np.array(curve(t))) if binding.type.shape else curve
