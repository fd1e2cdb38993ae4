"""Folders that are whole or absent: written aside, checksummed, then renamed into place."""

import contextlib
import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import CheckpointError

MANIFEST = "manifest.json"
_TEMPORARY, _REPLACED = ".substrax-tmp-", ".substrax-old-"
_CAUSES = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class DamageError(CheckpointError):
    """Stored bytes are not those that were written."""


def temporary_for(path: Path) -> Path:
    return path.with_name(_TEMPORARY + path.name)


def tidy(folder: Path) -> None:
    """Clears what a kill or a failed write left in `folder`."""
    for path in folder.glob(_REPLACED + "*"):
        original = path.with_name(path.name.removeprefix(_REPLACED))
        if original.exists():
            remove(path)
        else:
            path.rename(original)
    for path in folder.glob(_TEMPORARY + "*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
        text = str(error)
        cause = next((known for known in _CAUSES if known in text), text)  # Orbax's is a page long.
        raise CheckpointError(f"Could not {action}: {cause}.") from error


def flush(path: Path) -> None:
    """To the disk itself, so that a power cut loses nothing that a later rename points to."""
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    temporary = temporary_for(path)
    temporary.write_text(text, "utf-8")
    flush(temporary)
    temporary.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    except ValueError:
        value = None
    if not isinstance(value, dict) or not value:
        raise DamageError(f"{path} is truncated or is not valid JSON")
    return value


def _files(folder: Path) -> set[str]:
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return found - {MANIFEST}


def _checksum(path: Path) -> list[int]:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            value = zlib.crc32(chunk, value)
        return [file.tell(), value]


def seal(folder: Path) -> None:
    """Moves `temporary_for(folder)` into place. `tidy` removes a folder that this replaced."""
    temporary = temporary_for(folder)
    write_json(
        temporary / MANIFEST, {n: _checksum(temporary / n) for n in sorted(_files(temporary))}
    )
    for path in (*temporary.rglob("*"), temporary):
        flush(path)
    if folder.exists():
        folder.rename(folder.with_name(_REPLACED + folder.name))
    temporary.rename(folder)
    flush(folder.parent)


def verify(folder: Path) -> None:
    for name, expected in read_json(folder / MANIFEST).items():
        path = folder / name
        if not path.is_file():
            raise DamageError(f"{path} is missing")
        if (found := _checksum(path)) != expected:
            is_short = found[0] < expected[0]
            raise DamageError(f"{path} {'is truncated' if is_short else 'fails its checksum'}")


def remove(folder: Path) -> None:
    """Leaves the folder alone if it holds anything that `seal` did not list."""
    with contextlib.suppress(DamageError):
        if _files(folder) <= read_json(folder / MANIFEST).keys():
            shutil.rmtree(folder.rename(temporary_for(folder)))
