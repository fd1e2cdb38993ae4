"""The file `metrics.jsonl`."""

import contextlib

from .._progress.log_rows import rows_of
from .._progress.snapshot import Progress
from ..loggers import JSONLines, RunInfo


class MetricsLog(JSONLines):
    """The directory's own log. The directory has its report, and guards against other runs."""

    def start(self, info: RunInfo) -> None:
        self.open_after(info.step)

    def catch_up(self, progress: Progress, after: int, every: int) -> None:
        """Writes the rows of steps that were trained before the run had this directory."""
        self.open_after(after)
        with contextlib.closing(self):
            for step, row in sorted(rows_of(progress.history, after, every, progress.step).items()):
                self.log(step, row)
