"""The history on disk: an append-only file per series, so a save writes only what is new."""

import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._files import flush
from .._history import History, Series
from .sealed import DamageError


def _path(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.bin"


def _record_type(dtype: Any, shape: Sequence[int]) -> np.dtype:
    return np.dtype([("step", "<i8"), ("value", jnp.dtype(dtype), tuple(shape))])


def _records(series: Series, start: int, stop: int) -> bytes:
    records = np.empty(stop - start, _record_type(series.values.dtype, series.values.shape[1:]))
    records["step"], records["value"] = series.steps[start:stop], series.values[start:stop]
    return records.tobytes()


class HistoryWriter:
    def __init__(self, folder: Path, history: History, saved_step: int) -> None:
        """The files already hold `history` up to `saved_step`. What follows it is overwritten."""
        self._folder = folder
        self._written: dict[str, tuple[int, int, int]] = {}  # Entries, bytes and their checksum.
        for name, series in history.series.items():
            length = int(np.searchsorted(series.steps, saved_step, side="right"))
            data = _records(series, 0, length)
            self._written[name] = length, len(data), zlib.crc32(data)

    def append(self, history: History) -> list[dict[str, Any]]:
        """Returns what a checkpoint needs in order to read this much of the files back."""
        self._folder.mkdir(exist_ok=True)
        index = []
        for name, series in history.series.items():
            length, size, checksum = self._written.get(name, (0, 0, 0))
            with _path(self._folder, name).open("ab") as file:
                if file.tell() < size:  # Cut or deleted meanwhile, and still whole in memory.
                    length = size = checksum = 0
                data = _records(series, length, series.length)
                file.truncate(size)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            checksum = zlib.crc32(data, checksum)
            self._written[name] = series.length, size + len(data), checksum
            kind = {"dtype": str(series.values.dtype), "shape": series.values.shape[1:]}
            index.append({"name": name, **kind, "length": series.length, "crc32": checksum})
        flush(self._folder)
        return index


def read_history(
    folder: Path, index: Sequence[Mapping[str, Any]]
) -> tuple[History, list[DamageError]]:
    """The series that are intact, and what is wrong with the others."""
    intact, damage = {}, []
    for entry in index:
        path, kind = _path(folder, entry["name"]), _record_type(entry["dtype"], entry["shape"])
        size = entry["length"] * kind.itemsize
        data = path.read_bytes()[:size] if path.is_file() else b""
        if len(data) == size and zlib.crc32(data) == entry["crc32"]:
            records = np.frombuffer(data, kind)
            intact[entry["name"]] = Series.of(records["step"].copy(), records["value"].copy())
        else:
            problem = "fails its checksum" if len(data) == size else "is truncated or missing"
            damage.append(DamageError(f"{path}, the history of {entry['name']!r}, {problem}"))
    return History(intact), damage
