"""Leaves by position.

`None` counts as a leaf here, so a position means the same in a model, in its gradient and in any
`eqx.filter` of either. Sets of leaves are then plain integers, never trees that could be callable.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jaxtyping import Array, PyTree

# Up to this many entries, a sum of squares is faster as a dot product.
_DOTTED_ENTRIES = 4096

Leaf: TypeAlias = PyTree
"""One leaf of a user's pytree: mostly an array, but it may be any object, or `None`."""

Structure: TypeAlias = Any
"""A `jax.tree_util.PyTreeDef`, which type checkers do not take for a class."""

Path: TypeAlias = tuple[Hashable, ...]
"""The attribute names, dict keys and indices that lead to a leaf, as `("layers", 0, "bias")`."""


def is_none(node: object) -> bool:
    """As `is_leaf=`, it makes JAX count `None` as a leaf."""
    return node is None


def leaves_of(tree: PyTree) -> list[Leaf]:
    """The leaves, with `None` among them. A leaf's index in this list is its position."""
    return jax.tree.leaves(tree, is_leaf=is_none)


def plain_path(path: jtu.KeyPath) -> Path:
    """JAX's key path as attribute names, dict keys and indices."""

    def plain(entry: Hashable) -> Hashable:
        match entry:
            case jtu.GetAttrKey():
                return entry.name
            case jtu.SequenceKey():
                return entry.idx
            case jtu.DictKey() | jtu.FlattenedIndexKey():
                return entry.key
        return entry

    return tuple(map(plain, path))


def paths_of(tree: PyTree) -> list[Path]:
    """The path of the leaf at each position."""
    return [plain_path(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_none)]


def dotted(path: Path) -> str:
    """A path as users read it: `layers.0.bias`."""
    return ".".join(map(str, path))


def only(tree: PyTree, values: Mapping[int, Leaf]) -> PyTree:
    """The shape of `tree`, with `values` at their positions and `None` elsewhere."""
    structure = jax.tree.structure(tree, is_leaf=is_none)
    return structure.unflatten(values.get(i) for i in range(structure.num_leaves))


def replaced(tree: PyTree, values: Mapping[int, Leaf]) -> PyTree:
    """`tree` with `values` at their positions."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
    return structure.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves))


def pick(tree: PyTree, positions: Iterable[int]) -> dict[int, Leaf]:
    """The leaves at these positions, in the form that `only` and `replaced` take."""
    leaves = leaves_of(tree)
    return {i: leaves[i] for i in positions}


def is_narrow(leaf: object) -> bool:
    """Whether this is an array of floats narrower than float32."""
    dtype = getattr(leaf, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        return False
    return dtype.itemsize < jnp.dtype(jnp.float32).itemsize


def widened(leaf: Leaf) -> Leaf:
    """In float32 if it is narrower. It may be an array, or the type of one."""
    if not is_narrow(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=jnp.float32)
    return leaf.astype(jnp.float32)


def is_weak(leaf: object) -> bool:
    """Whether this is a Python number, or an array that JAX promotes as it would one."""
    return isinstance(leaf, jax.Array | int | float | complex) and jax.typeof(leaf).weak_type


def strongly_typed(tree: PyTree) -> PyTree:
    """With each weak leaf as an ordinary array. To `jit`, the two are different types."""

    def strong(leaf: Leaf) -> Leaf:
        if is_weak(leaf):
            return jnp.asarray(leaf, jnp.result_type(leaf))
        return leaf

    return jax.tree.map(strong, tree)


def squared_norm(tree: PyTree) -> Array:
    """The sum of the squared magnitudes of all entries. For no arrays, the integer 0."""

    def of_leaf(x: Array) -> Array:
        # XLA's CPU backend vectorises a small dot, but not a small sum.
        if x.size <= _DOTTED_ENTRIES:
            return jnp.vdot(x, x, precision=jax.lax.Precision.HIGHEST).real
        return (x.conj() * x).real.sum()

    return jnp.asarray(sum(map(of_leaf, jax.tree.leaves(tree))))
