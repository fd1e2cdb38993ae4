"""Reading the records of earlier formats."""

from collections.abc import Mapping
from typing import Any

from .._progress.position import DataShape, Offset
from . import sealed, tagged_json
from .directory import RunDirectory

UNKNOWN = "unknown"
"""In `choices`, stands for a value that cannot be compared with today's."""

_NEW_CHOICES = ("the data", "the validation data", "rows in a batch")
_MAYBE_GIVEN = ("model", "optimizer", "schedules")


def migrated(record: Mapping[str, Any], directory: RunDirectory) -> dict[str, Any]:
    """A checkpoint's record in today's format. Its `format` still tells which one it was in."""
    if record["format"] > 1:
        return dict(record)
    identity = dict(record["identity"])
    accum = identity.pop("accum")
    choices = _choices(record["choices"]) | {"accum": accum}
    batches = choices["batches per epoch"]
    standing = record["standing"]
    settings = _settings(directory)
    return {
        **record,
        "callbacks_owed": 0,
        "tally": tagged_json.encoded({}),
        "changed_at": -1,
        "offset": Offset()._asdict(),
        "standing": standing | {"judged": record["validated"], "counted": standing["best_value"]},
        "device_values": None,  # They are in the history.
        "experiment": UNKNOWN,
        "identity": identity,
        "choices": choices,
        "settings": settings,
        "keywords": [*settings, *_MAYBE_GIVEN],
        "data": DataShape(int(accum), int(batches) if batches.isdecimal() else None)._asdict(),
        "basis": None,
        "fields": {},
        "parts": {},
        "apart": {} if "frozen" in record["arrays"] else {"frozen": ["frozen", None]},
    }


def _choices(stored: Mapping[str, str]) -> dict[str, str]:
    choices = {**stored, **dict.fromkeys(_NEW_CHOICES, UNKNOWN)}
    for name, text in choices.items():
        if " #" in text and not name.startswith("Device "):  # A checksum of Python's bytecode.
            choices[name] = UNKNOWN
    return choices


def _settings(directory: RunDirectory) -> dict[str, Any]:
    """Format 1 kept them only for the latest start."""
    try:
        return sealed.read_json(directory.info).get("settings", {})
    except sealed.DamageError:
        return {}
