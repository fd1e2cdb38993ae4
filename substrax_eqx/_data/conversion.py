"""From whatever a loader yields to a pytree of arrays, without changing its meaning."""

import collections
import datetime
import itertools
import numbers
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

from .._core.arrays import as_array, too_large
from .._core.trees import dotted, plain_path
from .tables import columns_of
from .unread import Label, Obstacle, Unread

Path: TypeAlias = tuple[Any, ...]
Converted: TypeAlias = np.ndarray | jax.Array | Obstacle

_LISTS = frozenset({list, tuple})
_TEXT = (str, bytes, bytearray, pathlib.PurePath)
_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_MISSING_TYPE_NAMES = ("NoneType", "NAType", "MaskedConstant")  # Python's, pandas' and NumPy's.
_TO_PYTHON_VALUES = ("to_pylist", "to_list", "tolist")


def as_arrays(batch: Any) -> PyTree:
    """The batch with an array for all that holds numbers, and `Unread` for all else but `None`.

    Raises:
        SetupError: If it holds integers that 64 bits cannot.
    """
    path = ("batch",)
    if type(batch) is tuple and not all(map(_is_number, map(type, batch))):
        return _each_entry(batch, path)  # A pair such as `(xs, ys)` is not one matrix.
    return _entry(batch, path)


def _entry(node: Any, path: Path) -> PyTree:
    if node is None:
        return None
    if type(node) is dict:
        return {key: _entry(value, (*path, key)) for key, value in node.items()}
    if type(node) in _LISTS:
        return _list_entry(node, path)
    if (array := as_array(node)) is not None:
        return array
    if not jax.tree_util.all_leaves([node]):  # A named tuple, a Module or another pytree.
        return jax.tree.map_with_path(
            lambda keys, child: _entry(child, (*path, *plain_path(keys))),
            node,
            is_leaf=lambda child: child is not node,
        )
    if isinstance(node, Mapping) and not _is_sparse(node):  # SciPy's DOK matrix is a dict.
        return _entry(dict(node), path)
    if (columns := columns_of(node, dotted(path))) is not None:
        return _table_entry(columns, path)
    return _labelled(_column(node, path), path)


def _each_entry(entries: Sequence[Any], path: Path) -> PyTree:
    converted = [_entry(entry, (*path, i)) for i, entry in enumerate(entries)]
    if type(entries) is tuple:
        return tuple(converted)
    return converted


def _table_entry(columns: dict[Any, Any], path: Path) -> PyTree:
    entries = {}
    for name, column in columns.items():
        if type(column) in _LISTS:  # Here, unlike elsewhere, a list of arrays holds rows.
            entries[name] = _labelled(_column(column, (*path, name)), (*path, name))
        else:
            entries[name] = _entry(column, (*path, name))
    if isinstance(columns, collections.OrderedDict):
        return collections.OrderedDict(entries)
    return entries


def _list_entry(entries: Sequence[Any], path: Path) -> PyTree:
    """A list of arrays stays a pytree. Any other is one entry, so its length cannot compile."""
    types = _innermost_types(entries)
    if all(map(_is_plain_value, types)):
        return _labelled(_from_values(entries, types, path), path)
    if type(entries) is list and not any(map(_is_array_like, jax.tree.leaves(entries))):
        return _labelled(_obstacle_among(types), path)
    tree = _each_entry(entries, path)
    if jax.tree.leaves(tree):
        return tree
    if isinstance(tree[0], Unread):
        return _labelled(tree[0].label.obstacle, path)
    return _labelled(_obstacle_among(types), path)


def _labelled(converted: Converted, path: Path) -> Any:
    if isinstance(converted, Obstacle):
        return Unread(Label(dotted(path), converted))
    return converted


def _column(node: Any, path: Path) -> Converted:
    """One array from something that is not a pytree, or from the rows of a column."""
    if (array := as_array(node)) is not None:
        return array
    if isinstance(node, np.ndarray):
        return _from_other_dtype(node, path)
    if _is_plain_value(type(node)):
        return _from_values(node, {type(node)}, path)
    if _is_sparse(node):
        return Obstacle.SPARSE
    if hasattr(node, "__array__"):
        return _from_array_protocol(node, path)
    if isinstance(node, Sequence):
        return _from_rows(list(node), path)
    return _obstacle_among({type(node)})


def _from_other_dtype(array: np.ndarray, path: Path) -> Converted:
    if np.ma.is_masked(array):
        return Obstacle.MASKED
    if array.dtype != object:
        return _obstacle_among({array.dtype.type})
    if array.ndim == 0:
        return _column(array.item(), path)
    return _from_rows(array.tolist(), path)


def _from_array_protocol(node: Any, path: Path) -> Converted:
    nulls = getattr(node, "null_count", 0)
    if isinstance(nulls, int) and nulls:  # An Arrow dictionary would give NumPy a value for each.
        return Obstacle.MISSING
    try:
        array = np.asanyarray(node)
    except (TypeError, ValueError, RuntimeError):  # As a nested or quantized tensor does.
        return Obstacle.OBJECTS
    converted = _column(array, path)
    if isinstance(converted, np.ndarray) and _turned_missing_to_nan(node, converted):
        return Obstacle.MISSING
    return converted


def _turned_missing_to_nan(column: Any, array: np.ndarray) -> bool:
    """Arrow, polars and nullable pandas columns give NumPy a NaN for each missing value."""
    if array.dtype.kind != "f" or isinstance(getattr(column, "dtype", None), np.dtype):
        return False
    if not np.isnan(array).any():
        return False
    for method in _TO_PYTHON_VALUES:
        if hasattr(column, method):
            return any(map(_is_missing, _innermost_types([getattr(column, method)()])))
    return False


def _from_rows(rows: list[Any], path: Path) -> Converted:
    types = _innermost_types(rows)
    if all(map(_is_plain_value, types)):
        return _from_values(rows, types, path)
    arrays = []
    for row in rows:
        array = _column(row, path)
        if isinstance(array, Obstacle):
            return array
        arrays.append(array)
    try:
        return np.array(arrays)
    except ValueError:
        return Obstacle.RAGGED


def _from_values(values: Any, types: set[type], path: Path) -> Converted:
    """An array from a plain value, or from nested lists of them, which have these types."""
    if not types or not all(map(_is_number, types)):
        return _obstacle_among(types)
    try:
        array = np.array(values)
    except ValueError:
        return Obstacle.RAGGED
    if all(issubclass(kind, numbers.Integral) for kind in types):
        if array.dtype.kind not in "biu":  # NumPy falls back to floats, then to objects.
            raise too_large(dotted(path), np.int64)
    elif array.dtype == object:  # Such as Decimal or Fraction.
        if any(issubclass(kind, complex | np.complexfloating) for kind in types):
            return array.astype(complex)
        return array.astype(float)
    return array


def _innermost_types(entries: Sequence[Any]) -> set[type]:
    """The types inside nested lists and tuples, found without running Python for each value."""
    found: set[type] = set()
    while entries:
        types = set(map(type, entries))
        found |= types - _LISTS
        if types.isdisjoint(_LISTS):
            break
        if not types <= _LISTS:
            entries = [entry for entry in entries if type(entry) in _LISTS]
        entries = list(itertools.chain.from_iterable(entries))
    return found


def _is_sparse(node: Any) -> bool:
    return hasattr(node, "toarray") or "sparse" in str(getattr(node, "layout", ""))


def _is_number(kind: type) -> bool:
    if issubclass(kind, np.generic):  # NumPy counts a duration as an integer, and bf16 as nothing.
        return not issubclass(kind, (np.flexible, *_DATES))
    return issubclass(kind, numbers.Number)


def _is_missing(kind: type) -> bool:
    return kind.__name__ in _MISSING_TYPE_NAMES


def _is_plain_value(kind: type) -> bool:
    """Whether it is a single value, which cannot hold an array."""
    return issubclass(kind, (*_TEXT, *_DATES)) or _is_number(kind) or _is_missing(kind)


def _is_array_like(leaf: Any) -> bool:
    if _is_plain_value(type(leaf)):
        return False
    is_table = hasattr(type(leaf), "columns") or hasattr(type(leaf), "column_names")
    return is_table or hasattr(leaf, "__array__") or isinstance(leaf, Mapping)


def _obstacle_among(types: set[type]) -> Obstacle:
    if not types:
        return Obstacle.EMPTY
    if any(issubclass(kind, _TEXT) for kind in types):
        return Obstacle.TEXT
    if any(issubclass(kind, _DATES) for kind in types):
        return Obstacle.DATES
    if any(map(_is_missing, types)):
        return Obstacle.MISSING
    if any(issubclass(kind, Mapping) for kind in types):
        return Obstacle.RECORDS
    if any(hasattr(kind, "toarray") for kind in types):
        return Obstacle.SPARSE
    return Obstacle.OBJECTS
