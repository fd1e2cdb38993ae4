"""What a logger is."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What a logger is told as training starts.

    Attributes:
        step: The steps already done. Every later step will be logged, perhaps for the second
            time: a run that was killed resumes from a checkpoint before its last log.
        report: The binding report.
        settings: The settings and the experiment's fields, as JSON values.
        run_dir: The run's directory, if it has one.
        run_id: The same in every process that trains or resumes this run.
    """

    step: int
    report: str
    settings: Mapping[str, Any]
    run_dir: Path | None
    run_id: str


@runtime_checkable
class Logger(Protocol):
    """Each `train` calls `start`, then `log` at increasing steps, then `close`.

    A logger that buffers may also define `flush()`. It is called after each series of `log` calls,
    so nothing is waiting when a checkpoint is written.
    """

    def start(self, info: RunInfo, /) -> None: ...

    def log(self, step: int, metrics: Mapping[str, float], /) -> None: ...

    def close(self) -> None: ...
