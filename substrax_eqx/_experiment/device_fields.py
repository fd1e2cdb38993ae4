"""Device fields as a flat list of arrays, and the experiment that traced hooks receive."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.arrays import Skeleton, as_array, private_copy
from .._core.trees import is_weak, leaves_of
from .checks import is_module
from .experiment import Experiment, Hidden, with_values
from .markers import Marker, fields_of, mentioned, names_marked


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceFields:
    experiment: Experiment
    skeleton: Skeleton
    positions: dict[str, int]  # Of the fields that are one array, which a schedule can write.
    types: list[jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, experiment: Experiment) -> tuple["DeviceFields", list[Array]]:
        fields = fields_of(type(experiment))
        values = {
            name: _as_arrays(getattr(experiment, name), fields[name].hint, name)
            for name in names_marked(type(experiment), Marker.DEVICE)
        }
        holes = [i for i, leaf in enumerate(leaves_of(values)) if eqx.is_array(leaf)]
        skeleton, arrays = Skeleton.of(values, holes)
        numbered = skeleton.fill(range(len(arrays)))
        positions = {name: numbered[name] for name in values if eqx.is_array(values[name])}
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=is_weak(x)) for x in arrays]
        return cls(experiment, skeleton, positions, types), arrays

    def traced(self, arrays: Sequence[Array]) -> Experiment:
        hidden = dict.fromkeys(names_marked(type(self.experiment), Marker.HOST), Hidden())
        return with_values(self.experiment, hidden | self.skeleton.fill(arrays))


def _as_arrays(value: Any, hint: Any, name: str) -> Any:
    """The declared type decides the dtype, so `1`, `1.0` and `np.float64(1)` share one program."""
    declared = [kind for kind in (bool, int, float, complex) if kind in mentioned(hint)]

    def convert(leaf: Any) -> Any:
        if is_module(leaf):  # Its Python numbers are structure, such as a dropout rate.
            return jax.tree.map(lambda x: convert_array(x) if eqx.is_array(x) else x, leaf)
        array = as_array(leaf)
        if array is not None and (array.ndim or not declared):
            return convert_array(array)
        number = leaf if array is None else array.item()
        # A weakly typed scalar, which does not promote bf16 arithmetic.
        return jnp.asarray(declared[0](number) if declared in ([float], [complex]) else number)

    def convert_array(array: Any) -> Array:
        return jax.device_put(private_copy(as_array(array), name))

    return jax.tree.map(convert, value, is_leaf=is_module)


def as_given(experiment: Experiment, name: str, value: np.ndarray) -> Any:
    """A scheduled value as the kind of thing that the user put in the field."""
    given = getattr(experiment, name)
    if isinstance(given, int | float | complex):
        return value.item()
    return jnp.asarray(value) if isinstance(given, jax.Array) else value.copy()
