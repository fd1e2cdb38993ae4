"""Schedule keys, as the user writes them."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from .._core.errors import SetupError
from ..optim._description import CLIP_FIELDS

RATE = "learning_rate"
AVERAGE = "ema"


@dataclasses.dataclass(frozen=True)
class Key:
    """One entry of `schedules()` or of a sweep's grid.

    Attributes:
        path: As written: `("opt", "backbone", "learning_rate")`, or one name.
        value: A constant, a factory of a curve, or an `on_plateau` of either.
    """

    path: tuple[str, ...]
    value: Any

    def __str__(self) -> str:
        return ".".join(self.path)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def field(self) -> str:
        """The name, as optax calls it."""
        return CLIP_FIELDS.get(self.name, self.name)

    @property
    def space(self) -> str | None:
        """`"opt"` or `"device"`, where the key says which it means."""
        return self.path[0] if len(self.path) > 1 else None

    @property
    def prefix(self) -> tuple[str, ...]:
        """The optimizer and the group that it names, if any."""
        return self.path[1:-1]


def as_dict(*path: str) -> str:
    """A key as the user would write it."""
    return "".join(f"{{{json.dumps(part)}: " for part in path) + "..." + "}" * len(path)


def read_keys(entries: object) -> list[Key]:
    """The keys of a dict that may nest, and whose names may be dotted."""
    if not isinstance(entries, Mapping):
        raise SetupError(f"schedules() must return a dict, not {type(entries).__name__}.")
    keys = list(_flattened(entries, ()))
    for key in keys:
        if key.path in (("device",), ("opt",)):
            raise SetupError(
                f"'{key}' is reserved, and holds a dict: {as_dict(key.name, 'field')}."
            )
    return keys


def _flattened(entries: Mapping[object, object], above: tuple[str, ...]) -> Iterator[Key]:
    for name, value in entries.items():
        if not isinstance(name, str):
            raise SetupError(f"Schedule keys are strings, and {name!r} is not.")
        path = (*above, *name.split("."))
        is_device_field = above == ("device",) and len(path) == 2
        if isinstance(value, Mapping):
            yield from _flattened(value, path)
        elif path[0] == "opt" or len(path) == 1 or is_device_field:
            yield Key(path, value)
        else:
            fix = as_dict("device", path[1]) if path[0] == "device" else as_dict("opt", *path)
            raise SetupError(
                f"The key '{'.'.join(path)}' is a path, and paths go only under 'opt', to a "
                f"group's field. Write {fix}."
            )
