"""A sweep's grid: the plan of each member, and how many can share one program call."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._arrays import bits_of, is_key, total_bytes
from .._data.feeds import ArrayFeed, device_bytes
from .._errors import SetupError
from .._experiment.checks import check_values
from .._experiment.experiment import Experiment, with_values
from .._experiment.markers import Marker, names_marked
from .._placement import digest
from .._secrets import holds_a_secret, slow_hash
from .._snapshot import Snapshot
from .._step.rule import named_optimizers
from ..optim._groups import Recipe
from .bindings import Binding
from .keys import RATE, Key, Resolver, Target, read_keys
from .optimizers import Site
from .overwriting import overwritten_pair, sets_field
from .plan import Plan, make_plan, trace
from .settings import NAMES, Settings

Point = Sequence[Key]
"""One member: each swept key, with its value there."""

_SEED = ("seed",)
# On CPU, stacking pays only where a step is mostly overhead, and the run outlasts the compile.
_STACKED_FLOPS_ON_CPU = 1_000_000
_STACKED_STEPS_ON_CPU = 200_000
_MOST_STACKED_ON_CPU = 32


@dataclasses.dataclass
class Grid:
    experiment: Experiment
    loader: Any
    settings: Settings
    sources: Mapping[str, str]
    points: list[Point]
    _first: Plan | None = None

    @staticmethod
    def points_of(over: Mapping[str, Any] | None) -> list[Point]:
        if not isinstance(over, Mapping) or not (keys := read_keys(over)):
            raise SetupError("over= must be a dict from keys to their lists of values.")
        return list(itertools.product(*map(_axis, keys)))

    def member(self, index: int) -> tuple[Plan, Snapshot]:
        experiment, settings = self._varied(self.points[index])
        if settings.run_dir is not None:
            folder = self._folder(Path(settings.run_dir), self.points[index])
            settings = dataclasses.replace(settings, run_dir=folder)

        def rebind(bindings: list[Binding], resolver: Resolver, bind: Any) -> list[Binding]:
            # The first member checks every value, so that no mistake waits for its turn.
            for point in self.points if self._first is None else ():
                self._varied(point)
                self._rebound(point, bindings, resolver, bind)
            return self._rebound(self.points[index], bindings, resolver, bind)

        plan, start = make_plan(
            experiment, self.loader, settings, self.sources, data_of=self._first, rebind=rebind
        )
        if self._first is None:
            self._check_not_overwritten(plan.horizon.total)
        elif _traces_alike(plan, self._first):
            plan = dataclasses.replace(
                plan, training=self._first.training, inference=self._first.inference
            )
        trace(plan, start.state)
        self._first = self._first or plan
        return plan, start

    def _folder(self, parent: Path, point: Point) -> Path:
        """Named by its values, so that a resume with a changed grid cannot mix members up."""
        clear = parent / ",".join(sorted(f"{key}={_label(key.value)}" for key in point))
        if clear.expanduser().exists():  # Version 0.1 named secret values too.
            return clear
        return parent / ",".join(sorted(f"{key}={self._public_label(key)}" for key in point))

    def _public_label(self, key: Key) -> str:
        if holds_a_secret(key.value, str(key), self.experiment):
            return slow_hash(_label(key.value), salt=str(key))
        return _label(key.value)

    def _varied(self, point: Point) -> tuple[Experiment, Settings]:
        """Device values go into the experiment itself, where host hooks see them too."""
        device = names_marked(type(self.experiment), Marker.DEVICE)
        for key in point:
            if key.path != _SEED and str(key) in NAMES and key.name not in device:
                raise SetupError(
                    f"'{key}' is a setting, and a sweep's members share all settings but seed. "
                    "Call train or sweep once for each value."
                )
        named = {k.name: k.value for k in point if k.path[0] != "opt" and k.path != _SEED}
        experiment = with_values(self.experiment, {k: v for k, v in named.items() if k in device})
        check_values(experiment)
        seed = next((key.value for key in point if key.path == _SEED), self.settings.seed)
        return experiment, dataclasses.replace(self.settings, seed=seed)

    def _rebound(
        self,
        point: Point,
        bindings: list[Binding],
        resolver: Resolver,
        bind: Callable[[Target], Binding],
    ) -> list[Binding]:
        for target in resolver.targets([key for key in point if key.path != _SEED]):
            if target.sites is not None:
                bindings = _overridden(bindings, bind(target))
            elif self.settings.schedules is not None:
                _check_unscheduled(target.key, bindings)
        return bindings

    def _check_not_overwritten(self, total: int) -> None:
        """Refuses a swept Device field if `schedules()` gives two of its values the same run."""
        if self.settings.schedules is not None:
            return
        device = names_marked(type(self.experiment), Marker.DEVICE)
        swept = [key for key in self.points[0] if _is_device(key, device)]
        for key in swept:
            for line in self._lines_along(key, swept):
                members = [self._varied(point)[0] for point in line]
                pair = overwritten_pair(members, key.name, total)
                if pair is not None:
                    one, other = (
                        self._public_label(Key(key.path, getattr(members[i], key.name)))
                        for i in pair
                    )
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


def _is_device(key: Key, device_fields: Iterable[str]) -> bool:
    return key.path != _SEED and any(sets_field(key, name) for name in device_fields)


def _check_unscheduled(key: Key, bindings: Iterable[Binding]) -> None:
    """For `schedules=`, which is one for all members and so cannot follow a member's value."""
    for binding in bindings:
        if binding.target.sites is None and binding.key.name == key.name:
            raise _bound_twice(key, binding)


def _axis(key: Key) -> list[Key]:
    is_listed = np.iterable(key.value) and not isinstance(key.value, str | Set)
    values = list(key.value) if is_listed else []
    if not values or any(callable(v) and not isinstance(v, eqx.Module) for v in values):
        raise SetupError(f"over['{key}'] must be a list of values, not {key.value!r:.60}.")
    label, count = collections.Counter(map(_label, values)).most_common(1)[0]
    if count > 1:
        raise SetupError(f"over['{key}'] holds {label} twice. For repeats, sweep 'seed' too.")
    return [Key(key.path, value) for value in values]


def _label(value: Any) -> str:
    """A number as it is written, and anything else as a checksum of its arrays."""
    if isinstance(value, str) or (eqx.is_array_like(value) and not np.ndim(bits_of(value))):
        return str(value).removesuffix(".0")
    return f"{digest(value):08x}"


def _bound_twice(key: Key, binding: Binding) -> SetupError:
    return SetupError(
        f"'{key}' is swept, but the schedule '{binding.key}' would overwrite each value. "
        "Remove one of the two."
    )


def _overridden(bindings: Sequence[Binding], swept: Binding) -> list[Binding]:
    """A swept value replaces a constant, and rescales a curve of rates or a group's own rate."""
    key, left, base = swept.key, dict(swept.writes), {}
    for site in swept.target.sites or ():
        if key.field in site.fixed:
            raise SetupError(f"'{key}' is fixed at setup, so each value is a different program.")
        if key.field in site.scheduled:
            raise SetupError(
                f"'{key}' cannot be swept, as the optimizer's config makes it a schedule. Give "
                "the config a number, and move the curve to schedules()."
            )
        base |= {i: _base_rate(site, i) for i in site.positions[key.field] if swept.is_rate}
    kept = []
    for binding in bindings:
        writes, is_narrower = dict(binding.writes), len(binding.key.prefix) > len(key.prefix)
        for slot in writes.keys() & left.keys():
            if not (binding.varies or is_narrower):
                del writes[slot]
            elif swept.is_rate:
                writes[slot] *= float(swept.constant) / base[slot.position]
                del left[slot]
            elif is_narrower and len(left) > 1:
                del left[slot]
            else:
                raise _bound_twice(key, binding)
        if writes or not binding.writes:
            kept.append(dataclasses.replace(binding, writes=writes))
    return [*kept, dataclasses.replace(swept, writes=left)]


def _base_rate(site: Site, position: int) -> float:
    return float(site.initial[position] if site.group is None else site.group.rule.fields[RATE])


def _traces_alike(one: Plan, other: Plan) -> bool:
    """A cheap test that spares a trace. Where it fails, the lowered programs are compared."""
    if _input_types(one) != _input_types(other):
        return False
    statics = _statics(one)
    other_statics = _statics(other)
    # `1`, `1.0` and `True` are equal, and so are the two zeros, yet each traces differently.
    return bool(eqx.tree_equal(statics, other_statics)) and repr(statics) == repr(other_statics)


def _input_types(plan: Plan) -> tuple[object, ...]:
    return plan.task.context_types, plan.training.carry_types, plan.training.slots


def _statics(plan: Plan) -> list[object]:
    """All that a trace reads from a member besides its inputs."""
    task = plan.task
    statics: list[object] = [
        (skeleton.structure, skeleton.static, skeleton.holes)
        for skeleton in (task.model, task.layer_state, task.fields.skeleton)
    ]
    skeleton = plan.training.mode.optimizers
    for path, optimizer in named_optimizers(skeleton.fill([0] * len(skeleton.holes))).items():
        statics.append((path, _recipe_statics(optimizer.blueprint.recipe)))
    return statics


def _recipe_statics(recipe: Recipe | None) -> object:
    if recipe is None:
        return object()  # A raw transformation equals no other.
    groups = [
        (name, vars(group) | {"rule": (group.rule.factory, group.rule.fields, group.rule.fixed)})
        for name, group in recipe.groups.items()
    ]
    return recipe.clip, recipe.dtype, groups


def obstacle_to_stacking(plan: Plan, start: Snapshot) -> str | None:
    """Members cross the host as NumPy, and either share one stream or index resident data."""
    obstacles = {
        "a mesh, or a model on a device of its own": plan.task.placement.replicated is not None,
        "an ArrayLoader too large for the device, or a shuffled subclass of one": (
            isinstance(plan.feed, ArrayFeed) and not plan.feed.first.resident
        ),
        "a PRNG key in the model, the optimizer or a Device field": any(
            map(is_key, jax.tree.leaves((start.state, plan.task.context)))
        ),
        "a line search": plan.training.mode.reuses_gradients,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def results_fit(plan: Plan, start: Snapshot, members: int) -> bool:
    """Whether the finished members can all stay on the device."""
    memory = device_bytes(plan.task.placement)
    return memory is None or members * total_bytes(start.state) <= memory // 4


def stack_size(plan: Plan, start: Snapshot, members: int) -> int:
    """Chosen from the program, never from timing. Parts are equal, so all share one program."""
    placement = plan.task.placement
    flops, traffic = plan.training.for_block(plan.feed.first).arithmetic
    memory = device_bytes(placement)
    if memory is None:
        steps = members * plan.horizon.total * plan.horizon.accum
        pays = flops <= _STACKED_FLOPS_ON_CPU and steps >= _STACKED_STEPS_ON_CPU
        most = _MOST_STACKED_ON_CPU if pays or not plan.feed.rewinds else 1
    else:
        most = max(1, memory // 4 // (traffic + total_bytes((start.state, plan.task.context))))
    return math.ceil(members / math.ceil(members / most))
