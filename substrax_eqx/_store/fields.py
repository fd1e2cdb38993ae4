"""An experiment's fields as JSON and arrays, and back. Secrets and code are never stored."""

import contextlib
import dataclasses
import enum
import pathlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.arrays import as_array, is_key
from .._core.functions import fingerprint_of
from .._core.secrets import holds_a_secret
from .._core.trees import dotted, plain_path
from .._experiment.describe import publishable, stable
from .._experiment.experiment import Experiment
from .._experiment.markers import Marker, fields_of, mentioned
from . import tagged_json
from .arrays import Named

Record: TypeAlias = Mapping[str, Any]
"""One field. Its key says how it is stored: `value`, `arrays`, `withheld` or `opaque`."""

_MOST_ITEMS = 10_000  # Of a list or a dict. More is data, which a run directory is not for.


def record_of(experiment: Experiment, name: str, salt: str) -> Record:
    """Equal for equal values, also where the value itself is left out."""
    value = getattr(experiment, name)
    marker = fields_of(type(experiment))[name].marker
    if holds_a_secret(value, name, experiment):
        text = f"{stable(value)} #{fingerprint_of(value):08x}"
        return {"withheld": publishable(experiment, name, text, salt)}
    if marker is Marker.DEVICE and _arrays_in(value, name):
        return {"arrays": f"{fingerprint_of(value):08x}", **_layout_of(value, name)}
    with contextlib.suppress(TypeError):
        return {"value": _encoded(value)}
    if marker is Marker.HOST and not hasattr(value, "__name__"):  # Such as a client or a data set.
        return {"opaque": type(value).__name__}
    return {"opaque": stable(value)}


def arrays_of(experiment: Experiment, records: Mapping[str, Record]) -> Named:
    """The arrays that those records refer to, by their paths."""
    names = [name for name, record in records.items() if "arrays" in record]
    return [pair for name in names for pair in _arrays_in(getattr(experiment, name), name).items()]


def restored(
    record: Record, name: str, like: object, hint: object, arrays: Mapping[str, Any]
) -> object:
    """The stored value. Its classes come from `like`, which is the field's default, or its type.

    Raises:
        LookupError: It was not stored, or it needs a class that neither has.
    """
    if "value" in record:
        return _decoded(record["value"], like, hint)
    if "arrays" not in record:
        raise LookupError(name)
    convert = jnp.asarray if record["on_device"] else np.asarray
    if record["tree"] is not None:
        tree = tagged_json.decoded(record["tree"])
        return jax.tree.map(lambda x: convert(arrays[x]) if isinstance(x, str) else x, tree)
    if {path for path in arrays if path.partition(".")[0] == name} != _arrays_in(like, name).keys():
        raise LookupError(name)

    def saved(path: jax.tree_util.KeyPath, leaf: object) -> object:
        return leaf if as_array(leaf) is None else convert(arrays[_name_of(path, name)])

    return jax.tree.map_with_path(saved, like)


def plain_value(record: Record) -> object:
    """For someone who has no experiment: the value in Python's own types, or a few words on it."""
    if "value" in record:
        return _decoded(record["value"], like=None, hint=None, is_strict=False)
    if "arrays" in record:
        return f"arrays #{record['arrays']}"
    return record.get("opaque") or "<hidden>"


def _name_of(path: jax.tree_util.KeyPath, name: str) -> str:
    return dotted((name, *plain_path(path)))


def _arrays_in(value: object, name: str) -> dict[str, Any]:
    leaves = ((path, as_array(leaf)) for path, leaf in jax.tree.leaves_with_path(value))
    return {_name_of(path, name): array for path, array in leaves if array is not None}


def _layout_of(value: object, name: str) -> dict[str, object]:
    """The tree with each array's name in its place, unless the tree holds a class of the user's."""

    def named(path: jax.tree_util.KeyPath, leaf: object) -> object:
        return leaf if as_array(leaf) is None else _name_of(path, name)

    tree = None
    with contextlib.suppress(TypeError):
        tree = tagged_json.encoded(jax.tree.map_with_path(named, value))
    arrays = _arrays_in(value, name).values()
    return {"tree": tree, "on_device": any(isinstance(x, jax.Array) or is_key(x) for x in arrays)}


def _encoded(value: object) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, np.generic):
        return _encoded(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type | eqx.Module):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {"dataclass": {name: _encoded(getattr(value, name)) for name in names}}
    if isinstance(value, list | tuple | dict | frozenset) and len(value) > _MOST_ITEMS:
        raise TypeError("It is too long to store.")
    if isinstance(value, frozenset):
        return {"frozenset": sorted(map(_encoded, value), key=repr)}
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return {type(value).__name__: list(map(_encoded, value))}
    if isinstance(value, dict):
        return {"items": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    if (array := as_array(value)) is not None and array.size > _MOST_ITEMS:
        raise TypeError("It is too large to store.")
    return {"plain": tagged_json.encoded(value)}


def _decoded(stored: Mapping[str, Any], like: object, hint: object, is_strict: bool = True) -> Any:
    def inner(item: Mapping[str, Any], like: object = None) -> Any:
        return _decoded(item, like, hint, is_strict)

    ((tag, content),) = stored.items()
    match tag:
        case "plain":
            return tagged_json.decoded(content)
        case "path":
            return pathlib.Path(content)
        case "complex":
            return complex(content)
        case "list" | "tuple" | "frozenset":
            return {"list": list, "tuple": tuple, "frozenset": frozenset}[tag](map(inner, content))
        case "items":
            return {inner(key): inner(item) for key, item in content}
        case "dataclass":
            content = {name: inner(content[name], getattr(like, name, None)) for name in content}
    if not is_strict:
        return content
    for cls in [type(like), *mentioned(hint)]:
        if tag == "enum" and isinstance(cls, enum.EnumType) and content in cls.__members__:
            return cls[str(content)]
        if tag == "dataclass" and isinstance(cls, type) and dataclasses.is_dataclass(cls):
            with contextlib.suppress(TypeError):
                return cls(**content)
    raise LookupError(tag)
