"""Metrics as one JSON object per line."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, TextIO

from .._core.files import first_bytes, local_path, write_atomically
from ._media import Media, Text
from ._protocol import RunInfo

_TAIL_BYTES = 1 << 16  # How much of the end of a log is searched first.
_LINE_OPENING = b'{"step": '
_WHOLE_LINE = re.compile(rb'\{"step": (?P<step>\d+)\b.*\}\r?\n')
_ANY_RUNS_HEADING = re.compile(rb"run [0-9a-f]{32}\r?\n")
_HEADING_BYTES = 256
# JSON leaves these as they are, but some readers take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class JSONLines:
    """Writes `{"step": 50, "loss": 0.3, ...}` lines to `path`, and the report beside it.

    The file is strict JSON: a non-finite value is the string `"NaN"`, `"Infinity"` or
    `"-Infinity"`, which `float` reads. A callback's `Text` is a string in its step's line. The
    report and settings go to `<stem>.report.txt`.

    Args:
        path: A local file. If it, or the report's, holds anything but this run's, both are left
            alone, with a warning.

    Raises:
        SetupError: `path` is a URL.
    """

    _file: TextIO
    _texts: dict[str, str]  # For the next line.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "The path of JSONLines")

    def start(self, info: RunInfo) -> None:
        report = self.path.with_suffix(".report.txt")
        heading = f"run {info.run_id}"
        self._refuse_foreign_files(report, heading)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        settings = json.dumps(dict(info.settings), indent=1, ensure_ascii=False)
        write_atomically({report: f"{heading}\n\n{info.report}\n\n{settings}\n"})
        self.open_after(info.step)

    def _refuse_foreign_files(self, report: Path, heading: str) -> None:
        """The report's first line says whose log is beside it."""
        start = b""
        if report.is_file() and not report.is_symlink():
            start = first_bytes(report, _HEADING_BYTES)
        is_this_run = start.splitlines()[:1] == [heading.encode()]
        has_lines = self.path.exists() and self.path.stat().st_size > 0
        if has_lines and not (is_this_run and could_be_a_log(self.path)):
            raise FileExistsError(f"{self.path} holds another run's log. Choose another path.")
        if os.path.lexists(report) and not (is_this_run or _ANY_RUNS_HEADING.match(start)):
            raise FileExistsError(f"{report} is not a run's report. Choose another path.")

    def open_after(self, step: int) -> None:
        """Opens the file to append, less its lines past `step` and any line cut short."""
        with self.path.open("a+b") as file:
            end = file.seek(0, os.SEEK_END)
            window = _TAIL_BYTES
            while (keep := _end_of_step(file, max(0, end - window), step)) is None:
                window *= 8
            file.truncate(keep)
        self._file = self.path.open("a", buffering=1, encoding="utf-8")
        self._texts = {}

    def log_media(self, step: int, media: Mapping[str, Media]) -> None:
        self._texts = {name: item.string for name, item in media.items() if isinstance(item, Text)}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = {name: _strict(value) for name, value in metrics.items()} | self._texts
        self._texts = {}
        if values:
            line = json.dumps({"step": step, **values}, ensure_ascii=False)
            self._file.write(line.translate(_LINE_BREAKS) + "\n")

    def close(self) -> None:
        self._file.close()


def could_be_a_log(path: Path) -> bool:
    """Whether the file starts as `JSONLines` starts one, even if it was cut short."""
    start = first_bytes(path, len(_LINE_OPENING)).rstrip(b"\0")  # A power cut can leave zeros.
    return _LINE_OPENING.startswith(start)


def _strict(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return json.dumps(value)


def _end_of_step(file: BinaryIO, start: int, step: int) -> int | None:
    """Where the last whole line up to `step` ends, or `None` if that is before `start`."""
    file.seek(start)
    if start > 0:
        file.readline()  # It may have begun before `start`.
    lines = file.readlines()
    end = file.tell()
    for line in reversed(lines):
        found = _WHOLE_LINE.fullmatch(line)
        if found and int(found["step"]) <= step:
            return end
        end -= len(line)
    if start > 0:
        return None
    return 0
