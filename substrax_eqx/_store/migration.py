"""Reading the records of earlier formats."""

from collections.abc import Mapping
from typing import Any

from . import tagged_json

UNKNOWN = "unknown"
"""In `choices`, stands for a value that cannot be compared with today's."""


def migrated(record: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's record in today's format. Its `format` still tells which one it was in."""
    if record["format"] > 1:
        return dict(record)
    standing = record["standing"] | {"judged": record["validated"]}
    choices = dict(record["choices"])
    for name, text in choices.items():
        if " #" in text and not name.startswith("Device "):  # A checksum of Python's bytecode.
            choices[name] = UNKNOWN
    added = {"callbacks_owed": 0, "tally": tagged_json.encoded({})}
    return {**record, **added, "standing": standing, "choices": choices}
