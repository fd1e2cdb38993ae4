"""What a directory in format 1 tells of its experiment's fields.

Its `run.json` holds scalars exactly, and anything else only as a few words. Its checkpoints hold a
description of each GraphConst and a checksum of each Device field.
"""

import ast
import pathlib

from ..._experiment.checks import conforms
from ..._experiment.describe import shown, stable
from ..._experiment.experiment import Experiment, with_values
from ..._experiment.markers import Marker, fields_of
from ..._store.checkpoint import Checkpoint
from ..._store.fields import Record, record_of
from .description import contents

_NOT_STORED: Record = {"opaque": "a value that format 1 did not store"}


def format_1_records(checkpoint: Checkpoint, experiment: Experiment) -> dict[str, Record]:
    """Records as format 2 has them. A value that was not stored is known only where it is given."""
    stored = checkpoint.description.settings
    salt = checkpoint.description.run_id
    records = {}
    for name, (marker, hint) in fields_of(type(experiment)).items():
        value = vars(experiment)[name]
        if marker is Marker.HOST:
            if name not in stored:
                continue
            is_as_given = stored[name] in (shown(value), str(value))
            candidates = [value] if is_as_given else _scalars(stored[name], hint)
        else:
            # The checkpoint's own description is exact for its step, and `run.json` may be later.
            described = {**checkpoint.description.identity, **checkpoint.description.choices}
            text = described.get(f"{marker.value} {name}")
            if text is None:
                continue
            describe = stable if marker is Marker.GRAPH_CONST else contents
            options = [value, *_scalars(stored.get(name), hint), *_literals(text, hint)]
            candidates = [option for option in options if describe(option) == text]
        records[name] = _NOT_STORED
        if candidates:
            records[name] = record_of(with_values(experiment, {name: candidates[0]}), name, salt)
    return records


def _scalars(stored: object, hint: object) -> list[object]:
    """The stored scalar, if the field's type shows that it is not just words for another value."""
    if isinstance(stored, str) and conforms(pathlib.Path(), hint) and not conforms("", hint):
        return [pathlib.Path(stored)]
    is_ambiguous = isinstance(stored, str) and conforms(object(), hint)
    return [stored] if conforms(stored, hint) and not is_ambiguous else []


def _literals(text: str, hint: object) -> list[object]:
    """A number or a tuple that the description spells out. Reading it runs no code."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return []
    return [option for option in (value, (value,)) if conforms(option, hint)]
