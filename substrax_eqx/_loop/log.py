"""Sending the history to loggers, none of which can end the run."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import warn
from .._snapshot import Progress
from ..loggers import Logger, RunInfo


class Log:
    def __init__(self, loggers: Sequence[Logger], every: int, info: RunInfo) -> None:
        self._every, self._logged = every, info.step
        self._last_row = info.step
        self._warned: set[int] = set()
        self._loggers: list[Logger] = []
        try:
            self._loggers.extend(logger for logger in loggers if self._try(logger, "start", info))
        except BaseException:  # Ctrl-C, or warnings as errors.
            self.close("failed")
            raise

    def catch_up(self, progress: Progress) -> None:
        """Logs each `every`-th step and each validation since the last call, and a last step."""
        after, self._logged = self._logged, progress.step
        is_last = progress.stop_reason is not None and self._last_row < progress.step
        if is_last:
            after = min(after, progress.step - 1)
        if not self._loggers or after == progress.step:
            return
        rows: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for name, series in progress.history.series.items():
            start = np.searchsorted(series.steps, after, side="right")
            steps, values = series.steps[start:], series.values[start:]
            if values.ndim == 1 and values.dtype.kind != "c":
                wanted = (steps % self._every == 0) | name.startswith("val/")
                if is_last:
                    wanted |= steps == progress.step
                numbers = values[wanted].astype(float).tolist()
                for step, value in zip(steps[wanted].tolist(), numbers, strict=True):
                    rows[step][name] = value
        for step in sorted(rows):
            self._last_row = step
            for logger in self._loggers:
                self._try(logger, "log", step, dict(rows[step]))
        for logger in self._loggers if rows else ():
            if hasattr(logger, "flush"):
                self._try(logger, "flush")

    def close(self, outcome: str) -> None:
        for logger in self._loggers:
            if hasattr(logger, "mark"):
                self._try(logger, "mark", outcome)
            self._try(logger, "close")

    def _try(self, logger: Logger, method: str, *arguments: Any) -> bool:
        try:
            getattr(logger, method)(*arguments)
        except Exception as error:
            if id(logger) not in self._warned:
                self._warned.add(id(logger))
                name = type(logger).__name__
                warn(f"{name}.{method} failed, and training goes on: {error!r}")
            return False
        return True
