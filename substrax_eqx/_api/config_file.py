"""A config file: values for a script's flags, in YAML, TOML or JSON."""

import collections.abc
import contextlib
import dataclasses
import enum
import json
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import SetupError, did_you_mean, import_extra
from .._core.secrets import redacted
from .._experiment.checks import conforms


class Expected(NamedTuple):
    """What a key of the file may hold."""

    hint: Any
    default: object  # A table in the file changes only those fields of a dataclass that it names.
    owner: type | None  # The class that declares it, and may declare it a secret.


class _UnfitError(Exception):
    """A value cannot stand for one of this type."""


def read_config(path: Path, expected: Mapping[str, Expected]) -> dict[str, object]:
    """The file's values by name, each of its declared type.

    Raises:
        SetupError: The file cannot be read, or has an unknown key or a wrong value.
    """
    content = _parsed(path)
    if content is None:  # An empty YAML file.
        return {}
    if not isinstance(content, dict):
        raise SetupError(f"{path} must map names to values, not be a {type(content).__name__}.")
    try:
        return _table(content, expected, prefix="")
    except SetupError as error:
        raise SetupError(f"In {path}, {error}") from None


def _parsed(path: Path) -> object:
    yaml = import_extra("yaml", "cli")
    parsers = {
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
        ".toml": tomllib.load,
        ".json": json.load,
    }
    if path.suffix.lower() not in parsers:
        raise SetupError(f"The name of the config file {path} must end in {', '.join(parsers)}.")
    try:
        with path.expanduser().open("rb") as file:
            return parsers[path.suffix.lower()](file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read the config file {path}: {error}") from None


def _table(
    content: Mapping[object, object], expected: Mapping[str, Expected], prefix: str
) -> dict[str, object]:
    values = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")  # As the flag spells it.
        if name not in expected:
            fix = did_you_mean(name, expected) or f" The keys are {', '.join(expected)}."
            raise SetupError(f"'{prefix}{key}' is not a key that a file can set.{fix}")
        if name in values:
            raise SetupError(f"{prefix}{name} is given twice.")
        hint, default, owner = expected[name]
        try:
            values[name] = _converted(value, hint, default, prefix + name)
        except _UnfitError:
            found = redacted(value, name, owner)
            raise SetupError(
                f"{prefix}{name} must be {_described(hint)}, not {found!r:.100}."
            ) from None
    return values


def _converted(value: object, hint: Any, default: object, where: str) -> object:
    """A file has only numbers, text, lists and tables. This makes of one what `hint` asks for."""
    kind = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if kind is typing.Annotated:
        return _converted(value, arguments[0], default, where)
    if kind in (typing.Union, types.UnionType):
        return _converted_to_any(value, arguments, default, where)
    if isinstance(kind, type) and kind is not Any:
        if isinstance(value, dict) and dataclasses.is_dataclass(kind):
            return _dataclass(value, kind, default, where)
        if isinstance(value, dict) and issubclass(kind, Mapping):
            return _mapping(value, arguments or (Any, Any), where)
        if isinstance(value, list) and issubclass(kind, collections.abc.Collection):
            value = _collection(value, kind, arguments, where)
        else:
            value = _scalar(value, kind)
    if not conforms(value, hint):
        raise _UnfitError
    return value


def _converted_to_any(value: object, hints: tuple[Any, ...], default: object, where: str) -> object:
    if type(value) in hints and not isinstance(value, list | dict):
        return value
    for hint in hints:
        with contextlib.suppress(_UnfitError):
            return _converted(value, hint, default, where)
    raise _UnfitError


def _scalar(value: object, kind: type) -> object:
    if isinstance(value, bool) and kind in (int, float):
        raise _UnfitError
    if kind is float and isinstance(value, int | str):  # YAML reads 1e-3 as text.
        with contextlib.suppress(ValueError):
            return float(value)
    if isinstance(value, str) and issubclass(kind, Path):
        return Path(value)
    if isinstance(value, str) and issubclass(kind, enum.Enum):
        return kind.__members__.get(value, value)
    return value


def _collection(items: list[object], kind: type, arguments: tuple[Any, ...], where: str) -> object:
    hints = [next(iter(arguments), Any)] * len(items)
    if kind is tuple and arguments and arguments[-1] is not Ellipsis:
        hints = list(arguments)
    if len(hints) != len(items):
        raise _UnfitError
    converted = [_converted(x, hint, None, where) for x, hint in zip(items, hints, strict=True)]
    if kind in (list, frozenset):
        return kind(converted)
    return tuple(converted)


def _mapping(content: dict[object, object], hints: tuple[Any, ...], where: str) -> object:
    key_hint, value_hint = hints
    return {
        _converted(key, key_hint, None, where): _converted(value, value_hint, None, where)
        for key, value in content.items()
    }


def _dataclass(content: dict[object, object], cls: Any, default: Any, where: str) -> object:
    hints = typing.get_type_hints(cls)
    expected = {
        field.name: Expected(hints[field.name], getattr(default, field.name, field.default), cls)
        for field in dataclasses.fields(cls)
        if field.init
    }
    values = _table(content, expected, prefix=f"{where}.")
    try:
        if isinstance(default, cls):
            return dataclasses.replace(default, **values)
        return cls(**values)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{where} is not a valid {cls.__name__}: {error}") from None


def _described(hint: Any) -> str:
    kind = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if kind is typing.Annotated:
        return _described(arguments[0])
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_described, arguments))
    if kind is typing.Literal:
        return " or ".join(map(repr, arguments))
    if hint is type(None):
        return "null"
    if isinstance(hint, enum.EnumType):
        return " or ".join(map(repr, hint.__members__))
    if isinstance(hint, type):
        return hint.__name__
    return str(hint).replace("typing.", "").replace("collections.abc.", "")
