"""The settings of one run, from keywords and from Host fields of the same name, checked."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias, cast

import numpy as np

from .._core.errors import SetupError, did_you_mean, warn
from .._core.secrets import redacted
from .checks import conforms
from .experiment import Experiment
from .markers import Marker, fields_of, names_marked
from .settings import SETTINGS, TYPES, Settings

Origin: TypeAlias = Literal["keyword", "field"]

FIELD_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.from_field)
"""The settings that a Host field can give."""


@dataclasses.dataclass(frozen=True)
class ChosenSettings:
    """A value for every setting.

    Attributes:
        values: All of them, defaults included.
        origins: Where each one came from that is not a default.
    """

    values: Settings
    origins: Mapping[str, Origin]

    def get(self, name: str) -> object:
        """The value of a setting whose name is known only at run time."""
        return self.values.get(name)

    def overridden(self, **values: object) -> "ChosenSettings":
        """With some values replaced by the trainer itself, and checked again."""
        given = {name: self.get(name) for name in self.origins}
        checked = _checked({**given, **values}, self.origins, owner="").values
        changed = {name: checked.get(name) for name in values}
        return ChosenSettings(cast(Settings, {**self.values, **changed}), self.origins)


def choose_settings(
    experiment: Experiment,
    keywords: Mapping[str, object],
    only: Collection[str] = SETTINGS,
    droppable: Collection[str] = (),
) -> ChosenSettings:
    """Keywords win over fields, and fields over defaults. Settings outside `only` are defaults.

    So are those in `droppable` that need another setting which is not given.

    Raises:
        SetupError: For a wrong name or value, and for what looks like a setting but is none.
    """
    cls = type(experiment)
    _check_keywords(cls, keywords)
    _check_fields(cls, keywords)
    hosts = names_marked(cls, Marker.HOST)
    given = {name: getattr(experiment, name) for name in hosts if name in FIELD_NAMES}
    given = {name: value for name, value in {**given, **keywords}.items() if name in only}
    values = {name: setting.default for name, setting in SETTINGS.items()} | given
    given = {
        n: v for n, v in given.items() if not (n in droppable and _lacks_what_it_needs(n, values))
    }
    origins: dict[str, Origin] = {}
    for name in given:
        origins[name] = "keyword" if name in keywords else "field"
    return _checked(given, origins, cls.__name__)


def check_settings(keywords: Mapping[str, object]) -> ChosenSettings:
    """From keywords alone, whose names are known to be right."""
    return _checked(keywords, dict.fromkeys(keywords, "keyword"), owner="")


def _checked(
    given: Mapping[str, object], origins: Mapping[str, Origin], owner: str
) -> ChosenSettings:
    values = {name: setting.default for name, setting in SETTINGS.items()}
    for name, value in given.items():
        values[name] = _in_plain_form(name, value)
    for name in given:
        if problem := _problem_with(name, values):
            error = SetupError(problem)
            if owner and origins.get(name) == "field":
                error.add_note(
                    f"The field {owner}.{name} gives that setting. If it means something else, "
                    "rename it."
                )
            raise error
    return ChosenSettings(cast(Settings, values), origins)


def _in_plain_form(name: str, value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if name == "monitor" and isinstance(value, list):  # As a config file writes a pair.
        return tuple(value)
    return value


def _problem_with(name: str, values: Mapping[str, object]) -> str | None:
    setting = SETTINGS[name]
    value = values[name]
    if value is setting.default or not setting.wanted:
        return None
    if not (_has_type(value, TYPES[name]) and (value is None or setting.accepts(value))):
        wanted = setting.wanted
        if name == "monitor" and isinstance(value, str):
            wanted = wanted.replace("'accuracy'", repr(value))
        return f"{name} must be {wanted}, not {redacted(value)!r:.100}."
    if not _lacks_what_it_needs(name, values):
        return None
    problem = f"{name} needs {setting.needs}=, which is not given."
    if setting.unless is None:
        return problem
    return f"{problem} To go by the training loss, pass monitor='train/loss'."


def _lacks_what_it_needs(name: str, values: Mapping[str, object]) -> bool:
    setting = SETTINGS[name]
    if values[name] is setting.default or not values[name]:
        return False
    if setting.needs is None or values[setting.needs] is not None:
        return False
    return setting.unless is None or not setting.unless(values)


def _has_type(value: object, hint: object) -> bool:
    if isinstance(value, list) and value:  # beartype would look at one item alone.
        return all(conforms([item], hint) for item in value)
    return conforms(value, hint)


def _check_keywords(cls: type, keywords: Mapping[str, object]) -> None:
    for name in sorted(keywords.keys() - SETTINGS.keys()):
        if name in fields_of(cls):
            fix = f" It is a field: write {cls.__name__}({name}=...)."
        elif name in ("lr", "learning_rate"):
            fix = " Pass optimizer=OptimizerConfig(learning_rate=...)."
        elif name in ("batch_size", "shuffle"):
            fix = f" It belongs to the loader: sx.ArrayLoader(data, {name}=...)."
        else:
            fix = did_you_mean(name, SETTINGS) or f" The settings are {', '.join(SETTINGS)}."
        raise SetupError(f"{name!r} is not a setting.{fix}")


def _check_fields(cls: type, keywords: Mapping[str, object]) -> None:
    """Finds what looks like a setting on the class, and would be ignored."""
    fields = fields_of(cls)
    open_names = [name for name in FIELD_NAMES if name not in keywords]
    for name in open_names:
        if name in fields and (marker := fields[name].marker) is not Marker.HOST:
            warn(
                f"{cls.__name__}.{name} is marked {marker.value}, so it does not give the "
                f"setting {name}. Make it a Host field, or pass {name}= as a keyword."
            )
        elif name not in fields and hasattr(cls, name) and not callable(getattr(cls, name)):
            raise SetupError(
                f"{cls.__name__}.{name} is not a field, so it does not give the setting {name}. "
                f"Write `{name}: <type> = ...`, pass {name}= as a keyword, or rename it."
            )
