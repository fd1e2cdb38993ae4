"""Exact equality of values that `==` cannot compare, such as arrays and closures."""

import dataclasses
import functools
import types
from typing import Any

import numpy as np

from .arrays import as_array, bits_of
from .checksums import is_readable

_DEEPEST = 40  # Each of optax's nested closures takes three.


def same_value(one: Any, other: Any, depth: int = _DEEPEST) -> bool:
    """True only if either can stand in for the other in a trace. In doubt, it is false."""
    if one is other:
        return True
    if type(one) is not type(other) or not depth:
        return False
    if as_array(one) is not None:
        return _same_array(as_array(one), as_array(other))
    if isinstance(one, types.FunctionType) and one.__globals__ is not other.__globals__:
        return False
    parts = _parts_of(one)
    if parts is None:  # `1` and `True` are equal, as are the two zeros, yet they trace otherwise.
        return (one == other) is True and repr(one) == repr(other)
    others = _parts_of(other) or []
    pairs = zip(parts, others, strict=False)
    return len(parts) == len(others) and all(same_value(a, b, depth - 1) for a, b in pairs)


def _same_array(one: Any, other: Any) -> bool:
    if other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not (is_readable(one) and is_readable(other)):
        return False
    return np.asarray(bits_of(one)).tobytes() == np.asarray(bits_of(other)).tobytes()


def _parts_of(value: object) -> list[object] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None
