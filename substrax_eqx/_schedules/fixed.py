"""Keys that change an optimizer itself: a fixed field, or a schedule in its config."""

import math
from collections.abc import Sequence

import jax
from jaxtyping import PyTree

from .._core.arrays import as_array
from .._core.errors import SetupError
from .._step.optimizers import describe, with_optimizer
from .keys import Key, as_dict
from .sites import Site
from .targets import OptimizerTarget, Target

_WITHOUT_STATE = ("b1", "b2", "eps")  # Changing these leaves an optimizer's state as it is.


def with_fixed_fields(optimizers: PyTree, model: PyTree, targets: Sequence[Target]) -> PyTree:
    """Checks each key against its rules, and rebuilds the rules that a key changes."""
    for target in targets:
        key = target.key
        for site in target.sites if isinstance(target, OptimizerTarget) else ():
            _check_decay(key, site)
            if key.field in site.rule.fixed:
                value = _fixed_value(key, site)
            elif key.field in site.rule.scheduled:
                value = _start_of_replaced_schedule(key, site)
            else:
                continue
            optimizers = _with_field(optimizers, model, site, key.field, value)
    return optimizers


def _with_field(optimizers: PyTree, model: PyTree, site: Site, field: str, value: float) -> PyTree:
    optimizer = describe(optimizers)[site.owner]
    group = site.path[-1]
    if not site.owner:
        return optimizer.with_field(group, field, value, model)
    # What part of the model it was built on is unknown, so its state must stay as it is.
    if field not in _WITHOUT_STATE:
        raise SetupError(f"Set {field} where optimizers() builds {'.'.join(site.owner)!r}.")
    return with_optimizer(optimizers, site.owner, optimizer.with_field(group, field, value))


def _start_of_replaced_schedule(key: Key, site: Site) -> float:
    """Only a key for one group may replace the config's schedule, which the others keep."""
    if site.rule.rule is None or site.owner or not key.prefix:
        raise SetupError(
            f"{key.field} is bound twice: by the key '{key}', and by the schedule in the "
            f"optimizer's config. Remove the key, or make the config's {key.field} a number."
        )
    with jax.ensure_compile_time_eval():  # The model may be a mere trace.
        return float(site.rule.rule.fields[key.field](0))


def _fixed_value(key: Key, site: Site) -> float:
    assert site.rule.rule is not None
    value = key.value
    if (array := as_array(value)) is not None and not array.ndim:
        value = array.item()
    problem = f"'{key}' is nonschedulable: {key.field} of {site.rule.name} is fixed at setup."
    if not isinstance(site.rule.rule.argument(key.field), int | float):
        raise SetupError(f"{problem} Set it where the optimizer or its group is made.")
    if not isinstance(value, int | float):
        raise SetupError(
            f"{problem} Give it a bare number. To schedule a float, pass it to a Rule: "
            f"Rule(optax.{site.rule.name}, {key.field}=...)."
        )
    below = 1 if key.field in ("b1", "b2") else math.inf
    if not 0 <= value < below:
        raise SetupError(f"'{key}' is {value!r}. It must be at least 0, and below {below}.")
    return value


def _check_decay(key: Key, site: Site) -> None:
    if key.field == "weight_decay" and site.rule.has_own_decay:
        others = f", or bind the other groups by path: {as_dict('opt', 'default', key.name)}"
        raise SetupError(
            f"'{key}' conflicts with the weight_decay that group {site.path[-1]!r} sets itself. "
            f"Remove one of the two{'' if key.prefix else others}."
        )
