"""What a schedule writes to: a Device field, fields of the optimizer, or the average's decay."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._core.arrays import is_key
from .._core.errors import SetupError
from .._experiment.describe import shown_field
from .._experiment.device_fields import DeviceFields
from .._step.state import Slot
from ..optim._description import CLIP_FIELDS
from .keys import RATE, Key
from .sites import Site

_ROUNDING = 1e-12  # A rate that decays to zero may land just below it.
_NEVER_NEGATIVE = (RATE, "weight_decay", *CLIP_FIELDS.values())
_MOST_SITES_NAMED = 4


class Writable(NamedTuple):
    """The inputs of the step that hold what schedules write."""

    fields: DeviceFields
    optimizer: Sequence[jax.ShapeDtypeStruct]  # The types of the optimizers' leaves.

    def device_slot(self, position: int) -> Slot:
        return Slot(in_optimizer=False, position=position, type=self.fields.types[position])

    def optimizer_slot(self, position: int) -> Slot:
        leaf = self.optimizer[position]
        type_ = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return Slot(in_optimizer=True, position=position, type=type_)


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """A key, resolved."""

    key: Key

    @property
    @abc.abstractmethod
    def series(self) -> str | None:
        """The name of its values in the history. `None` where the step itself records them."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """What the report says it resolves to."""

    @property
    def device_field(self) -> str | None:
        """The name of the Device field that it sets, if it sets one."""
        return None

    @property
    def is_rate(self) -> bool:
        return False

    @property
    def limits(self) -> str:
        """What `admits` asks for, to be appended to a description of the value."""
        return ""

    def admits(self, values: np.ndarray) -> np.ndarray | bool:
        """Which of these values, none of them NaN, it can take."""
        return True

    @abc.abstractmethod
    def writes(self, inputs: Writable) -> Mapping[Slot, float]:
        """Each slot that it writes, with the factor that it applies to the value."""


class DeviceTarget(Target):
    """A Device field of the experiment."""

    @property
    def series(self) -> str:
        return f"device/{self.key.name}"

    @property
    def label(self) -> str:
        return "Device field"

    @property
    def device_field(self) -> str:
        return self.key.name

    def writes(self, inputs: Writable) -> Mapping[Slot, float]:
        position = inputs.fields.positions.get(self.key.name)
        if position is None or is_key(inputs.fields.types[position]):
            held = shown_field(inputs.fields.experiment, self.key.name)
            raise SetupError(
                f"'{self.key}' cannot be scheduled: the field holds {held}, not a number or an "
                "array of them."
            )
        return {inputs.device_slot(position): 1.0}


@dataclasses.dataclass(frozen=True)
class OptimizerTarget(Target):
    """One field of some rules. It has no sites where more specific keys have taken them all."""

    sites: Sequence[Site]

    @property
    def series(self) -> str | None:
        if self.is_rate:
            return None
        return "/".join(("opt", self.key.name, *self.key.prefix))

    @property
    def label(self) -> str:
        if len(self.sites) > _MOST_SITES_NAMED:
            return f"opt: {len(self.sites)} groups"
        return f"opt: {', '.join(site.label for site in self.sites) or 'nothing (overridden)'}"

    @property
    def is_rate(self) -> bool:
        return self.key.field == RATE

    @property
    def limits(self) -> str:
        limits = "" if self._is_clip else ", finite"
        if self.key.field in _NEVER_NEGATIVE:
            limits += ", not negative"
        return limits

    def admits(self, values: np.ndarray) -> np.ndarray:
        admitted = np.isfinite(values) | self._is_clip
        if self.key.field in _NEVER_NEGATIVE:
            admitted &= np.real(values) > -_ROUNDING
        return admitted

    def writes(self, inputs: Writable) -> Mapping[Slot, float]:
        return {
            inputs.optimizer_slot(position): self._factor(site)
            for site in self.sites
            for position in site.positions.get(self.key.field, ())
        }

    @property
    def _is_clip(self) -> bool:
        return self.key.field in CLIP_FIELDS.values()

    def _factor(self, site: Site) -> float:
        # In manual mode, a key that names the group itself gives that group's rate.
        is_absolute = bool(site.owner) and self.key.prefix == site.path
        if self.is_rate and not is_absolute:
            return site.rule.ratio
        return 1.0


class AverageTarget(Target):
    """The decay of the moving average. It has a table of its own, and no slot."""

    @property
    def series(self) -> str:
        return self.key.name

    @property
    def label(self) -> str:
        return "moving average"

    @property
    def limits(self) -> str:
        return ", at least 0 and below 1"

    def admits(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values < 1)

    def writes(self, inputs: Writable) -> Mapping[Slot, float]:
        return {}
