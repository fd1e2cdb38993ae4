"""Event files for TensorBoard."""

import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._core.errors import import_extra
from .._core.files import local_path
from ._media import Image, Media, as_png
from ._protocol import RunInfo

_MARKDOWN_LINE_END = re.compile(r"\r\n?|\n")


class TensorBoard:
    """Writes scalars, images, text, the report and the settings. It needs the extra `tensorboard`.

    Args:
        directory: By default `tensorboard` in the `run_dir`, or without one in the working
            directory. If another run's events are there, this run gets a folder inside it.

    Raises:
        SetupError: `directory` is a URL.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self.directory: Path | None = None
        if directory is not None:
            self.directory = local_path(directory, "The directory of TensorBoard")
        # Not its SummaryWriter, which rewrites names, and whose queue a kill would lose.
        self._client = import_extra("tensorboardX", "tensorboard")
        self._events = import_extra("tensorboardX.proto.event_pb2", "tensorboard")

    def start(self, info: RunInfo) -> None:
        folder = self.directory or (info.run_dir or Path.cwd()) / "tensorboard"
        if not all(path.name.endswith(info.run_id) for path in folder.glob("*tfevents*")):
            folder /= info.run_id[:8]
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{_next_number(folder):06}.{info.run_id}"
        self._writer = self._client.RecordWriter(str(path))
        self._write(0, file_version="brain.Event:2")
        # At this event, TensorBoard drops whatever it has read from that step on.
        self._write(info.step + 1, session_log={"status": self._events.SessionLog.START})
        settings = json.dumps(dict(info.settings), indent=2, ensure_ascii=False)
        for tag, text in (("report", info.report), ("settings", settings)):
            self._write(max(info.step, 0), summary=self._verbatim(tag, text))
        self.flush()

    def log_media(self, step: int, media: Mapping[str, Media]) -> None:
        for name, item in media.items():
            if isinstance(item, Image):
                self._write(step, summary={"value": [{"tag": name, "image": _encoded(item)}]})
            else:
                summary = self._verbatim(name, item.string)
                summary.value[0].tag = name  # Without a suffix, so never the report's own tag.
                self._write(step, summary=summary)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step, summary={"value": values})

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _verbatim(self, tag: str, text: str) -> Any:
        """A summary of text. Unless it were indented, it would be read as Markdown."""
        indented = "\n".join(f"    {line}" for line in _MARKDOWN_LINE_END.split(text))
        return self._client.summary.text(tag, indented)

    def _write(self, step: int, **content: Any) -> None:
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._writer.write(event.SerializeToString())


def _encoded(image: Image) -> dict[str, object]:
    height, width, channels = image.pixels.shape
    png = as_png(image, "tensorboard")
    return {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png}


def _next_number(folder: Path) -> int:
    """Event files are read in the order of their names, which a clock does not make unique."""
    numbers = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
    return 1 + max((int(number) for number in numbers if number.isdecimal()), default=-1)
