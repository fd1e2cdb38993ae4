"""Metrics as one JSON object per line."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, TextIO

from ._protocol import RunInfo

_TAIL_BYTES = 1 << 16


class JSONLines:
    """Writes `{"step": 50, "loss": 0.3, ...}` lines to `path`, and the report beside it.

    The file is strict JSON: a non-finite value is the string `"NaN"`, `"Infinity"` or
    `"-Infinity"`, which `float` reads. The report and settings go to `<stem>.report.txt`.
    """

    _file: TextIO

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    def start(self, info: RunInfo) -> None:
        report = self.path.with_suffix(".report.txt")
        heading = f"run {info.run_id}\n"
        is_ours = report.exists() and report.read_text("utf-8").startswith(heading)
        if not is_ours and self.path.exists() and self.path.stat().st_size:
            raise FileExistsError(f"{self.path} holds another run's log. Choose another path.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        settings = json.dumps(dict(info.settings), indent=1, ensure_ascii=False)
        draft = report.with_suffix(".tmp")  # So that a kill cannot lose the heading.
        draft.write_text(f"{heading}\n{info.report}\n\n{settings}\n", "utf-8")
        draft.replace(report)
        self.open_after(info.step)

    def open_after(self, step: int) -> None:
        """Opens the file to append, less its lines past `step` and any line cut short."""
        with self.path.open("a+b") as file:
            end = file.seek(0, os.SEEK_END)
            window = _TAIL_BYTES
            while (keep := _end_of_step(file, max(0, end - window), step)) is None:
                window *= 8
            file.truncate(keep)
        self._file = self.path.open("a", buffering=1, encoding="utf-8")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = {k: v if math.isfinite(v) else json.dumps(v) for k, v in metrics.items()}
        self._file.write(json.dumps({"step": step, **values}, ensure_ascii=False) + "\n")

    def close(self) -> None:
        self._file.close()


def _end_of_step(file: BinaryIO, start: int, step: int) -> int | None:
    """Where the last whole line up to `step` ends, or `None` if that is before `start`."""
    file.seek(start)
    lines = file.readlines()
    end = file.tell()
    for line in reversed(lines[1:] if start else lines):
        found = re.fullmatch(rb'\{"step": (\d+)\b.*\}\r?\n', line)
        if found and int(found[1]) <= step:
            return end
        end -= len(line)
    return None if start else 0
