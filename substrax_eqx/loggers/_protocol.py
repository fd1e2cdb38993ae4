"""What a logger is."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

Outcome: TypeAlias = Literal["finished", "interrupted", "failed"]
"""How a call of `train` ended: as planned, by Ctrl-C or a signal, or with an error."""


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What a logger is told as training starts.

    Attributes:
        step: The steps already done. Every later step will be logged, perhaps for the second
            time: a run that was killed resumes from a checkpoint before its last log. Where
            a step's validation or callbacks are still to come, it is one less, so -1 with
            `val_at_start`.
        report: The binding report.
        settings: The settings and the experiment's fields, as JSON values, without secrets.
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

    A logger may also define:

    - `flush()`, if it buffers. It is called after each series of `log` calls, so nothing is
      waiting when a checkpoint is written.
    - `log_media(step, media)`, to show the `Image`s and `Text`s that callbacks return, by name.
      A call of `log` for that step always follows, if need be without values.
    - `mark(outcome)`, to learn how training ended. It is called just before `close`, with
      `"finished"`, `"interrupted"` or `"failed"`.
    """

    def start(self, info: RunInfo, /) -> None:
        """Opens the log, or continues it after `info.step`."""

    def log(self, step: int, metrics: Mapping[str, float], /) -> None:
        """Records the values of one step, by name."""

    def close(self) -> None:
        """Ends this call of `train`. A later one calls `start` again."""
