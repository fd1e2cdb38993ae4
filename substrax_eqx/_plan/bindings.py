"""Schedules bound to slots: the leaves of the program's inputs that they write."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._arrays import as_array, is_key
from .._curves import Plateau
from .._errors import SetupError
from .._experiment.describe import shown
from .._step.freshness import Generation, current_code
from .._step.state import Slot
from .._step.task import Task
from ..optim._rules import CLIP_FIELDS
from .keys import RATE, Key, Target, as_dict
from .optimizers import Site, with_field
from .stepwise import is_optax_schedule

TABLE_STEPS = 1024
_TABLE_BYTES = 16 << 20
_ROUNDING = 1e-12  # A rate that decays to zero may land just below it.
_NEVER_NEGATIVE = (RATE, "weight_decay", *CLIP_FIELDS.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    target: Target
    type: jax.ShapeDtypeStruct
    writes: Mapping[Slot, float]  # Each slot, with the factor that it applies to the value.
    curve: Callable[[int], Any] | None = None
    constant: Any = None
    plateau: Plateau | None = None
    # The curve runs under it, so that a jitted helper is traced anew for each setup.
    generation: Generation = dataclasses.field(
        default_factory=lambda: Generation.unspent("schedule")
    )

    @property
    def key(self) -> Key:
        return self.target.key

    @property
    def varies(self) -> bool:
        return self.curve is not None or self.plateau is not None

    @property
    def is_rate(self) -> bool:
        return self.target.sites is not None and self.key.field == RATE

    @property
    def counts_from_zero(self) -> bool:
        return is_optax_schedule(self.curve)

    @property
    def _is_magnitude(self) -> bool:
        return self.target.sites is not None and self.key.field in _NEVER_NEGATIVE

    @property
    def _may_be_infinite(self) -> bool:
        return self.target.sites is None or self.key.field in CLIP_FIELDS.values()

    def converted(self, values: Sequence[Any]) -> np.ndarray | None:
        """One row for each value, in double precision where that is a float. `None` if unfit."""
        try:  # Floats take the quick way. NumPy cannot read a list of JAX's bfloat16 scalars.
            given = np.asarray(values if type(values[0]) is float else [*map(np.asarray, values)])
        except (TypeError, ValueError):
            return None
        dtype = self.type.dtype
        kinds = "biufVc" if jnp.issubdtype(dtype, jnp.complexfloating) else "biufV"
        if given.shape[1:] != self.type.shape or given.dtype.kind not in kinds:
            return None
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
            if not jnp.issubdtype(dtype, jnp.inexact):
                return cast if (cast == given).all() else None
            exact = given.astype(complex if given.dtype.kind == "c" else float)
            is_fit = np.isfinite(cast) | (np.isinf(exact) & self._may_be_infinite)
        if self._is_magnitude:
            is_fit &= np.real(exact) > -_ROUNDING
        return exact if is_fit.all() else None

    def unfit(self, value: Any, when: str) -> SetupError:
        shape = f"an array of shape {self.type.shape}" if self.type.shape else "a scalar"
        wanted = f"{shape} that fits {self.type.dtype}"
        wanted += "" if self._may_be_infinite else ", finite"
        wanted += ", not negative" if self._is_magnitude else ""
        return SetupError(f"'{self.key}' gave {value!r:.80} {when}. It must be {wanted}.")


def apply_fixed(targets: Sequence[Target], optimizers: PyTree, model: PyTree) -> PyTree:
    """Checks each key against its rules, and rebuilds the rules that a key changes."""
    for target in targets:
        key = target.key
        for site in target.sites or ():
            _check_decay(key, site)
            if key.field in site.fixed:
                optimizers = with_field(optimizers, model, site, key.field, _fixed_value(key, site))
            elif key.field in site.scheduled:
                if site.group is None or site.owner or not key.prefix:
                    raise SetupError(
                        f"{key.field} is bound twice: by the key '{key}', and by the schedule in "
                        f"the optimizer's config. Remove the key, or make the config's {key.field} "
                        "a number."
                    )
                start = float(site.group.rule.fields[key.field](0))
                optimizers = with_field(optimizers, model, site, key.field, start)
    return optimizers


def _fixed_value(key: Key, site: Site) -> float:
    value = as_array(key.value)
    value = key.value if value is None or value.ndim else value.item()
    problem = f"'{key}' is nonschedulable: {key.field} of {site.rule_name} is fixed at setup."
    if not site.takes_number(key.field):
        raise SetupError(f"{problem} Set it where the optimizer or its group is made.")
    if not isinstance(value, int | float):
        raise SetupError(
            f"{problem} Give it a bare number. To schedule a float, pass it to a Rule: "
            f"Rule(optax.{site.rule_name}, {key.field}=...)."
        )
    below = 1 if key.field in ("b1", "b2") else math.inf
    if not 0 <= value < below:
        raise SetupError(f"'{key}' is {value!r}. It must be at least 0, and below {below}.")
    return value


def _check_decay(key: Key, site: Site) -> None:
    if key.field == "weight_decay" and site.group is not None and site.group.own_decay:
        others = f", or bind the other groups by path: {as_dict('opt', 'default', key.name)}"
        raise SetupError(
            f"'{key}' conflicts with the weight_decay that group {site.path[-1]!r} sets itself. "
            f"Remove one of the two{'' if key.prefix else others}."
        )


def bind(target: Target, task: Task, optimizer_leaves: Sequence[Any], total: int) -> Binding:
    key = target.key
    if target.sites is not None:
        writes = {
            _slot(optimizer_leaves, position, in_optimizer=True): _ratio(key, site)
            for site in target.sites
            for position in site.positions.get(key.field, ())
        }
    else:
        position = task.fields.positions.get(key.name)
        if position is None or is_key(task.fields.types[position]):
            raise SetupError(
                f"'{key}' cannot be scheduled: the field holds "
                f"{shown(getattr(task.experiment, key.name))}, not a number or an array of them."
            )
        writes = {_slot(task.fields.types, position, in_optimizer=False): 1.0}
    type_ = next(iter(writes)).type if writes else jax.ShapeDtypeStruct((), np.float32)

    plateau = key.value if isinstance(key.value, Plateau) else None
    if plateau and not jnp.issubdtype(type_.dtype, jnp.inexact):
        raise SetupError(f"on_plateau scales floats, and '{key}' is {type_.dtype}.")
    entry = plateau.entry if plateau else key.value
    if callable(entry):
        with current_code("schedule factory"):
            curve = curve_from(key, entry, total)
        return Binding(target, type_, writes, curve=curve, plateau=plateau)
    binding = Binding(target, type_, writes, plateau=plateau)
    if (constant := binding.converted([entry])) is None:
        raise binding.unfit(entry, "as a constant")
    return dataclasses.replace(binding, constant=constant[0])


def curve_from(key: Key, factory: Callable[..., Any], total: int) -> Callable[[int], Any]:
    """The schedule that `factory` builds for this horizon. A `SetupError` if it builds none."""
    if not _takes_one_argument(factory):
        problem = "cannot be called with `total` alone"
    elif not callable(curve := factory(total)):
        problem = f"returned {curve!r:.40}, which is not callable"
    elif not _takes_one_argument(curve):
        problem = "returned a function that cannot be called with `t` alone"
    else:
        return curve
    raise SetupError(
        f"The factory of '{key}' {problem}. A factory takes the horizon and returns the schedule: "
        "`lambda total: lambda t: ...`, or `lambda total: schedule` for one that you have."
    )


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(1)
    except TypeError:
        return False
    except ValueError:  # Some builtins have no signature.
        pass
    return True


def _ratio(key: Key, site: Site) -> float:
    # In manual mode a key that names the group itself is absolute.
    is_absolute = bool(site.owner) and key.prefix == site.path
    return site.group.ratio if site.group and key.field == RATE and not is_absolute else 1.0


def _slot(leaves: Sequence[Any], position: int, *, in_optimizer: bool) -> Slot:
    leaf = leaves[position]
    weak = leaf.weak_type and not in_optimizer
    return Slot(
        in_optimizer, position, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=weak)
    )


def all_slots(
    task: Task, sites: Sequence[Site], optimizer_leaves: Sequence[Any], bindings: Sequence[Binding]
) -> tuple[Slot, ...]:
    """Every scalar that could be scheduled has a slot, so adding a schedule compiles nothing."""
    slots = [
        _slot(optimizer_leaves, position, in_optimizer=True)
        for site in sites
        for field in site.positions.keys() - site.scheduled
        for position in site.positions[field]
    ]
    slots += [
        _slot(task.fields.types, i, in_optimizer=False) for i in task.fields.positions.values()
    ]
    scalars = {slot for slot in slots if not (slot.type.shape or is_key(slot.type))}
    bound = {slot for binding in bindings for slot in binding.writes}
    return tuple(sorted(scalars | bound, key=lambda slot: slot[:2]))


def table_steps(slots: Sequence[Slot]) -> int:
    step_bytes = sum(slot.type.size * slot.type.dtype.itemsize for slot in slots)
    return max(2, min(TABLE_STEPS, _TABLE_BYTES // max(step_bytes, 1)))
