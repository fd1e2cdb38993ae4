"""Finding out, by running the schedules, whether they overwrite a swept Device field.

A member's own schedules are called once for each step, so the ones run here are built apart.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..._compile.freshness import current_code
from ..._core.arrays import as_array
from ..._experiment.experiment import Experiment
from ..._schedules.bindings import curve_from
from ..._schedules.curves import Plateau
from ..._schedules.keys import Key, read_keys
from ..._schedules.stepwise import stepwise

_UNSCHEDULED = ()  # The path of a field that no schedule sets.
_FIRST_STEPS = 4096
_MOST_LATER_STEPS = 200

Probe = Callable[[int], Hashable]
"""From a step to what a schedule gives there, in a form that can be compared."""


def overwritten_pair(
    members: Sequence[Experiment], field: str, total: int
) -> tuple[int, int] | None:
    """Two members whose schedules set `field`, and give them the same values throughout.

    Args:
        members: Experiments that differ in `field` alone.
        field: The name of a Device field.
        total: The horizon.

    Returns:
        Their positions in `members`, or `None` if the schedules tell all members apart.
    """
    with current_code("schedule"):
        return _first_twins([_entries_of(member, field) for member in members], field, total)


def _first_twins(
    entries: Sequence[dict[str, Key]], field: str, total: int
) -> tuple[int, int] | None:
    if all(own[field].path == _UNSCHEDULED for own in entries):
        return None
    # The field's own schedule comes first: it nearly always settles the matter at step 1.
    names = dict.fromkeys([field, *(name for own in entries for name in own)])
    alike = [list(range(len(entries)))]
    for name in names:
        probes = {i: _probe(entries[i].get(name), total) for group in alike for i in group}
        for step in _steps_to_try(total):
            alike = [part for group in alike for part in _split(group, probes, step)]
            if not alike:
                return None
    return alike[0][0], alike[0][1]


def sets_field(key: Key, field: str) -> bool:
    """Whether this schedule key names that Device field."""
    return key.path in ((field,), ("device", field))


def _entries_of(member: Experiment, field: str) -> dict[str, Key]:
    """The member's schedules by name. Where none sets `field`, it is a constant."""
    entries = {field: Key(_UNSCHEDULED, getattr(member, field))}
    for key in read_keys(member.schedules()):
        if sets_field(key, field):
            entries[field] = key
        else:
            entries[str(key)] = key
    return entries


def _probe(key: Key | None, total: int) -> Probe:
    if key is None:
        return lambda step: None
    if isinstance(key.value, Plateau):
        inner = _probe(Key(key.path, key.value.entry), total)
        rule = repr(dataclasses.replace(key.value, entry=None))
        return lambda step: (rule, inner(step))
    if not callable(key.value):
        constant = _comparable(key.value)
        return lambda step: constant
    curve = stepwise(curve_from(key, key.value, total), total)
    return lambda step: _comparable(curve(step))


def _comparable(value: Any) -> Hashable:
    """Equal for equal numbers of any type. Anything else equals nothing."""
    if isinstance(value, int | float | complex):
        return value
    array = as_array(value)
    if array is None and isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if array is None:
        return object()
    numbers = np.asarray(array)
    if not numbers.ndim:
        return numbers.item()
    return numbers.shape, numbers.astype(complex).tobytes()


def _split(group: Iterable[int], probes: dict[int, Probe], step: int) -> list[list[int]]:
    """The members that still have a twin at this step, with their twins."""
    by_value = collections.defaultdict(list)
    for member in group:
        try:
            by_value[probes[member](step)].append(member)
        except Exception:  # Nothing is proved. If it recurs in training, it is reported there.
            continue
    return [twins for twins in by_value.values() if len(twins) > 1]


def _steps_to_try(total: int) -> list[int]:
    """Every one of the first steps, then round numbers and their successors, then the last."""
    stride = 10 ** max(0, math.ceil(math.log10(total / _MOST_LATER_STEPS)))
    round_steps = range(stride, total, stride)
    steps = {*range(1, min(total, _FIRST_STEPS) + 1), *round_steps, total}
    steps.update(step + 1 for step in round_steps)
    return sorted(steps)
