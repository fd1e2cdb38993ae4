"""Calling the schedules, and turning their values into the program's tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._errors import SetupError
from .._plan.bindings import Binding
from .._plan.plan import Plan
from .._plan.stepwise import stepwise
from .._snapshot import Stall
from .._step.inputs import Schedules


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
            with self._varying[0].generation.entered():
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
    if binding.curve is None:
        return lambda t: binding.constant
    return stepwise(binding.curve, total)
