"""Folders that are whole or absent: written aside, checksummed, then renamed into place."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import CheckpointError, SetupError
from .._core.files import flush, write_atomically

MANIFEST = "manifest.json"

_TEMPORARY = ".substrax-tmp-"  # A folder that is being written or deleted.
_REPLACED = ".substrax-old-"  # A folder whose replacement is about to take its name.
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_CHUNK_BYTES = 1 << 22


class DamageError(CheckpointError):
    """Stored bytes are not those that were written."""


class _Checksum(NamedTuple):
    """A file's entry in a manifest."""

    size: int
    crc32: int


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turns a failure of the file system into a `CheckpointError`: "Could not <action>: ..."."""
    try:
        yield
    except SetupError:
        raise
    except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
        text = str(error)
        cause = next((known for known in _NO_ROOM if known in text), text)  # Orbax's is a page.
        raise CheckpointError(f"Could not {action}: {cause}.") from error


def write_text(path: Path, text: str) -> None:
    """Writes or replaces one file, atomically."""
    write_atomically({path: text})


def write_json(path: Path, value: Any) -> None:
    """Writes or replaces one file of strict JSON, atomically."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Raises `DamageError` if there is none."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DamageError(f"{path} is missing") from None
    except ValueError:
        value = None
    if not isinstance(value, dict) or not value:
        raise DamageError(f"{path} is truncated or is not valid JSON")
    return value


def temporary_for(folder: Path) -> Path:
    """Where to write the files that `seal(folder)` will move into place."""
    return folder.with_name(_TEMPORARY + folder.name)


def unused_name(folder: Path, reason: str) -> Path:
    """`<folder>.<reason>-<n>`, with the first `n` that is free."""
    names = (folder.with_name(f"{folder.name}.{reason}-{n}") for n in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path))


def seal(folder: Path) -> None:
    """Moves `temporary_for(folder)` into place. `tidy` removes a folder that this replaced."""
    temporary = temporary_for(folder)
    manifest = {name: _checksum(temporary / name) for name in sorted(_files(temporary))}
    write_json(temporary / MANIFEST, manifest)
    for path in (*temporary.rglob("*"), temporary):
        flush(path)
    if os.path.lexists(folder):
        folder.rename(folder.with_name(_REPLACED + folder.name))
    temporary.rename(folder)
    flush(folder.parent)


def verify(folder: Path, only: str | None = None) -> None:
    """Raises `DamageError`, naming the file, unless the folder, or `only`, is as sealed."""
    for name, expected in _manifest(folder).items():
        if only not in (None, name):
            continue
        path = folder / name
        if not path.is_file():
            raise DamageError(f"{path} is missing")
        found = _checksum(path)
        if found.size < expected.size:
            raise DamageError(f"{path} is truncated")
        if found != expected:
            raise DamageError(f"{path} fails its checksum")


def is_foreign(folder: Path) -> bool:
    """Whether it holds files, but no trace of having been sealed: no manifest, and no arrays."""
    if not folder.is_dir() or (folder / "arrays").is_dir():
        return False
    try:
        _manifest(folder)
    except DamageError:
        return bool(_files(folder) - {"checkpoint.json"})
    return False


def remove(folder: Path) -> None:
    """Deletes a sealed folder, unless it is a link, or holds anything that `seal` did not list."""
    if folder.is_symlink() or any(path.is_symlink() for path in folder.rglob("*")):
        return
    with contextlib.suppress(DamageError):
        if _files(folder) <= _manifest(folder).keys():
            shutil.rmtree(folder.rename(temporary_for(folder)))


def tidy(parent: Path) -> None:
    """Clears what a kill or a failed write left in `parent`."""
    for path in parent.glob(_TEMPORARY + "*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in parent.glob(_REPLACED + "*"):
        original = path.with_name(path.name.removeprefix(_REPLACED))
        if not original.exists():  # The replacement never arrived.
            path.rename(original)
            continue
        remove(path)
        if os.path.lexists(path):  # It holds something of the user's.
            path.rename(unused_name(original, "replaced"))


def _manifest(folder: Path) -> dict[str, _Checksum]:
    entries = read_json(folder / MANIFEST)
    for entry in entries.values():
        match entry:
            case [int(), int()]:
                pass
            case _:
                raise DamageError(f"{folder / MANIFEST} is not a list of checksums")
    return {name: _Checksum(*entry) for name, entry in entries.items()}


def _files(folder: Path) -> set[str]:
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return found - {MANIFEST}


def _checksum(path: Path) -> _Checksum:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
        return _Checksum(file.tell(), crc32)
