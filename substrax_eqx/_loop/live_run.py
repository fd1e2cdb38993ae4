"""A run while it trains, as its observers see it."""

import dataclasses
from typing import Protocol

from .._core.cluster import Cluster
from .._progress.snapshot import Progress, Snapshot
from .._progress.timing import Stopwatch, Timing
from .._step.state import TrainState
from .signals import Signals


class StateOwner(Protocol):
    """Holds a run's arrays while it trains, and lends them in three ways that differ in cost."""

    def borrowed_state(self) -> TrainState:
        """The arrays themselves, which the next call of the program may delete."""
        ...

    def lasting_state(self) -> TrainState:
        """Arrays that stay valid. The next call then works on a copy."""
        ...

    def offloaded_state(self) -> TrainState:
        """Arrays that stay valid, and take no room on the device if they are large."""
        ...


@dataclasses.dataclass
class LiveRun:
    """The one thing that changes during training.

    An exception can come between any two lines. So whoever changes `progress` does it in a single
    assignment, which leaves a job either done or not begun.

    Attributes:
        progress: Where the run stands.
        arrays: The owner of its state at that step.
        total_steps: Its horizon.
        cluster: The processes that train it.
        signals: Ctrl-C, SIGTERM and the program's own signals.
        stopwatch: It times this call of `train`.
        result: The run as it stopped, or `None` while it trains.
    """

    progress: Progress
    arrays: StateOwner
    total_steps: int
    cluster: Cluster
    signals: Signals
    stopwatch: Stopwatch
    result: Snapshot | None = None

    def __post_init__(self) -> None:
        self._earlier_timing = self.progress.timing

    @property
    def step(self) -> int:
        return self.progress.step

    def update(self, **changes: object) -> None:
        """Replaces these fields of `progress`, all at once."""
        self.progress = dataclasses.replace(self.progress, **changes)

    def _timing(self) -> Timing:
        """The seconds of this call of `train` so far, and of all before it."""
        return self._earlier_timing.plus(self.stopwatch.seconds)

    def timed(self) -> Progress:
        """`progress` with its timing up to date, which only a callback or a checkpoint needs."""
        return dataclasses.replace(self.progress, timing=self._timing())

    def timed_result(self) -> Snapshot:
        """The same for `result`."""
        assert self.result is not None
        progress = dataclasses.replace(self.result.progress, timing=self._timing())
        return self.result._replace(progress=progress)

    def state_to_store(self) -> TrainState:
        """Arrays that stay valid, at the least cost to the device."""
        if self.step == self.total_steps:  # No call follows, so nothing is copied.
            return self.arrays.lasting_state()
        return self.arrays.offloaded_state()
