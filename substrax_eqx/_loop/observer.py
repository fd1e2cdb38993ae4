"""The interface of everything that happens between steps."""

import contextlib
from collections.abc import Sequence

from .._progress.snapshot import Progress, StopReason
from ..loggers import Outcome
from .live_run import LiveRun

NEVER = 2**31 - 1
"""A step that no run reaches."""


class Observer:
    """Says at which step it next wants the run, looks at it there, and may ask to stop.

    Every method does nothing by default. They are listed in the order in which they are called.
    Any of them may be called again after an exception, and must then do only what is left.
    """

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        """Training starts. What goes into `resources` is freed however it ends."""

    def observe(self, run: LiveRun) -> StopReason | None:
        """The device is idle: at the start, and at each step that any observer asked for."""

    def next_step(self, step: int) -> int:
        """The first step after this one at which the device must wait. Equal in all processes."""
        return NEVER

    def poll(self, run: LiveRun) -> int:
        """Before each round: a number for `respond`, for what only this process knows."""
        return 0

    def respond(self, run: LiveRun, answers: Sequence[int]) -> None:
        """Acts on every process's answer to `poll`. The device is idle."""

    def meanwhile(self, run: LiveRun) -> None:
        """The device is busy with a round, so this is free. `run.arrays` must be left alone."""

    def failure(self) -> BaseException | None:
        """What went wrong in work that this observer does in the background."""

    def annotated(self, progress: Progress) -> Progress:
        """The run stops. Its progress, with what this observer needs in order to go on later."""
        return progress

    def finish(self, run: LiveRun) -> None:
        """`run.result` is final."""

    def close(self, run: LiveRun, outcome: Outcome) -> None:
        """Training is over, whether or not there is a result."""
