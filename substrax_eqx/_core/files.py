"""Local paths, and writing files so that each is whole or absent."""

import contextlib
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

from .errors import SetupError
from .secrets import scrubbed

DRAFT_PREFIX = ".substrax-draft-"

# A scheme has two letters or more, unlike a Windows drive. A `Path` keeps only one of the slashes
# after it, and `absolute()` puts folders before it.
_URL = re.compile(r"://|(^|[/\\])[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def local_path(path: str | os.PathLike[str], role: str) -> Path:
    """The absolute form of a path that the user gave. Nothing is created.

    Args:
        path: Text or a path-like object.
        role: What the user knows it as, such as `"run_dir"`.

    Raises:
        SetupError: It is a URL, or no path at all.
    """
    _refuse_url(str(path), role)  # First, since `os.fspath` of a cloud path may download it.
    if not isinstance(path, str | os.PathLike):
        raise SetupError(f"{role} must be a path, not {scrubbed(repr(path)):.100}.")
    text = os.fsdecode(path)
    _refuse_url(text, role)
    return Path(text).expanduser().absolute()


def _refuse_url(text: str, role: str) -> None:
    if _URL.search(text):
        raise SetupError(
            f"{role} must be a local path, not the URL {scrubbed(text)}. Use a local folder and "
            "copy it, or mount the remote one."
        )


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file, by which its writer can be recognised."""
    with path.open("rb") as file:
        return file.read(count)


def flush(path: Path) -> None:
    """To the disk itself, so that a power cut loses nothing that a later rename points to."""
    if path.is_file():
        descriptor = os.open(path, os.O_RDWR)
    elif os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
    else:
        return  # Windows cannot open a folder.
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(contents: Mapping[Path, str | bytes | bytearray]) -> None:
    """Writes every file or, if it raises, leaves all as they were. Text is written as UTF-8.

    Each is written under a new name, and none is renamed into place until all are on the disk.
    The caller checks that it may replace what is there.
    """
    drafts = {path: _draft_beside(path) for path in contents}
    backups = {path: _draft_beside(path) for path in contents if os.path.lexists(path)}
    try:
        for path, content in contents.items():
            if isinstance(content, str):
                content = content.encode()
            with drafts[path].open("xb") as file:
                file.write(content)
            flush(drafts[path])
        _rename_together(drafts, backups)
    finally:
        for leftover in (*drafts.values(), *backups.values()):
            leftover.unlink(missing_ok=True)


def _draft_beside(path: Path) -> Path:
    return path.with_name(DRAFT_PREFIX + uuid.uuid4().hex)


def _rename_together(drafts: Mapping[Path, Path], backups: Mapping[Path, Path]) -> None:
    """A rename is atomic, but two are not, so the earlier files are at hand until the last."""
    if len(drafts) > 1:
        for path, backup in backups.items():
            with contextlib.suppress(OSError):  # Some file systems have no hard links.
                backup.hardlink_to(path)
    try:
        for path, draft in drafts.items():
            draft.replace(path)
    except BaseException:
        renamed = [path for path, draft in drafts.items() if not draft.exists()]
        if len(renamed) < len(drafts):
            for path in renamed:
                if path not in backups:
                    path.unlink()
                elif backups[path].exists():
                    backups[path].replace(path)
        raise
