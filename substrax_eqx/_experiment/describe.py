"""Values as text, without their secrets: briefly for people, and stably for comparing runs."""

import dataclasses
import enum
import re
import reprlib
from pathlib import PurePath
from typing import Any

import equinox as eqx
import numpy as np

from .._core.arrays import as_array, bits_of
from .._core.secrets import Redaction, fingerprint, holds_a_secret, is_wholly_hidden, redacted
from .experiment import Experiment
from .markers import Marker, names_marked

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ITEMS_LOOKED_AT = reprlib.aRepr.maxlist + 1  # One more than is shown, so that `...` follows.
_REDACTION_CHARACTERS = 60


def shown(value: Any, name: str | None = None, owner: Any = None) -> str:
    """A few words, whatever the value's size, and never a secret.

    Args:
        value: Anything.
        name: The field that holds the value, if one does. Its name may make the value a secret.
        owner: The experiment that has this field, and may declare it `repr=False`.
    """
    if type(value) in (list, tuple):
        value = value[:_ITEMS_LOOKED_AT]
    clean = redacted(value, name, owner)
    if isinstance(value, eqx.Module) and not is_wholly_hidden(clean):
        return type(value).__name__
    if isinstance(clean, Redaction):
        text = " ".join(clean.text.split())
        if len(text) > _REDACTION_CHARACTERS:
            return text[:_REDACTION_CHARACTERS] + "..."
        return text
    return _brief(clean)


def shown_field(experiment: Experiment, name: str) -> str:
    """The value of one of the experiment's fields, as `shown` gives it."""
    return shown(getattr(experiment, name), name, experiment)


def _brief(value: Any) -> str:
    if (array := as_array(value)) is not None:
        if array.ndim or bits_of(array) is not array:
            return f"{array.dtype}{list(array.shape)}"
        value = array.item()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, PurePath):
        return str(value)
    return getattr(value, "__name__", None) or " ".join(reprlib.repr(value).split())


def stable(value: Any) -> str:
    """Text that is the same for an equal value in another process. It includes any secrets."""
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(stable, value)))}}}"
    if isinstance(value, tuple):
        return f"({', '.join(map(stable, value))})"
    if isinstance(value, np.generic):
        return stable(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f"{f.name}={stable(getattr(value, f.name))}" for f in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(fields)})"
    if callable(value) and not isinstance(value, enum.Enum) and hasattr(value, "__name__"):
        return value.__name__
    return _ADDRESS.sub("", repr(value))


def publishable(experiment: Experiment, name: str, text: str, salt: str | None) -> str:
    """`text`, which describes a field; or if that holds a secret, what stands in for the text.

    The stand-in changes whenever the text does. `salt` is as for `fingerprint`.
    """
    if not holds_a_secret(getattr(experiment, name), name, experiment):
        return text
    return _ADDRESS.sub("", shown_field(experiment, name)) + fingerprint(text, salt)


def graph_constants(experiment: Experiment, salt: str | None = None) -> dict[str, str]:
    """A description of each GraphConst. Only with a `salt` does it hold in another process."""
    described = {}
    for name in names_marked(type(experiment), Marker.GRAPH_CONST):
        text = stable(getattr(experiment, name))
        described[f"GraphConst {name}"] = publishable(experiment, name, text, salt)
    return described
