"""Leaves by position.

`None` counts as a leaf here, so a position means the same in a model, in its gradient and in any
`eqx.filter` of either. Sets of leaves are then plain integers, never trees that could be callable.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jaxtyping import Array, PyTree

_SMALL = 4096

Path = tuple[Any, ...]


def is_none(node: Any) -> bool:
    return node is None


def leaves_of(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=is_none)


def plain_path(path: jtu.KeyPath) -> Path:
    """JAX's key path as attribute names, dict keys and indices."""

    def plain(entry: Any) -> Any:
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
    return [plain_path(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_none)]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def only(tree: PyTree, values: Mapping[int, Any]) -> PyTree:
    """The shape of `tree`, with `values` at their positions and `None` elsewhere."""
    structure = jax.tree.structure(tree, is_leaf=is_none)
    return structure.unflatten(values.get(i) for i in range(structure.num_leaves))


def replaced(tree: PyTree, values: Mapping[int, Any]) -> PyTree:
    """`tree` with `values` at their positions."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_none)
    return structure.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves))


def pick(tree: PyTree, positions: Iterable[int]) -> dict[int, Any]:
    leaves = leaves_of(tree)
    return {i: leaves[i] for i in positions}


def is_narrow(leaf: Any) -> bool:
    """Whether this is an array of floats narrower than float32."""
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(leaf: Any) -> Any:
    """In float32 if it is narrower. It may be an array, or the type of one."""
    if not is_narrow(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=jnp.float32)
    return leaf.astype(jnp.float32)


def is_weak(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | int | float | complex) and jax.typeof(leaf).weak_type


def strongly_typed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)) if is_weak(x) else x, tree)


def squared_norm(tree: PyTree) -> Array:
    def of_leaf(x: Array) -> Array:
        if x.size <= _SMALL:  # XLA's CPU backend vectorises a small dot, but not a small sum.
            return jnp.vdot(x, x, precision=jax.lax.Precision.HIGHEST).real
        return (x.conj() * x).real.sum()

    return jnp.asarray(sum(map(of_leaf, jax.tree.leaves(tree))))
