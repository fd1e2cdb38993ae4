"""Calling the schedules, and turning their values into the program's tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.errors import SetupError
from .._core.placement import Placement
from .._progress.monitor import Stall
from .._step.inputs import Schedules
from .._step.state import Slot
from .bindings import Binding, Curve
from .bound import BoundSchedules
from .stepwise import stepwise
from .targets import AverageTarget


class ScheduledValues(NamedTuple):
    """What the schedules gave for some steps in a row.

    Attributes:
        steps: How many steps have values.
        columns: For each binding that varies, at least that many.
        error: Why there are no more, if more were asked for.
    """

    steps: int
    columns: Mapping[Binding, np.ndarray]
    error: BaseException | None = None


class Scheduler:
    """Calls a run's schedules during one `train`, once for each step and in order."""

    def __init__(self, schedules: BoundSchedules, total: int, placement: Placement) -> None:
        self._bindings = schedules.bindings
        self._slots = schedules.slots
        self._rows = schedules.rows
        self._varying = [binding for binding in self._bindings if binding.varies]
        self._curves = [_curve_of(binding, total) for binding in self._varying]
        written = {slot for binding in self._varying for slot in binding.writes}
        decay = schedules.ema or 0
        for binding in self._bindings:
            if isinstance(binding.target, AverageTarget) and binding.constant is not None:
                decay = binding.constant
        # These stay on the device. A round sends only the tables of what varies.
        self._idle = Schedules(
            tables=[placement.put(self._empty_table(slot)) for slot in self._slots],
            varies=placement.put(np.array([slot in written for slot in self._slots], bool)),
            ema_rates=placement.put(self._ema_rates(np.full(self._rows, decay))),
        )

    def values(self, done: int, steps: int, stalls: Mapping[str, Stall]) -> ScheduledValues:
        """For that many steps after the first `done`, or up to the first that has no fit value."""
        if not self._varying:
            return ScheduledValues(steps, {})
        rows, error = self._called(range(done + 1, done + steps + 1))
        steps = len(rows)
        columns = {}
        for binding, column in zip(self._varying, zip(*rows, strict=True), strict=False):
            converted = _fit_rows(binding, column)
            if len(converted) < steps:
                steps = len(converted)
                error = binding.unfit(column[steps], f"at step {done + steps + 1}")
            if binding.plateau:
                converted = converted * stalls.get(str(binding.key), Stall()).scale
            columns[binding] = converted
        return ScheduledValues(steps, columns if steps else {}, error)

    def tables(self, values: ScheduledValues) -> Schedules:
        """The values as the program takes them."""
        tables: dict[Slot, Array | np.ndarray] = dict(
            zip(self._slots, self._idle.tables, strict=True)
        )
        ema_rates = self._idle.ema_rates
        for binding, column in values.columns.items():
            if isinstance(binding.target, AverageTarget):
                ema_rates = self._ema_rates(column)
            for slot, factor in binding.writes.items():
                table = self._empty_table(slot)
                table[: len(column)] = column if factor == 1 else column * factor
                tables[slot] = table
        return Schedules(list(tables.values()), self._idle.varies, ema_rates)

    def series(self, values: ScheduledValues, steps: int) -> dict[str, np.ndarray]:
        """What the history records of the first `steps` of these values."""
        return {
            binding.target.series: self._as_applied(binding, values, steps)
            for binding in self._bindings
            if binding.target.series is not None
            if binding.writes or isinstance(binding.target, AverageTarget)
        }

    def device_values(self, values: ScheduledValues, step: int) -> dict[str, np.ndarray]:
        """The scheduled Device fields at one of these steps, which count from 1."""
        return {
            binding.target.device_field: self._as_applied(binding, values, step)[-1]
            for binding in self._bindings
            if binding.target.device_field is not None
        }

    def _called(self, steps: range) -> tuple[list[tuple[object, ...]], BaseException | None]:
        """A row of values for each step, up to an exception."""
        rows: list[tuple[object, ...]] = []
        try:
            with self._varying[0].generation.entered():
                rows.extend(zip(*(map(curve, steps) for curve in self._curves), strict=False))
            if len(rows) < len(steps):
                raise SetupError(f"A schedule raised StopIteration at step {steps[len(rows)]}.")
        except BaseException as error:
            return rows, error
        return rows, None

    def _as_applied(self, binding: Binding, values: ScheduledValues, steps: int) -> np.ndarray:
        column = values.columns[binding][:steps] if binding.varies else np.asarray(binding.constant)
        return np.broadcast_to(column, (steps, *binding.type.shape)).astype(binding.type.dtype)

    def _empty_table(self, slot: Slot) -> np.ndarray:
        return np.zeros((self._rows, *slot.type.shape), slot.type.dtype)

    def _ema_rates(self, decays: np.ndarray) -> np.ndarray:
        """Subtracted here in double precision, as float32 would round a decay of 0.99999."""
        rates = np.ones(self._rows, jnp.result_type(float))
        rates[: len(decays)] = 1 - decays
        return rates


def _fit_rows(binding: Binding, column: Sequence[object]) -> np.ndarray:
    """The values converted, up to the first that is unfit."""
    if (converted := binding.converted(column)) is not None:
        return converted
    rows = []
    for value in column:
        if (row := binding.converted([value])) is None:
            break
        rows.append(row[0])
    return np.array(rows)


def _curve_of(binding: Binding, total: int) -> Curve:
    if binding.curve is None:
        return lambda step: binding.constant
    return stepwise(binding.curve, total)
