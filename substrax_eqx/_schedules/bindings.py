"""Schedules bound to slots: the leaves of the program's inputs that they write."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.freshness import Generation, current_code
from .._core.errors import SetupError
from .._step.state import Slot
from .curves import Plateau
from .keys import Key
from .resolver import Resolver
from .targets import Target, Writable

Curve: TypeAlias = Callable[[int], object]
"""From a step to a value."""

_NUMBER = jax.ShapeDtypeStruct((), np.float64)  # The type of a value that no slot holds.


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One key's values, and where they go.

    Attributes:
        target: What the key names.
        type: The shape and dtype of a value.
        writes: Each slot, with the factor that it applies to the value.
        curve: The schedule, unless the value is `constant`.
        constant: The value, if there is no curve.
        plateau: The rule that scales either down, if there is one.
        generation: The curve runs under it, so that a jitted helper is traced anew for each setup.
    """

    target: Target
    type: jax.ShapeDtypeStruct
    writes: Mapping[Slot, float]
    curve: Curve | None = None
    constant: np.ndarray | None = None
    plateau: Plateau | None = None
    generation: Generation = dataclasses.field(
        default_factory=lambda: Generation.unspent("schedule")
    )

    @property
    def key(self) -> Key:
        return self.target.key

    @property
    def varies(self) -> bool:
        return self.curve is not None or self.plateau is not None

    def converted(self, values: Sequence[object]) -> np.ndarray | None:
        """One row for each value, in double precision where that is a float. `None` if unfit."""
        try:  # Floats take the quick way. NumPy cannot read a list of JAX's bfloat16 scalars.
            given = np.asarray(values if type(values[0]) is float else [*map(np.asarray, values)])
        except (TypeError, ValueError):
            return None
        dtype = self.type.dtype
        real_kinds = "biufV"  # NumPy takes bfloat16 for a void.
        kinds = real_kinds + "c" if jnp.issubdtype(dtype, jnp.complexfloating) else real_kinds
        if given.shape[1:] != self.type.shape or given.dtype.kind not in kinds:
            return None
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
            if not jnp.issubdtype(dtype, jnp.inexact):
                return cast if (cast == given).all() else None
            exact = given.astype(complex if given.dtype.kind == "c" else float)
            survives_cast = np.isfinite(cast) | np.isinf(exact)
        return exact if (survives_cast & self.target.admits(exact)).all() else None

    def unfit(self, value: object, when: str) -> SetupError:
        """The error for a value that `converted` refuses."""
        shape = f"an array of shape {self.type.shape}" if self.type.shape else "a scalar"
        wanted = f"{shape} that fits {self.type.dtype}{self.target.limits}"
        return SetupError(f"'{self.key}' gave {value!r:.80} {when}. It must be {wanted}.")


@dataclasses.dataclass(frozen=True)
class Binder:
    """Binds keys in one run.

    Attributes:
        resolver: Finds their targets.
        inputs: Holds those targets' slots.
        total: The horizon, which each factory is given.
    """

    resolver: Resolver
    inputs: Writable
    total: int

    def bind(self, keys: Sequence[Key]) -> list[Binding]:
        """Calls each factory once, and checks each constant."""
        return list(map(self.bind_target, self.resolver.targets(keys)))

    def bind_target(self, target: Target) -> Binding:
        key = target.key
        writes = target.writes(self.inputs)
        binding = Binding(target, next((slot.type for slot in writes), _NUMBER), writes)
        entry = key.value
        if isinstance(entry, Plateau):
            if not jnp.issubdtype(binding.type.dtype, jnp.inexact):
                raise SetupError(f"on_plateau scales floats, and '{key}' is {binding.type.dtype}.")
            binding = dataclasses.replace(binding, plateau=entry)
            entry = entry.entry
        if callable(entry):
            with current_code("schedule factory"):
                return dataclasses.replace(binding, curve=curve_from(key, entry, self.total))
        if (constant := binding.converted([entry])) is None:
            raise binding.unfit(entry, "as a constant")
        return dataclasses.replace(binding, constant=constant[0])


def curve_from(key: Key, factory: Callable[..., object], total: int) -> Curve:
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


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(1)
    except TypeError:
        return False
    except ValueError:  # Some builtins have no signature.
        pass
    return True
