"""Large arrays that no step changes. They are stored once, for all checkpoints that hold them."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._core.checksums import checksum, is_readable
from .._core.cluster import Cluster
from . import sealed
from .arrays import Index, Named
from .directory import RECORD, RunDirectory
from .migration import migrated
from .sealed import DamageError

INDEX = "index.json"
SECTIONS = ("frozen", "fields")


class Reference(NamedTuple):
    """How a checkpoint points to such arrays.

    Attributes:
        folder: Its name in the run directory: the section's, or that with a number.
        key: A checksum of the arrays and their names. Format 1 has none.
    """

    folder: str
    key: str | None


def key_of(named: Named, cluster: Cluster) -> str:
    """Equal for the same arrays. Those split over processes must also be split alike."""
    parts = []
    for _, array in named:
        if is_readable(array):
            parts.append(array)
        else:
            parts += [shard.data for shard in array.addressable_shards]
    numbers = cluster.agree(checksum(parts) >> 1)
    if all(is_readable(array) for _, array in named):
        numbers = numbers[:1]
    types = [(name, str(array.dtype), array.shape) for name, array in named]
    return f"{zlib.crc32(repr((types, list(map(int, numbers)))).encode()):08x}"


def find(directory: RunDirectory, section: str, key: str) -> Reference:
    """The folder that holds these arrays, or else the first name that is free."""
    for folder in _folders(directory, section):
        if _key_in(folder) == key:
            return Reference(folder.name, key)
    names = itertools.chain([section], (f"{section}-{n}" for n in itertools.count(2)))
    return Reference(next(n for n in names if not os.path.lexists(directory.path / n)), key)


def verified_index(directory: RunDirectory, reference: Reference) -> Index:
    """Raises `DamageError` unless the folder is whole, and holds what was referred to."""
    folder = directory.path / reference.folder
    sealed.verify(folder)
    index: dict[str, Any] = sealed.read_json(folder / INDEX)
    if reference.key not in (None, index.pop("key", None)):
        raise DamageError(f"{folder} holds other arrays")
    return index


def remove_unused(directory: RunDirectory, latest: Sequence[Reference]) -> None:
    """Deletes the folders that no checkpoint refers to, unless one's record cannot be read."""
    in_use = {reference.folder for reference in latest}
    folders = [f for name in SECTIONS for f in _folders(directory, name) if f.name not in in_use]
    with contextlib.suppress(DamageError, KeyError):
        for step in directory.steps() if folders else ():
            record = migrated(sealed.read_json(directory.checkpoint(step) / RECORD), directory)
            in_use |= {folder for folder, _ in record["apart"].values()}
        for folder in folders:
            if folder.name not in in_use:
                sealed.remove(folder)


def _folders(directory: RunDirectory, section: str) -> list[Path]:
    found = [directory.path / section, *directory.path.glob(f"{section}-[0-9]*")]
    return [path for path in found if "." not in path.name and (path / INDEX).is_file()]


def _key_in(folder: Path) -> str | None:
    try:
        return sealed.read_json(folder / INDEX).get("key")
    except DamageError:
        return None
