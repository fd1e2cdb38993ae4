"""Device fields as a flat list of arrays, and the experiment that traced hooks receive."""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._core.arrays import Skeleton, as_array, private_copy
from .._core.trees import Leaf, is_weak, leaves_of
from .checks import Hint, is_module
from .experiment import Experiment, Hidden, with_values
from .markers import Marker, fields_of, mentioned, names_marked


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceFields:
    """Turns an experiment's Device fields into a program's inputs, and those back into fields.

    Attributes:
        experiment: The one that the user gave.
        skeleton: The dict of its Device fields, with their arrays taken out.
        positions: For each field that is one array, which a schedule can write, its place among
            those arrays.
        types: The shape and dtype of each array, and whether it is weakly typed.
    """

    experiment: Experiment
    skeleton: Skeleton
    positions: dict[str, int]
    types: list[jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, experiment: Experiment) -> tuple["DeviceFields", list[Array]]:
        """The experiment's Device fields, and their arrays on the default device.

        Raises:
            SetupError: A field holds integers that do not fit JAX's dtype.
        """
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
        """The `self` of a traced hook: with these arrays, and with its Host fields hidden."""
        hidden = dict.fromkeys(names_marked(type(self.experiment), Marker.HOST), Hidden())
        return with_values(self.experiment, hidden | self.skeleton.fill(arrays))


def _as_arrays(value: PyTree, hint: Hint, name: str) -> PyTree:
    """The declared type decides the dtype, so `1`, `1.0` and `np.float64(1)` share one program."""
    declared = [kind for kind in (bool, int, float, complex) if kind in mentioned(hint)]

    def convert(leaf: Leaf) -> PyTree:
        if is_module(leaf):
            return jax.tree.map(convert_in_module, leaf)
        array = as_array(leaf)
        if array is None:
            return convert_number(leaf)
        if array.ndim == 0 and declared:
            return convert_number(array.item())
        return convert_array(array)

    def convert_in_module(leaf: Leaf) -> Leaf:
        """A Module's Python numbers are structure, such as a dropout rate, and stay as they are."""
        if eqx.is_array(leaf):
            return convert_array(leaf)
        return leaf

    def convert_number(number: Leaf) -> Array:
        """A weakly typed scalar, which does not promote bf16 arithmetic."""
        if declared == [float]:
            number = float(number)
        if declared == [complex]:
            number = complex(number)
        return jnp.asarray(number)

    def convert_array(array: Leaf) -> Array:
        return jax.device_put(private_copy(as_array(array), name))

    return jax.tree.map(convert, value, is_leaf=is_module)


def as_given(experiment: Experiment, name: str, value: np.ndarray) -> complex | Array | np.ndarray:
    """A scheduled value as the kind of thing that the user put in the field `name`."""
    given = getattr(experiment, name)
    if isinstance(given, int | float | complex):
        return value.item()
    if isinstance(given, jax.Array):
        return jnp.asarray(value)
    return value.copy()
