"""A loader's state as JSON. Unlike a pickle, reading it back runs no stored code."""

import base64
import sys
from typing import Any

import numpy as np

from .._arrays import as_array

_CONTAINERS = {"tuple": tuple, "dict": dict}


def encoded(value: Any) -> Any:
    """Raises `TypeError` for anything but plain values, containers and arrays."""
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
    if type(value) in (list, tuple):  # A NamedTuple would come back without its names.
        items = list(map(encoded, value))
        return items if isinstance(value, list) else {"tuple": items}
    if not isinstance(array := as_array(value), np.ndarray):
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
    tag = "numpy" if isinstance(value, np.ndarray | np.generic) else "torch"
    return {tag: [array.dtype.str, list(array.shape), encoded(array.tobytes())]}


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](decoded(content))
    if tag in ("float", "bytes"):
        return float(content) if tag == "float" else base64.b64decode(content)
    dtype, shape, data = decoded(content)
    array = np.frombuffer(data, dtype).reshape(shape).copy()[()]
    torch = sys.modules.get("torch")  # Absent only where no torch loader needs the state.
    return torch.as_tensor(array) if tag == "torch" and torch else array
