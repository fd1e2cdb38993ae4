"""A loader's state as JSON. Unlike a pickle, reading it back runs no stored code.

What JSON lacks is stored as an object with one key, the tag, which says how to read the rest.
Secrets are not stored: a resume takes them from the loader that it is given.
"""

import base64
import dataclasses
import sys
from typing import Any

import numpy as np

from .._core.arrays import as_array
from .._core.secrets import Redaction, names_a_credential, redacted


@dataclasses.dataclass(frozen=True)
class _Withheld:
    """Stands in a decoded state for text that held a secret."""

    remainder: str | bytes | None  # The text less its secrets, or `None` if it was all secret.


def encoded(value: Any, name: object = None) -> Any:
    """A JSON value that `decoded` reads back.

    Args:
        value: Plain values and arrays, in lists, tuples and dicts.
        name: The key that the value is under, which may make its text a secret.

    Raises:
        TypeError: The value holds anything else.
    """
    if isinstance(value, str | bytes) and redacted(value, name) is not value:
        return {"withheld": _encoded_text(_remainder(value, name))}
    if isinstance(value, str | bytes | None):
        return _encoded_text(value)
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, dict):
        pairs = [[encoded(key), encoded(item, _inner(name, key))] for key, item in value.items()]
        return {"dict": pairs}
    # Not their subclasses: a NamedTuple would come back without its names.
    if type(value) is list:
        return [encoded(item, name) for item in value]
    if type(value) is tuple:
        return {"tuple": [encoded(item, name) for item in value]}
    return _encoded_array(value)


def _inner(name: object, key: object) -> object:
    """All that is under a credential's name is secret, whatever its own key."""
    if names_a_credential(name):
        return name
    return key


def _remainder(text: str | bytes, name: object) -> str | bytes | None:
    clean = redacted(text, name)
    if isinstance(clean, Redaction):
        return None
    return clean


def _encoded_text(text: str | bytes | None) -> Any:
    if isinstance(text, bytes):
        return {"bytes": base64.b64encode(text).decode()}
    return text


def _encoded_array(value: Any) -> Any:
    array = as_array(value)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
    dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str  # As bfloat16 is.
    content = [dtype, list(array.shape), _encoded_text(array.tobytes())]
    if isinstance(value, np.ndarray | np.generic):
        return {"numpy": content}
    return {"torch": content}


def decoded(value: Any) -> Any:
    """The value that was `encoded`. Pass it through `with_secrets_of` before a loader gets it."""
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "tuple":
            return tuple(decoded(content))
        case "dict":
            return dict(decoded(content))
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "withheld":
            return _Withheld(decoded(content))
    dtype, shape, data = decoded(content)
    array = np.frombuffer(data, dtype).reshape(shape).copy()[()]
    torch = sys.modules.get("torch")  # Absent only where no torch loader needs the state.
    if tag == "torch" and torch is not None:
        return torch.as_tensor(array)
    return array


def with_secrets_of(fresh: Any, state: Any) -> Any:
    """A decoded `state`, with each secret taken from the same place in a `fresh` loader's.

    It is `None`, as for a loader that keeps no state, if `fresh` lacks one of them.
    """
    try:
        return _filled(state, fresh)
    except LookupError:
        return None


def _filled(state: Any, fresh: Any) -> Any:
    if isinstance(state, _Withheld):
        is_text = isinstance(fresh, str | bytes)
        if is_text and state.remainder in (None, redacted(fresh)):
            return fresh
        raise LookupError("The fresh state has other text here.")
    if isinstance(state, dict):
        if any(isinstance(key, _Withheld) for key in state):
            raise LookupError("A key held a secret.")
        return {key: _filled(item, _child(fresh, key)) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_filled(item, _child(fresh, i)) for i, item in enumerate(state))
    return state


def _child(parent: Any, key: Any) -> Any:
    if isinstance(parent, dict):
        return parent.get(key)
    if isinstance(parent, list | tuple) and isinstance(key, int) and 0 <= key < len(parent):
        return parent[key]
    return None
