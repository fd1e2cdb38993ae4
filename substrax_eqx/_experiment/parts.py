"""The parts of a model that are not arrays: its classes, flags, numbers and functions.

Weights alone do not say what a model computes. A checkpoint describes these parts too, in terms
that a newer Python, JAX or Equinox leaves as they are.
"""

import contextlib
import dataclasses
import functools
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from .._core.arrays import as_array, is_array_or_type
from .._core.functions import fingerprint_of, has_source, is_from_library
from .._core.secrets import holds_a_secret
from .._core.trees import dotted
from .describe import stable

Part: TypeAlias = str | Mapping[str, Any]
"""Text to be compared as it is, or what is known of a function of the user's."""

_MAGNITUDES = np.geomspace(1e-3, 1e3, 12, dtype=np.float32)
_TRIAL_INPUT = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES], dtype=np.float32)
_TOLERANCE = 1e-4  # Another compiler or device rounds otherwise.


def parts_of(tree: object, name: str) -> dict[str, Part]:
    """A JSON value for each part, by its path under `name`."""
    functions: dict[int, Part] = {}
    parts = {}
    for path, part in _walk(tree, (name,)):
        if not isinstance(part, str) and id(part) not in functions:
            functions[id(part)] = _function(part)
        parts[dotted(path)] = part if isinstance(part, str) else functions[id(part)]
    return parts


def changed_parts(before: Mapping[str, Part], now: Mapping[str, Part]) -> list[str]:
    """A sentence for each. A path that one side lacks is a field that a library has gained."""
    changes = []
    for path in before:
        if path in now and not _are_same(before[path], now[path]):
            old = _shown(before[path])
            new = _shown(now[path])
            if old == new:
                changes.append(f"{path} is another function than it was")
            else:
                changes.append(f"{path} was {old:.200}, and is now {new:.200}")
    return changes


def _walk(node: object, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], object]]:
    """Each part as text, or as the function that it is."""
    if is_array_or_type(node):
        return
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        yield path, type(node).__name__
        children = {f.name: getattr(node, f.name, None) for f in dataclasses.fields(node)}
    elif isinstance(node, functools.partial):
        yield path, f"a partial of {len(node.args)} arguments and {sorted(node.keywords)}"
        children = {"function": node.func, **dict(enumerate(node.args)), **node.keywords}
    elif isinstance(node, Mapping):
        children = dict(node)
    elif isinstance(node, list | tuple):
        yield path, f"{len(node)} items"
        children = dict(enumerate(node))
    else:
        is_function = callable(node) and not isinstance(node, type) and not is_from_library(node)
        if not holds_a_secret(node, path[-1]):
            yield path, node if is_function else stable(node)
        return
    for name, child in children.items():
        yield from _walk(child, (*path, name))


def _function(function: Any) -> Part:
    is_readable = isinstance(function, types.FunctionType) and has_source(function)
    outputs = _outputs(function)
    return {
        "name": getattr(function, "__name__", type(function).__name__),
        "checksum": fingerprint_of(function) if is_readable else None,
        "outputs": outputs if outputs == _outputs(function) else None,  # Unless it is random.
    }


def _outputs(function: Any) -> list[str] | None:
    """What it gives for some numbers, if it takes those alone, as an activation does."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        result = as_array(function(jax.device_put(_TRIAL_INPUT)))
        return [repr(float(number)) for number in np.ravel(result)[: len(_TRIAL_INPUT)]]
    return None


def _are_same(before: Part, now: Part) -> bool:
    """A function is judged by what it computes; failing that, by its source; then by its name."""
    if isinstance(before, str) or isinstance(now, str):
        return before == now
    if before["outputs"] and now["outputs"]:
        old = np.array(before["outputs"], float)
        new = np.array(now["outputs"], float)
        return old.shape == new.shape and np.allclose(old, new, _TOLERANCE, 1e-6, equal_nan=True)
    if before["checksum"] is not None and now["checksum"] is not None:
        return before["checksum"] == now["checksum"]
    return before["name"] == now["name"]


def _shown(part: Part) -> str:
    return part if isinstance(part, str) else part["name"]
