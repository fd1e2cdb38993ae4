"""Where a run's time goes. None of it is in the history, which stays the same to the bit."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from .._core.text import labelled

Phase: TypeAlias = Literal["compile", "steps", "data", "validation", "callbacks", "saving"]

_LABEL = "  time"
_WIDTH = 80


@dataclasses.dataclass(frozen=True, eq=False)
class Timing(Mapping[str, float]):
    """The seconds that training has spent on each thing, as attributes and by name.

    No second counts twice, so work that is hidden behind the steps counts as `steps`.

    Attributes:
        compile: Compiling the programs of the step and of validation.
        steps: Running the steps, with the host's own work on them.
        data: Waiting for the training loader.
        validation: Validating, with the reading of its loaders.
        callbacks: The callbacks.
        saving: Copying the state for a checkpoint, and waiting for one to be written.
    """

    compile: float = 0.0
    steps: float = 0.0
    data: float = 0.0
    validation: float = 0.0
    callbacks: float = 0.0
    saving: float = 0.0

    def __getitem__(self, phase: str) -> float:
        return vars(self)[phase]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def plus(self, seconds: Mapping[str, float]) -> "Timing":
        """With these seconds added to each phase."""
        return Timing(**{phase: spent + seconds[phase] for phase, spent in vars(self).items()})

    def lines(self) -> list[str]:
        """As `print(run)` shows it. There are none before any training."""
        if not any(self.values()):
            return []
        parts = [f"{phase} {seconds:,.2f} s" for phase, seconds in self.items()]
        return labelled(_LABEL, parts, len(_LABEL) + 2, _WIDTH).splitlines()


class Work(NamedTuple):
    """What one call of `train` has got through."""

    steps: int = 0
    examples: int = 0  # Of the batches that have a number of rows.
    seconds: float = 0.0  # On those steps and their data.


class Stopwatch:
    """Gives each moment of one call of `train` to one phase, or to none.

    Attributes:
        seconds: Those of each phase, up to the last change of phase.
        work: As of the last round that has landed.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict(Timing())
        self.work = Work()
        self._phase: Phase | None = None
        self._since = time.perf_counter()

    def during(self, phase: Phase) -> "_Lap":
        """A context manager, whose time goes to `phase` and not to the one around it."""
        return _Lap(self, phase)

    def switch(self, phase: Phase | None) -> Phase | None:
        """Starts a phase, and returns the one that this ends."""
        now = time.perf_counter()
        ended = self._phase
        if ended is not None:
            self.seconds[ended] += now - self._since
        self._phase = phase
        self._since = now
        return ended

    def hide_data_since(self, data_seconds: float) -> None:
        """The loader's time since it stood at this figure was no wait: steps ran meanwhile."""
        self.seconds["steps"] += self.seconds["data"] - data_seconds
        self.seconds["data"] = data_seconds

    def count(self, steps: int, examples: int) -> None:
        """A round has landed."""
        self.switch(self._phase)
        seconds = self.seconds["steps"] + self.seconds["data"]
        self.work = Work(self.work.steps + steps, self.work.examples + examples, seconds)


class _Lap:
    """Some lines whose time goes to one phase."""

    def __init__(self, stopwatch: Stopwatch, phase: Phase) -> None:
        self._stopwatch = stopwatch
        self._inside: Phase = phase
        self._outside: Phase | None = None

    def __enter__(self) -> None:
        self._outside = self._stopwatch.switch(self._inside)

    def __exit__(self, *error: object) -> None:
        self._stopwatch.switch(self._outside)
