"""The history on disk: an append-only file per series, so a save writes only what is new."""

import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._core.files import first_bytes, flush
from .._progress.history import History, Series
from .sealed import DamageError


class _Written(NamedTuple):
    """How much of a series its file holds."""

    length: int = 0  # In entries.
    size: int = 0  # In bytes.
    crc32: int = 0


def _path(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.bin"


def _record_type(dtype: Any, shape: Sequence[int]) -> np.dtype:
    return np.dtype([("step", "<i8"), ("value", jnp.dtype(dtype), tuple(shape))])


def _records(series: Series, start: int, stop: int) -> bytes:
    records = np.empty(stop - start, _record_type(series.values.dtype, series.values.shape[1:]))
    records["step"] = series.steps[start:stop]
    records["value"] = series.values[start:stop]
    return records.tobytes()


class HistoryWriter:
    """Keeps the files in `folder` up to date with a history that only grows."""

    def __init__(self, folder: Path, history: History, saved_step: int) -> None:
        """The files already hold `history` up to `saved_step`. What follows it is overwritten."""
        self._folder = folder
        self._written: dict[str, _Written] = {}
        for name, series in history.series.items():
            length = int(np.searchsorted(series.steps, saved_step, side="right"))
            data = _records(series, 0, length)
            self._written[name] = _Written(length, len(data), zlib.crc32(data))

    def append(self, history: History) -> list[dict[str, Any]]:
        """Returns what a checkpoint needs in order to read this much of the files back."""
        self._folder.mkdir(exist_ok=True)
        index = []
        for name, series in history.series.items():
            written = self._append_series(name, series)
            self._written[name] = written
            kind = {"dtype": str(series.values.dtype), "shape": series.values.shape[1:]}
            index.append({"name": name, **kind, "length": written.length, "crc32": written.crc32})
        flush(self._folder)
        return index

    def _append_series(self, name: str, series: Series) -> _Written:
        before = self._written.get(name, _Written())
        with _path(self._folder, name).open("ab") as file:
            if file.tell() < before.size:  # Cut or deleted meanwhile, and still whole in memory.
                before = _Written()
            data = _records(series, before.length, series.length)
            file.truncate(before.size)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return _Written(series.length, before.size + len(data), zlib.crc32(data, before.crc32))


def read_history(
    folder: Path, index: Sequence[Mapping[str, Any]]
) -> tuple[History, list[DamageError]]:
    """The series that are intact, and what is wrong with the others."""
    intact = {}
    damage = []
    for entry in index:
        try:
            intact[entry["name"]] = _read_series(folder, entry)
        except DamageError as error:
            damage.append(error)
    return History(intact), damage


def _read_series(folder: Path, entry: Mapping[str, Any]) -> Series:
    path = _path(folder, entry["name"])
    record_type = _record_type(entry["dtype"], entry["shape"])
    size = entry["length"] * record_type.itemsize
    data = b""
    if path.is_file():
        data = first_bytes(path, size)
    culprit = f"{path}, the history of {entry['name']!r},"
    if len(data) < size:
        raise DamageError(f"{culprit} is truncated or missing")
    if zlib.crc32(data) != entry["crc32"]:
        raise DamageError(f"{culprit} fails its checksum")
    records = np.frombuffer(data, record_type)
    return Series.of(records["step"].copy(), records["value"].copy())
