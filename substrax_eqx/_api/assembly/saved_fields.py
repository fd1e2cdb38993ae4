"""The experiment of a saved run: the one given, with its defaults replaced by what was saved."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..._core.errors import SetupError
from ..._experiment.chosen import FIELD_NAMES
from ..._experiment.describe import shown, shown_field
from ..._experiment.experiment import Experiment, with_values
from ..._experiment.markers import Marker, fields_of
from ..._store.checkpoint import Checkpoint
from ..._store.fields import Record, plain_value, record_of, restored
from .format_1_fields import format_1_records

_NO_DEFAULT = dataclasses.MISSING


def with_saved_fields(
    given: Experiment | type[Experiment], checkpoint: Checkpoint
) -> tuple[Experiment, dict[str, str]]:
    """The experiment, and a sentence for each field that is given otherwise than it was saved.

    Raises:
        SetupError: A field is left at its default, had another value, and that was not stored.
    """
    cls = given if isinstance(given, type) else type(given)
    if not issubclass(cls, Experiment):
        raise SetupError(f"Expected an sx.Experiment or its class, not {given!r:.80}.")
    defaults = {field.name: _default_of(field) for field in dataclasses.fields(cls)}
    blank = object.__new__(cls)
    vars(blank).update(defaults)
    experiment = blank if isinstance(given, type) else given
    salt = checkpoint.description.run_id
    records = checkpoint.record["fields"] or format_1_records(checkpoint, experiment)
    arrays = functools.cache(lambda: checkpoint.read_named("fields"))

    saved = {}
    changes = {}
    for name in defaults.keys() & records.keys():
        is_given = getattr(experiment, name) is not _NO_DEFAULT
        now = record_of(experiment, name, salt) if is_given else None
        if _are_same(now, records[name]):
            continue
        has_default = defaults[name] is not _NO_DEFAULT
        if is_given and not (has_default and _are_same(now, record_of(blank, name, salt))):
            was = shown(plain_value(records[name]))
            changes[name] = f"{name} was {was}, and is now {shown_field(experiment, name)}"
        else:
            saved |= _saved_value(blank, name, records[name], arrays)
    if isinstance(given, type):
        experiment = _built(cls, defaults, saved)
    return with_values(experiment, saved), dict(sorted(changes.items()))


def _default_of(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def _are_same(one: Record | None, other: Record) -> bool:
    """The same arrays are the same value, on the host or on a device."""
    if one is not None and "arrays" in one:
        return one["arrays"] == other.get("arrays")
    return one == other


def _saved_value(
    blank: Experiment, name: str, record: Record, arrays: Callable[[], Mapping[str, Any]]
) -> dict[str, object]:
    """Empty for an object that was not stored, and that the saved function does not depend on."""
    cls = type(blank)
    marker, hint = fields_of(cls)[name]
    default = getattr(blank, name)
    try:
        return {name: restored(record, name, default, hint, arrays() if "arrays" in record else {})}
    except LookupError:
        pass
    # What a Host field does to the model shows in the model's own parts, which are checked.
    is_harmless = marker is Marker.HOST and ("opaque" in record or name in FIELD_NAMES)
    if is_harmless and default is not _NO_DEFAULT:
        return {}
    why = "is a secret, so it was not stored" if "withheld" in record else "could not be stored"
    raise SetupError(
        f"The run had a value of its own for {cls.__name__}.{name}, which {why}. Give it again: "
        f"sx.load({cls.__name__}({name}=...), ...)."
    )


def _built(
    cls: type[Experiment], defaults: Mapping[str, object], saved: Mapping[str, object]
) -> Any:
    """Through its constructor, which may derive some fields from others."""
    names = {field.name for field in dataclasses.fields(cls) if field.init}
    try:
        return cls(**{name: saved[name] for name in names & saved.keys()})
    except TypeError as error:
        raise SetupError(
            f"{cls.__name__} cannot be built from the saved fields alone: {error}. "
            "Pass an instance."
        ) from error
