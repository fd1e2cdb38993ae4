"""All of a run's schedules together, and the tables that the program needs for them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from .._core.arrays import is_key, total_bytes
from .._step.state import Slot
from .bindings import Binding
from .sites import Site
from .targets import AverageTarget, Writable

_MOST_ROWS = 1024
_MOST_TABLE_BYTES = 16 << 20
_FEWEST_ROWS = 2  # With one, XLA would fold the indexing away, and might round differently.


@dataclasses.dataclass(frozen=True, eq=False)
class BoundSchedules:
    """A run's schedules.

    Attributes:
        bindings: One for each key.
        sites: Every rule and clip of the optimizers, whether or not a key reaches it.
        inputs: What the keys write to.
        ema: The decay of the moving average, unless a key gives it.
    """

    bindings: Sequence[Binding]
    sites: Sequence[Site]
    inputs: Writable
    ema: float | None

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        """Every scalar that could be scheduled has one, so adding a schedule compiles nothing."""
        possible = [
            self.inputs.optimizer_slot(position)
            for site in self.sites
            for field in site.positions.keys() - site.rule.scheduled
            for position in site.positions[field]
        ]
        possible += map(self.inputs.device_slot, self.inputs.fields.positions.values())
        scalars = {slot for slot in possible if not (slot.type.shape or is_key(slot.type))}
        bound = {slot for binding in self.bindings for slot in binding.writes}
        return tuple(sorted(scalars | bound, key=lambda slot: (slot.in_optimizer, slot.position)))

    @functools.cached_property
    def rows(self) -> int:
        """The steps that the tables hold, which is the longest that a round can be."""
        row_bytes = total_bytes([slot.type for slot in self.slots])
        return max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_TABLE_BYTES // max(row_bytes, 1)))

    @property
    def keeps_average(self) -> bool:
        return bool(self.ema) or any(isinstance(b.target, AverageTarget) for b in self.bindings)

    @property
    def on_plateau(self) -> list[Binding]:
        return [binding for binding in self.bindings if binding.plateau]

    @property
    def varying_device_fields(self) -> set[str]:
        names = (binding.target.device_field for binding in self.bindings if binding.varies)
        return {name for name in names if name is not None}

    @property
    def device_constants(self) -> dict[str, np.ndarray]:
        """The Device fields that a key sets to a constant."""
        return {
            binding.target.device_field: np.asarray(binding.constant, binding.type.dtype)
            for binding in self.bindings
            if binding.target.device_field is not None and binding.constant is not None
        }

    @functools.cached_property
    def optimizer_constants(self) -> Mapping[int, np.ndarray]:
        """The optimizers' leaves that a key sets to a constant, by position."""
        return {
            slot.position: np.asarray(binding.constant * factor, slot.type.dtype)
            for binding in self.bindings
            if binding.constant is not None
            for slot, factor in binding.writes.items()
            if slot.in_optimizer
        }

    @functools.cached_property
    def hyperparameters(self) -> Mapping[int, float | None]:
        """Each injected number by its position among those leaves, or `None` where it varies."""
        varying = [binding for binding in self.bindings if binding.varies]
        written = {s.position for binding in varying for s in binding.writes if s.in_optimizer}
        values: dict[int, float | None] = {}
        for site in self.sites:
            for field, positions in site.positions.items():
                for i in positions:
                    value = self.optimizer_constants.get(i, site.rule.initial[i - site.offset])
                    values[i] = None
                    if not (field in site.rule.scheduled or i in written or np.ndim(value)):
                        values[i] = float(np.real(np.asarray(value)))
        return values
