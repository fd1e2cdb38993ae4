"""Arrays of any origin, and pytrees split into a static skeleton and flat lists of arrays."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .errors import SetupError
from .trees import dotted, is_none, paths_of

_SMALL_BYTES = 1 << 20


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_array(leaf: Any) -> Any:
    """A NumPy or JAX array of numbers, sharing the leaf's memory. `None` for anything else.

    An array with masked entries is something else, and so is a sparse tensor.
    """
    if isinstance(leaf, np.ndarray | np.generic):
        is_numeric = leaf.dtype.kind in "biufc" or jnp.issubdtype(leaf.dtype, jnp.floating)
        if not is_numeric or np.ma.is_masked(leaf):
            return None
        return np.asarray(leaf)
    if isinstance(leaf, jax.Array):
        return leaf
    torch = sys.modules.get("torch")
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


def fits(values: np.ndarray, dtype: Any) -> bool:
    """False for 64-bit integers that JAX's 32 bits would silently wrap."""
    if values.dtype.kind not in "iu" or values.dtype == dtype or not values.size:
        return True
    return np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max


def too_large(name: str, dtype: Any) -> SetupError:
    return SetupError(
        f"{name} holds integers that do not fit {np.dtype(dtype)}. "
        "Leave it out, make its values smaller, or turn on jax_enable_x64."
    )


def private_copy(array: Any, name: str) -> Any:
    """An array that nobody else can write to, in JAX's dtype. On CPU, JAX may alias its input."""
    if isinstance(array, jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if not fits(array, dtype):
        raise too_large(name, dtype)
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory that the CPU backend can use in place; it copies what is not aligned to 64 bytes."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def bits_of(array: Any) -> Any:
    """The array itself, or the integers inside a typed PRNG key."""
    return jax.random.key_data(array) if is_key(array) else array


def from_bits(bits: Array, like: Any) -> Array:
    """The inverse of `bits_of(like)`."""
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like)) if is_key(like) else bits


def is_array_or_type(leaf: object) -> bool:
    """Whether this is an array, or the shape and dtype that stand for one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def abstract(tree: PyTree) -> PyTree:
    """Shapes, dtypes and shardings. An array that was never placed leaves its device open."""

    def describe(leaf: Any) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.committed:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map(describe, tree)


def zeros_like_type(like: jax.ShapeDtypeStruct, put: Callable[..., Array]) -> Array:
    """Zeros with that type and sharding. `put` places a small array, which compiles nothing."""
    if total_bytes(like) < _SMALL_BYTES and not is_key(like):
        return put(np.zeros(like.shape, like.dtype), like.sharding)
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def total_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree with some leaves taken out.

    Flattening a Module costs more than a small training step, so programs take flat lists, and a
    tree is rebuilt only while tracing or when a user asks for it.
    """

    structure: Any
    static: tuple[Any, ...]
    holes: tuple[int, ...]

    @classmethod
    def of(cls, tree: PyTree, holes: Iterable[int] | None = None) -> tuple["Skeleton", list[Any]]:
        """The skeleton and the leaves taken out: by default, all of them."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
        if holes is None:
            holes = (i for i, leaf in enumerate(leaves) if leaf is not None)
        holes = tuple(holes)
        taken = [leaves[i] for i in holes]
        for i in holes:
            leaves[i] = None
        return cls(structure, tuple(leaves), holes), taken

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.static)
        for i, array in zip(self.holes, arrays, strict=True):
            leaves[i] = array
        return self.structure.unflatten(leaves)

    def take(self, tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(tree, is_leaf=is_none)
        return [leaves[i] for i in self.holes]

    @property
    def names(self) -> list[str]:
        paths = paths_of(self.structure.unflatten(self.static))
        return [dotted(paths[i]) for i in self.holes]
