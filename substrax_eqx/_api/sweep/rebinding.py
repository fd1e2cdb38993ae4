"""What a swept value does to the schedules that reach the same field."""

import dataclasses
from collections.abc import Sequence

from ..._core.errors import SetupError
from ..._schedules.bindings import Binding
from ..._schedules.keys import RATE, Key
from ..._schedules.sites import Site
from ..._schedules.targets import OptimizerTarget


def bound_twice(key: Key, binding: Binding) -> SetupError:
    return SetupError(
        f"'{key}' is swept, but the schedule '{binding.key}' would overwrite each value. "
        "Remove one of the two."
    )


def overridden(bindings: Sequence[Binding], swept: Binding) -> list[Binding]:
    """A swept value replaces a constant, and rescales a curve of rates or a group's own rate."""
    assert isinstance(swept.target, OptimizerTarget) and swept.constant is not None
    key = swept.key
    base_rates = {}
    for site in swept.target.sites:
        _check_can_vary(key, site)
        if swept.target.is_rate:
            base_rates |= {i: _base_rate(site, i) for i in site.positions[key.field]}

    left = dict(swept.writes)  # The slots that the swept value will write itself.
    kept = []
    for binding in bindings:
        writes = dict(binding.writes)
        is_narrower = len(binding.key.prefix) > len(key.prefix)
        for slot in writes.keys() & left.keys():
            if not (binding.varies or is_narrower):
                del writes[slot]
            elif swept.target.is_rate:
                writes[slot] *= float(swept.constant) / base_rates[slot.position]
                del left[slot]
            elif is_narrower and len(left) > 1:
                del left[slot]
            else:
                raise bound_twice(key, binding)
        if writes or not binding.writes:
            kept.append(dataclasses.replace(binding, writes=writes))
    return [*kept, dataclasses.replace(swept, writes=left)]


def _check_can_vary(key: Key, site: Site) -> None:
    if key.field in site.rule.fixed:
        raise SetupError(f"'{key}' is fixed at setup, so each value is a different program.")
    if key.field in site.rule.scheduled:
        raise SetupError(
            f"'{key}' cannot be swept, as the optimizer's config makes it a schedule. Give "
            "the config a number, and move the curve to schedules()."
        )


def _base_rate(site: Site, position: int) -> float:
    if site.rule.rule is None:
        return float(site.rule.initial[position - site.offset])
    return float(site.rule.rule.fields[RATE])
