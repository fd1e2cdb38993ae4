"""The layout of a run directory, its lock, and its format version."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import CheckpointError, import_extra
from .sealed import DamageError, explaining, read_json, tidy

FORMAT = 1


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.info = self.path / "run.json"
        self.report = self.path / "report.txt"
        self.metrics = self.path / "metrics.jsonl"
        self.history = self.path / "history"
        self.frozen = self.path / "frozen"
        self.checkpoints = self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        names = (path.name for path in self.checkpoints.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isdecimal() and str(int(name)) == name)

    def contents(self) -> list[Path]:
        """Whatever is there already under a name that a run writes."""
        own = (self.info, self.report, self.metrics, self.history, self.frozen, self.checkpoints)
        return [path for path in own if path.exists()]

    def run_id(self) -> str | None:
        """`None` if `run.json` is absent or damaged. Checkpoints hold the id too."""
        try:
            info = read_json(self.info)
        except DamageError:
            return None
        self.check_format(info)
        return info.get("run_id")

    def check_format(self, stored: Any) -> None:
        if isinstance(found := stored.get("format"), int) and found > FORMAT:
            raise CheckpointError(
                f"{self.path} is in format {found}, newer than the format {FORMAT} "
                "that this version of substrax_eqx reads. Upgrade substrax-eqx."
            )

    def set_aside(self, folder: Path) -> None:
        """Keeps a damaged folder, under a name that the run does not read."""
        names = (folder.with_name(f"{folder.name}.damaged-{n}") for n in itertools.count(1))
        folder.rename(next(path for path in names if not path.exists()))

    def tidy(self) -> None:
        tidy(self.path)
        tidy(self.checkpoints)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so none is ever stale."""
        filelock = import_extra("filelock", "checkpoint")
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        with explaining(f"write to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"{self.path} is in use by another run. Wait for it, or choose another run_dir."
                ) from None
        try:
            with explaining(f"write to {self.path}"):
                self.tidy()
            yield
        finally:
            lock.release()
