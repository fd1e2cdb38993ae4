"""Arrays of any origin, and pytrees split into a static skeleton and flat lists of arrays."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from .errors import SetupError
from .trees import Leaf, Structure, dotted, is_none, paths_of

# Below this, zeros are made on the host and copied, which is faster than compiling a fill.
_HOST_ZEROS_BYTES = 1 << 20
# The CPU backend copies any host memory that does not start at a multiple of this.
_ALIGNMENT_BYTES = 64
# NumPy's codes for bools, signed and unsigned integers, floats and complex numbers.
_NUMERIC_KINDS = "biufc"


def is_key(leaf: Leaf) -> bool:
    """Whether this is a typed PRNG key, which NumPy cannot hold, or the type of one."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_array(leaf: Leaf) -> Leaf:
    """A NumPy or JAX array of numbers, sharing the leaf's memory. `None` for anything else.

    An array with masked entries is something else, and so is a sparse tensor.
    """
    if isinstance(leaf, np.ndarray | np.generic):
        # To NumPy, bfloat16 and its kin are of no numeric kind.
        is_numeric = leaf.dtype.kind in _NUMERIC_KINDS or jnp.issubdtype(leaf.dtype, jnp.floating)
        if not is_numeric or np.ma.is_masked(leaf):
            return None
        return np.asarray(leaf)
    if isinstance(leaf, jax.Array):
        return leaf
    torch = sys.modules.get("torch")  # A tensor can exist only after the user imported it.
    if torch is None or not isinstance(leaf, torch.Tensor):
        return None
    try:
        if leaf.dtype == torch.bfloat16:  # NumPy itself has no such dtype.
            return leaf.view(torch.int16).numpy(force=True).view(jnp.bfloat16)
        return leaf.numpy(force=True)
    except (TypeError, RuntimeError):
        if leaf.layout == torch.strided and not leaf.is_nested and leaf.device.type != "cpu":
            raise  # The device failed, which says nothing about the tensor.
        return None


def fits(values: np.ndarray, dtype: DTypeLike) -> bool:
    """False for 64-bit integers that JAX's 32 bits would silently wrap."""
    if values.dtype.kind not in "iu" or values.dtype == dtype or not values.size:
        return True
    limits = jnp.iinfo(dtype)
    return limits.min <= values.min() and values.max() <= limits.max


def too_large(name: str, dtype: DTypeLike) -> SetupError:
    """The error for the array `name`, whose integers fail `fits`."""
    return SetupError(
        f"{name} holds integers that do not fit {np.dtype(dtype)}. "
        "Leave it out, make its values smaller, or turn on jax_enable_x64."
    )


def private_copy(array: Leaf, name: str) -> Leaf:
    """An array that nobody else can write to, in JAX's dtype. On CPU, JAX may alias its input.

    Args:
        array: A JAX array is returned as it is, since it cannot change.
        name: What to call it in an error.

    Raises:
        SetupError: Its integers do not fit JAX's dtype.
    """
    if isinstance(array, jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if not fits(array, dtype):
        raise too_large(name, dtype)
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, in memory that the CPU backend can use in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT_BYTES  # The distance to the next multiple.
    return raw[start : start + size].view(dtype).reshape(shape)


def bits_of(array: Leaf) -> Leaf:
    """The array itself, or the integers inside a typed PRNG key."""
    if is_key(array):
        return jax.random.key_data(array)
    return array


def from_bits(bits: Array, like: Leaf) -> Array:
    """The inverse of `bits_of(like)`."""
    if is_key(like):
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like))
    return bits


def is_array_or_type(leaf: object) -> bool:
    """Whether this is an array, or the shape and dtype that stand for one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def abstract(tree: PyTree) -> PyTree:
    """Shapes, dtypes and shardings. An array that was never placed leaves its device open."""

    def describe(leaf: Leaf) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.committed:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map(describe, tree)


def zeros_like_type(like: jax.ShapeDtypeStruct, put: Callable[..., Array]) -> Array:
    """Zeros with that type and sharding. `put` places a small array, which compiles nothing."""
    if total_bytes(like) < _HOST_ZEROS_BYTES and not is_key(like):
        return put(np.zeros(like.shape, like.dtype), like.sharding)
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def total_bytes(tree: PyTree) -> int:
    """The size of all arrays in the tree, or of those that its types stand for."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree with some leaves taken out.

    Flattening a Module costs more than a small training step, so programs take flat lists, and a
    tree is rebuilt only while tracing or when a user asks for it.

    Attributes:
        structure: That of the tree, with `None` as a leaf.
        static: All of its leaves, with `None` in place of those taken out.
        holes: The positions of those taken out, in the order of the flat list.

    Example:
        ```python
        skeleton, arrays = Skeleton.of({"weight": weight, "act": jnp.tanh}, holes=[1])
        doubled = skeleton.fill([2 * array for array in arrays])
        ```
    """

    structure: Structure
    static: tuple[Leaf, ...]
    holes: tuple[int, ...]

    @classmethod
    def of(cls, tree: PyTree, holes: Iterable[int] | None = None) -> tuple["Skeleton", list[Leaf]]:
        """The skeleton and the leaves taken out: by default, all of them."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
        if holes is None:
            holes = (i for i, leaf in enumerate(leaves) if leaf is not None)
        holes = tuple(holes)
        taken = [leaves[i] for i in holes]
        for i in holes:
            leaves[i] = None
        return cls(structure, tuple(leaves), holes), taken

    def fill(self, arrays: Sequence[Leaf]) -> PyTree:
        """The tree with these in its holes, one for each."""
        leaves = list(self.static)
        for i, array in zip(self.holes, arrays, strict=True):
            leaves[i] = array
        return self.structure.unflatten(leaves)

    def take(self, tree: PyTree) -> list[Array]:
        """What a tree of the same structure has at the holes: the inverse of `fill`."""
        leaves = jax.tree.leaves(tree, is_leaf=is_none)
        return [leaves[i] for i in self.holes]

    @property
    def names(self) -> list[str]:
        """The dotted path of each hole."""
        paths = paths_of(self.structure.unflatten(self.static))
        return [dotted(paths[i]) for i in self.holes]
