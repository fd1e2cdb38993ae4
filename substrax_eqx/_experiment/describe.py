"""Values as text: briefly for people, and stably for comparing runs."""

import dataclasses
import enum
import re
import reprlib
from pathlib import PurePath
from typing import Any

import equinox as eqx
import numpy as np

from .._arrays import as_array, bits_of
from .experiment import Experiment
from .markers import Marker, names_marked

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def shown(value: Any) -> str:
    """A few words, whatever the value's size."""
    if isinstance(value, eqx.Module):
        return type(value).__name__
    array = as_array(value)
    if array is not None and (array.ndim or bits_of(array) is not array):
        return f"{array.dtype}{list(array.shape)}"
    value = value if array is None else array.item()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, PurePath):
        return str(value)
    return getattr(value, "__name__", None) or " ".join(reprlib.repr(value).split())


def _stable(value: Any) -> str:
    """Text that is the same for an equal value in another process."""
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(_stable, value)))}}}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_stable, value))})"
    if isinstance(value, np.generic):
        return _stable(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f"{f.name}={_stable(getattr(value, f.name))}" for f in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(fields)})"
    if callable(value) and not isinstance(value, enum.Enum) and hasattr(value, "__name__"):
        return value.__name__
    return _ADDRESS.sub("", repr(value))


def graph_constants(experiment: Experiment) -> dict[str, str]:
    names = names_marked(type(experiment), Marker.GRAPH_CONST)
    return {f"GraphConst {name}": _stable(getattr(experiment, name)) for name in names}
