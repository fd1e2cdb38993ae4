"""The command line's flags: one for each plain field of an experiment, and for most settings."""

import ast
import contextlib
import copy
import dataclasses
import enum
import inspect
import itertools
import textwrap
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx

from .._core.errors import import_extra
from .._core.secrets import Redaction, is_wholly_hidden, names_a_credential, redacted
from .._experiment.experiment import Experiment
from .._experiment.markers import fields_of, mentioned
from .._experiment.settings import SETTINGS, TYPES, Settings

_PLAIN_TYPES = (int, float, str, Path, type(None), enum.Enum, Sequence, Mapping, frozenset)


class Flags(NamedTuple):
    """What a command line says."""

    fields: dict[str, Any]
    """Each field of the experiment that has a flag."""
    settings: dict[str, Any]
    """The other settings, where they differ from their defaults."""


def parse_flags(cls: type[Experiment], args: Sequence[str] | None) -> Flags:
    """Reads `args`, or the command line's. On `--help` or a wrong flag, it prints and exits."""
    tyro = import_extra("tyro", "cli")
    own_hints = {name: field.hint for name, field in fields_of(cls).items()}
    settings = [
        _as_field(name) for name in SETTINGS if SETTINGS[name].flag and name not in own_hints
    ]
    hints = {field.name: field.type for field in settings} | own_hints
    helps = _field_docstrings([Settings]) | _field_docstrings(
        cls.__mro__[: cls.__mro__.index(Experiment)]
    )
    fields = [f for f in dataclasses.fields(cls) if f.init and _fits_a_flag(hints[f.name])]

    flags = []
    for field in fields + settings:
        hint = typing.Annotated[hints[field.name], tyro.conf.arg(help=helps.get(field.name))]
        flags.append((field.name, hint, copy.copy(field)))
    options = dataclasses.make_dataclass("Options", flags, kw_only=True)

    registry = tyro.constructors.ConstructorRegistry()
    registry.struct_rule(_SecretDefaults(tyro))
    with registry:
        values = vars(tyro.cli(options, args=args, description=_description(cls)))
    return Flags(
        fields={f.name: values[f.name] for f in fields},
        settings={f.name: values[f.name] for f in settings if values[f.name] != f.default},
    )


def _as_field(name: str) -> dataclasses.Field[Any]:
    """A setting, in the form that an experiment's fields have."""
    setting = SETTINGS[name]
    hint = TYPES[name] if setting.flag is True else setting.flag
    holder = dataclasses.make_dataclass("Holder", [(name, hint, setting.default)])
    return dataclasses.fields(holder)[0]


class _SecretDefaults:
    """A rule for tyro that keeps secret defaults out of its help, and changes nothing else.

    tyro asks it about each value that it may split into several flags, at any depth.
    """

    def __init__(self, tyro: Any) -> None:
        self._tyro = tyro
        self._is_asking_tyro = False
        self._wholly_secret: list[Any] = []  # Defaults of which every part is secret too.

    def __call__(self, info: Any) -> Any:
        if self._is_asking_tyro:
            return None  # On to tyro's own rules.
        self._is_asking_tyro = True
        try:
            spec = self._tyro.constructors.ConstructorRegistry.get_struct_spec(info)
        finally:
            self._is_asking_tyro = False
        if not isinstance(spec, self._tyro.constructors.StructConstructorSpec):
            return spec
        return dataclasses.replace(spec, fields=tuple(self._masked(f, info) for f in spec.fields))

    def _masked(self, field: Any, parent: Any) -> Any:
        if field.default is self._tyro.MISSING or field.default is self._tyro.MISSING_NONPROP:
            return field
        owner = parent.type if dataclasses.is_dataclass(parent.type) else None
        clean = redacted(field.default, field.name, owner)
        if any(parent.default is secret for secret in self._wholly_secret):
            clean = Redaction()
        if clean is field.default:
            return field
        if is_wholly_hidden(clean) or names_a_credential(field.name):
            self._wholly_secret.append(field.default)
        hint = self._tyro.conf.arg(help_behavior_hint=f"(default: {clean})")
        return dataclasses.replace(field, type=typing.Annotated[field.type, hint])


def _description(cls: type) -> str:
    written = vars(cls).get("__doc__") or ""
    is_generated = written.startswith(f"{cls.__name__}(")  # By dataclasses, from the signature.
    if written and not is_generated:
        return inspect.cleandoc(written)
    return f"Trains {cls.__name__}."


def _field_docstrings(classes: Sequence[type]) -> dict[str, str]:
    """The string under each field. Only the source has these, so they may be out of reach."""
    found = {}
    for owner in reversed(classes):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found


def _fits_a_flag(hint: Any) -> bool:
    """Arrays, models and functions keep their defaults."""

    def fits(item: Any) -> bool:
        cls = typing.get_origin(item) or item
        if not isinstance(cls, type) or cls in (types.UnionType, typing.Annotated):
            return True
        is_config = dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module)
        return is_config or issubclass(cls, _PLAIN_TYPES)

    return all(map(fits, mentioned(hint)))
