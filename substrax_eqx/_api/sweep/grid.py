"""A sweep's grid, and the plan of each member."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeAlias

import equinox as eqx
import numpy as np

from ..._core.arrays import bits_of
from ..._core.checksums import digest
from ..._core.errors import SetupError
from ..._core.placement import Placement
from ..._core.secrets import holds_a_secret, redacted, slow_hash
from ..._experiment.checks import check_values
from ..._experiment.chosen import ChosenSettings
from ..._experiment.experiment import Experiment, with_values
from ..._experiment.markers import Marker, names_marked
from ..._experiment.settings import SETTINGS
from ..._progress.snapshot import Snapshot
from ..._schedules.bindings import Binder, Binding
from ..._schedules.keys import AVERAGE, Key, read_keys
from ..._schedules.targets import AverageTarget, OptimizerTarget
from ..assembly.plan import Plan, RunData
from ..assembly.setup import plan_in_directory, traced
from ..assembly.sharing import with_programs_of
from .overwriting import overwritten_pair, sets_field
from .rebinding import bound_twice, overridden

Point: TypeAlias = Sequence[Key]
"""One member: each swept key, with its value there."""

_SEED = ("seed",)


class Grid:
    """Plans the members of a sweep, which share the first one's data and programs.

    Attributes:
        experiment: The one that each member varies.
        chosen: The settings that they share.
        points: The members, in `itertools.product` order.
    """

    def __init__(
        self,
        experiment: Experiment,
        loader: object,
        chosen: ChosenSettings,
        over: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(over, Mapping) or not (keys := read_keys(over)):
            raise SetupError("over= must be a dict from keys to their lists of values.")
        self.experiment = experiment
        self.chosen = chosen
        self.points: list[Point] = list(itertools.product(*map(self._axis, keys)))
        self._loader = loader
        self._device_fields = names_marked(type(experiment), Marker.DEVICE)
        self._first: Plan | None = None

    def member(self, index: int) -> tuple[Plan, Snapshot]:
        """The first call checks every value, so that no mistake waits for its turn."""
        point = self.points[index]
        first = self._first
        experiment, chosen = self._varied(point)
        if (run_dir := chosen.values["run_dir"]) is not None:
            chosen = chosen.overridden(run_dir=self._folder(Path(run_dir), point))

        def rebind(bindings: list[Binding], binder: Binder) -> list[Binding]:
            for other in self.points if first is None else ():
                self._varied(other)
                self._rebound(other, bindings, binder)
            return self._rebound(point, bindings, binder)

        def open_data(placement: Placement) -> RunData:
            if first is None:
                return RunData.opened(self._loader, chosen.values, placement)
            source = first.data.source.reseeded(chosen.values["seed"])
            return dataclasses.replace(first.data, source=source)

        def finish(plan: Plan) -> Plan:
            if first is None:
                self._check_not_overwritten(plan.horizon.total)
                return traced(plan)
            return traced(with_programs_of(plan, first))

        plan, start = plan_in_directory(experiment, chosen, open_data, rebind, finish)
        self._first = first or plan
        return plan, start

    def _axis(self, key: Key) -> list[Key]:
        is_listed = np.iterable(key.value) and not isinstance(key.value, str | Set)
        values = list(key.value) if is_listed else []
        if not values or any(callable(v) and not isinstance(v, eqx.Module) for v in values):
            given = redacted(key.value, key.name, self.experiment)
            raise SetupError(f"over['{key}'] must be a list of values, not {given!r:.60}.")
        axis = [Key(key.path, value) for value in values]
        label, count = collections.Counter(map(self._public_label, axis)).most_common(1)[0]
        if count > 1:
            raise SetupError(f"over['{key}'] holds {label} twice. For repeats, sweep 'seed' too.")
        return axis

    def _folder(self, parent: Path, point: Point) -> Path:
        """Named by its values, so that a resume with a changed grid cannot mix members up."""
        clear = parent / ",".join(sorted(f"{key}={_label(key.value)}" for key in point))
        if clear.expanduser().exists():  # Format 1 named secret values too.
            return clear
        return parent / ",".join(sorted(f"{key}={self._public_label(key)}" for key in point))

    def _public_label(self, key: Key) -> str:
        if holds_a_secret(key.value, str(key), self.experiment):
            return slow_hash(_label(key.value), salt=str(key))
        return _label(key.value)

    def _is_device(self, key: Key) -> bool:
        return key.path != _SEED and any(sets_field(key, name) for name in self._device_fields)

    def _varied(self, point: Point) -> tuple[Experiment, ChosenSettings]:
        """Device values go into the experiment itself, where host hooks see them too."""
        fields = {key.name: key.value for key in point if self._is_device(key)}
        settings = {}
        for key in point:
            if self._is_device(key) or str(key) not in SETTINGS:
                continue
            if key.path not in (_SEED, (AVERAGE,)):
                raise SetupError(
                    f"'{key}' is a setting, and a sweep's members share all settings but seed and "
                    "ema. Call train or sweep once for each value."
                )
            settings[key.name] = key.value
        experiment = with_values(self.experiment, fields)
        check_values(experiment)
        return experiment, self.chosen.overridden(**settings)

    def _rebound(self, point: Point, bindings: list[Binding], binder: Binder) -> list[Binding]:
        # `schedules=` is one for all members, so it cannot follow a member's Device field.
        is_shared = self.chosen.values["schedules"] is not None
        for target in binder.resolver.targets([key for key in point if key.path != _SEED]):
            if isinstance(target, OptimizerTarget):
                bindings = overridden(bindings, binder.bind_target(target))
            elif is_shared or isinstance(target, AverageTarget):
                for binding in bindings:
                    if binding.target.series == target.series:
                        raise bound_twice(target.key, binding)
        return bindings

    def _check_not_overwritten(self, total: int) -> None:
        """Refuses a swept Device field if `schedules()` gives two of its values the same run."""
        if self.chosen.values["schedules"] is not None:
            return
        swept = [key for key in self.points[0] if self._is_device(key)]
        for key in swept:
            for line in self._lines_along(key, swept):
                members = [self._varied(point)[0] for point in line]
                if (pair := overwritten_pair(members, key.name, total)) is not None:
                    twins = (Key(key.path, getattr(members[i], key.name)) for i in pair)
                    one, other = map(self._public_label, twins)
                    raise SetupError(
                        f"'{key}' is swept, but schedules() would overwrite it: at {one} and at "
                        f"{other} it gives the same values. Make the schedule follow "
                        f"self.{key.name}, remove it, or sweep values that it tells apart."
                    )

    def _lines_along(self, key: Key, swept: Sequence[Key]) -> list[list[Point]]:
        """For each combination of the other keys in `swept`, a point for each value of `key`."""
        others = [other.path for other in swept if other.path != key.path]
        lines: dict[tuple[str, ...], dict[str, Point]] = collections.defaultdict(dict)
        for point in self.points:
            labels = {own.path: _label(own.value) for own in point}
            lines[tuple(labels[path] for path in others)].setdefault(labels[key.path], point)
        return [list(line.values()) for line in lines.values() if len(line) > 1]


def _label(value: Any) -> str:
    """A number as it is written, and anything else as a checksum of its arrays."""
    if isinstance(value, str) or (eqx.is_array_like(value) and not np.ndim(bits_of(value))):
        return str(value).removesuffix(".0")
    return f"{digest(value):08x}"
