"""The layout of a run directory: what in it is a run's, its lock, and its format version."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._core.errors import CheckpointError, SetupError, import_extra
from .._core.files import DRAFT_PREFIX, first_bytes
from ..loggers._json_lines import could_be_a_log
from . import sealed
from .sealed import DamageError

FORMAT = 2
RECORD = "checkpoint.json"

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_REPORT_OPENINGS = (b"Schedule ", b"No schedules.")


class RunDirectory:
    """The paths inside a `run_dir`. Making one touches nothing on the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.info = self.path / "run.json"
        self.report = self.path / "report.txt"
        self.metrics = self.path / "metrics.jsonl"
        self.history = self.path / "history"
        self.frozen = self.path / "frozen"
        self.checkpoints = self.path / "checkpoints"
        self._lock = self.path / ".lock"

    def checkpoint(self, step: int) -> Path:
        """The folder of that step's checkpoint, whether or not it exists."""
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint folder, whole or damaged, in order."""
        names = (path.name for path in self.checkpoints.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isdecimal() and str(int(name)) == name)

    def contents(self) -> list[Path]:
        """Whatever is there already under a name that a run writes, even a broken link."""
        own = (self.info, self.report, self.metrics, self.history, self.frozen, self.checkpoints)
        return [path for path in own if os.path.lexists(path)]

    def run_id(self) -> str | None:
        """`None` if `run.json` is absent, damaged or foreign. Checkpoints hold the id too."""
        return self._run_id_in(self.info)

    def holds_a_run(self) -> bool:
        """Whether `run.json`, or failing that a checkpoint, shows that a run was started here."""
        return bool(self.run_id()) or any(
            map(self._run_id_in, self.checkpoints.glob(f"*/{RECORD}"))
        )

    def is_unfinished_copy(self) -> bool:
        """Whether a branch or a `save` was cut short before it had written its first step."""
        if self.run_id() is None:
            return False
        return sealed.read_json(self.info).get("starts_at", 0) > max(self.steps(), default=0)

    def _run_id_in(self, path: Path) -> str | None:
        try:
            stored = sealed.read_json(path)
        except DamageError:
            return None
        self.check_format(stored)
        # Other tools have a `run_id` too, and of the same form.
        is_ours = isinstance(stored.get("format"), int) and stored.keys() & {"versions", "identity"}
        if is_ours and _RUN_ID.fullmatch(str(stored.get("run_id"))):
            return stored["run_id"]
        return None

    def check_format(self, stored: dict[str, Any]) -> None:
        """Raises `CheckpointError` for a record that a later version wrote."""
        found = stored.get("format")
        if isinstance(found, int) and found > FORMAT:
            raise CheckpointError(
                f"{self.path} is in format {found}, newer than the format {FORMAT} "
                "that this version of substrax_eqx reads. Upgrade substrax-eqx."
            )

    def refuse_foreign_files(self) -> None:
        """Raises `SetupError` if training here would replace something that no run wrote."""
        for path in self._foreign_files():
            what = "is not a run's"
            if path.is_symlink():
                what = "is not a run's file but a link"
            raise SetupError(
                f"{path} {what}, and would be overwritten. Move it, or choose another run_dir."
            )

    def _foreign_files(self) -> Iterator[Path]:
        # Listed first: a run that is starting here meanwhile writes `run.json` before the rest.
        contents = self.contents()
        if not self.holds_a_run():
            yield from contents
            if self._lock.is_symlink() or (self._lock.exists() and self._lock.stat().st_size):
                yield self._lock
            return
        for path in (self.info, self.report, self.metrics):
            if path in contents and not self._is_own_file(path):
                yield path
        folders = list(map(self.checkpoint, self.steps()))
        if not folders:  # Only a run without a checkpoint starts `frozen` afresh.
            folders = [self.frozen]
        yield from filter(sealed.is_foreign, folders)

    def _is_own_file(self, path: Path) -> bool:
        """In a run's directory, a file that is cut short or unreadable is the run's, damaged."""
        if path.is_symlink() or not path.is_file():
            return False
        if path == self.metrics:
            return could_be_a_log(path)
        if path == self.report:
            start = first_bytes(path, 16).rstrip(b"\0")  # A power cut can leave zeros.
            return any(start[: len(known)] == known[: len(start)] for known in _REPORT_OPENINGS)
        try:
            sealed.read_json(path)
        except DamageError:
            return True
        return self.run_id() is not None

    def set_aside(self, folder: Path) -> None:
        """Keeps a damaged folder, under a name that the run does not read."""
        folder.rename(sealed.unused_name(folder, "damaged"))

    def tidy(self) -> None:
        """Clears the folders that a kill or a failed save left half written."""
        sealed.tidy(self.path)
        sealed.tidy(self.checkpoints)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the directory for writing, and creates it if need be.

        The system frees the lock when its process dies, so none is ever stale.

        Raises:
            SetupError: It holds another tool's files. Nothing has then been written.
            CheckpointError: Another run is using it, or it cannot be written.
        """
        filelock = import_extra("filelock", "checkpoint")
        lock = filelock.FileLock(self._lock, blocking=False)
        with sealed.explaining(f"write to {self.path}"):
            self.refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"{self.path} is in use by another run. Wait for it, or choose another run_dir."
                ) from None
        try:
            with sealed.explaining(f"write to {self.path}"):
                self.tidy()
                # Not in `tidy`, which also runs while a callback may be exporting to this folder.
                for draft in self.path.glob(DRAFT_PREFIX + "*"):
                    draft.unlink()
            yield
        finally:
            lock.release()
