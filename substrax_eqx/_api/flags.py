"""The command line's flags: one for each plain field of an experiment, and for most settings."""

import argparse
import dataclasses
import enum
import inspect
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx

from .._core.errors import import_extra
from .._core.secrets import Redaction, is_wholly_hidden, names_a_credential, redacted
from .._experiment.docstrings import field_docstrings
from .._experiment.experiment import Experiment
from .._experiment.markers import Marker, fields_of, mentioned
from .._experiment.settings import SETTINGS, TYPES, Settings
from .config_file import Expected, read_config

_PLAIN_TYPES = (int, float, str, Path, type(None), enum.Enum, Sequence, Mapping, frozenset)
_HORIZONS = ("max_steps", "max_epochs")
_CONFIG_HELP = "A YAML, TOML or JSON file of values for these flags. A flag overrides it."


class Flags(NamedTuple):
    """What a command line and its config file say."""

    fields: dict[str, Any]
    """Each field of the experiment that has a flag."""
    settings: dict[str, Any]
    """The other settings, where they differ from their defaults."""


class _Flag(NamedTuple):
    """One field or setting, as the command line offers it."""

    hint: Any
    default: object  # `dataclasses.MISSING` makes it required.
    help: str | None
    is_shown: bool = True  # False for a field that is declared `repr=False`.


def parse_flags(cls: type[Experiment], args: Sequence[str] | None) -> Flags:
    """Reads `args`, or the command line's. On `--help` or a wrong flag, it prints and exits.

    Raises:
        SetupError: For a mistake in the config file.
    """
    fields = _flags_of_fields(cls)
    settings = _flags_of_settings(cls)
    flags = fields | settings
    config_flag = _config_flag(flags)
    early = _early_flags(config_flag, args)
    from_file = {}
    if early.config is not None:
        expected = {name: Expected(flag.hint, flag.default, cls) for name, flag in flags.items()}
        from_file = read_config(early.config, expected)
    for name, value in from_file.items():
        flags[name] = flags[name]._replace(default=value)

    values = _parsed(flags, config_flag, args, _description(cls))
    keywords = {name: values[name] for name in settings if values[name] != settings[name].default}
    on_command_line = [name for name in _HORIZONS if getattr(early, name) is not None]
    for name in _replaced_horizons(cls, on_command_line, from_file):
        keywords.pop(name, None)
        if name in fields_of(cls):
            keywords[name] = None
    return Flags(fields={name: values[name] for name in fields}, settings=keywords)


def _flags_of_fields(cls: type[Experiment]) -> dict[str, _Flag]:
    helps = {
        name: text for name, text in field_docstrings(Settings).items() if _is_setting(cls, name)
    }
    for owner in reversed(cls.__mro__[: cls.__mro__.index(Experiment)]):
        helps |= field_docstrings(owner)
    flags = {}
    for field in dataclasses.fields(cls):
        hint = fields_of(cls)[field.name].hint
        if field.init and _fits_a_flag(hint):
            default = field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            flags[field.name] = _Flag(hint, default, helps.get(field.name), field.repr)
    return flags


def _flags_of_settings(cls: type[Experiment]) -> dict[str, _Flag]:
    """A field of the same name keeps the flag for itself."""
    helps = field_docstrings(Settings)
    flags = {}
    for name, setting in SETTINGS.items():
        if setting.flag and name not in fields_of(cls):
            hint = setting.flag
            if setting.flag is True:
                hint = TYPES[name]
            flags[name] = _Flag(hint, setting.default, helps.get(name))
    return flags


def _is_setting(cls: type[Experiment], name: str) -> bool:
    """Whether the flag with a setting's name gives that setting, and not an unrelated field."""
    field = fields_of(cls).get(name)
    return field is None or (field.marker is Marker.HOST and SETTINGS[name].from_field)


def _config_flag(flags: Mapping[str, _Flag]) -> str:
    """A field named `config` keeps that flag. A dataclass needs only `--config.<name>`."""
    own = flags.get("config")
    if own is None or any(map(dataclasses.is_dataclass, mentioned(own.hint))):
        return "config"
    return "config-file"


def _early_flags(config_flag: str, args: Sequence[str] | None) -> argparse.Namespace:
    """What tyro cannot tell: the file that holds its defaults, and which horizons were typed."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{config_flag}", dest="config", type=Path, metavar="FILE")
    for name in _HORIZONS:
        parser.add_argument(f"--{name.replace('_', '-')}", f"--{name}", dest=name, nargs="*")
    return parser.parse_known_args(args)[0]


def _replaced_horizons(cls: type[Experiment], *sources: Collection[str]) -> list[str]:
    """The first of these sources that names a horizon replaces both: the other is switched off."""
    horizons = [name for name in _HORIZONS if _is_setting(cls, name)]
    for named in sources:
        if any(name in named for name in horizons):
            return [name for name in horizons if name not in named]
    return []


def _parsed(
    flags: Mapping[str, _Flag], config_flag: str, args: Sequence[str] | None, description: str
) -> dict[str, Any]:
    """The value of each flag, from tyro, which reads them into a dataclass."""
    tyro = import_extra("tyro", "cli")
    members = []
    for name, flag in flags.items():
        hint = typing.Annotated[flag.hint, tyro.conf.arg(help=flag.help)]
        members.append((name, hint, _as_field(flag)))
    config = tyro.conf.arg(name=config_flag, metavar="FILE", help=_CONFIG_HELP)
    members.append(("file_of_flags", typing.Annotated[Path | None, config], None))
    options = dataclasses.make_dataclass("Options", members, kw_only=True)

    registry = tyro.constructors.ConstructorRegistry()
    registry.struct_rule(_SecretDefaults(tyro))
    with registry:
        return vars(tyro.cli(options, args=args, description=description))


def _as_field(flag: _Flag) -> Any:
    if flag.default is dataclasses.MISSING:
        return dataclasses.field(repr=flag.is_shown)
    return dataclasses.field(default_factory=lambda: flag.default, repr=flag.is_shown)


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


def _fits_a_flag(hint: Any) -> bool:
    """Arrays, models and functions keep their defaults."""

    def fits(item: Any) -> bool:
        cls = typing.get_origin(item) or item
        if not isinstance(cls, type) or cls in (types.UnionType, typing.Annotated):
            return True
        is_config = dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module)
        return is_config or issubclass(cls, _PLAIN_TYPES)

    return all(map(fits, mentioned(hint)))
