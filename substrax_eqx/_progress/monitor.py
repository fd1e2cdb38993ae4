"""The value that ranks a run, and how it has gone so far."""

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple

from .._core.names import TRAINING, VALIDATION, is_trainers_name

_ROUNDING = 1e-5  # Other devices give the same model a score that differs by about this share.


class Monitor(NamedTuple):
    """The value that ranks a run, and whether its least or its greatest is the best.

    Attributes:
        name: A result of validation such as `shifted/loss`, a callback's value, or a `train/`
            series. It starts with `val/` only where the rest would be taken for something else.
        direction: Where the best is.
    """

    name: str
    direction: Literal["min", "max"]

    @classmethod
    def of(
        cls, setting: str | tuple[str, Literal["min", "max"]] | None, sets: Sequence[str] = ()
    ) -> "Monitor":
        """From the setting `monitor`, in a run whose validation sets have these names."""
        if not isinstance(setting, tuple):
            setting = (setting or "loss", "min")
        name, direction = setting
        if name.startswith(TRAINING):
            return cls(name, direction)
        name = _within_validation(name, sets)
        if name.startswith((TRAINING, VALIDATION)):  # A set may be called "train" or "val".
            name = VALIDATION + name
        return cls(name, direction)

    @property
    def series(self) -> str:
        """Its name in the history if the trainer records it. `series_in` knows callbacks too."""
        if self.name.startswith((TRAINING, VALIDATION)):
            return self.name
        return VALIDATION + self.name

    @property
    def may_be_a_callbacks(self) -> bool:
        return not is_trainers_name(self.name)

    def series_in(self, history: Container[str]) -> str:
        """Its name in this history. What callbacks give is known only once they have run."""
        if self.may_be_a_callbacks and self.name in history and self.series not in history:
            return self.name
        return self.series

    def cost(self, value: float | None) -> float:
        """The value on a scale where less is better. One that is missing or not finite is worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        if self.direction == "min":
            return float(value)
        return -float(value)


def _within_validation(name: str, sets: Sequence[str]) -> str:
    """The name without `val/`. A loss that names no set is the first set's."""
    bare = name.removeprefix(VALIDATION)
    if bare.split("/")[0] in sets:
        return bare
    if name.split("/")[0] in sets:
        return name
    if sets and bare.split("/")[0] == "loss":
        return f"{sets[0]}/{bare}"
    return bare


class Stall(NamedTuple):
    """The state of one `on_plateau`."""

    best: float | None = None
    bad: int = 0  # Validations since the best, or since the last cut.
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Standing:
    """How the validations of `monitor` have gone.

    Attributes:
        best_value: The best finite value so far.
        best_step: The step that reached it.
        counted: The last value that gained more than `min_delta`.
        stale: Validations since that one.
        stalls: The state of each `on_plateau`, by its schedule's key.
        judged: The step of the last validation that is counted here.
        since: The first step whose score in the history is on the scale of `best_value`.
        is_outdated: Whether something that the scores depend on may have changed since the last.
    """

    best_value: float | None = None
    best_step: int | None = None
    counted: float | None = None
    stale: int = 0
    stalls: Mapping[str, Stall] = dataclasses.field(default_factory=dict)
    judged: int = -1
    since: int = 0
    is_outdated: bool = False

    @property
    def has_tried_best(self) -> bool:
        """Whether a later step has been compared with the best, like with like."""
        if self.best_step is None or self.is_outdated:
            return False
        return self.judged > self.best_step and self.judged >= self.since

    def after(self, step: int, value: float, monitor: Monitor, min_delta: float) -> "Standing":
        """With one more validation. A tie is no gain."""
        standing = dataclasses.replace(self, stale=self.stale + 1, judged=step)
        if monitor.cost(value) < monitor.cost(self.counted) - min_delta:
            standing = dataclasses.replace(standing, counted=value, stale=0)
        if monitor.cost(value) < monitor.cost(self.best_value):
            standing = dataclasses.replace(standing, best_value=value, best_step=step)
        return standing

    def restarted(self, since: int) -> "Standing":
        """With no score to beat. The cuts of `on_plateau` stay."""
        stalls = {key: Stall(scale=stall.scale) for key, stall in self.stalls.items()}
        return Standing(stalls=stalls, judged=self.judged, since=since)

    def measured_again(self, value: float, since: int) -> "Standing":
        """With the score that the best gets now. Under a new plan, patience starts afresh."""
        if math.isclose(value, self.best_value or 0, rel_tol=_ROUNDING):
            return dataclasses.replace(self, is_outdated=False)
        if not math.isfinite(value):
            return self.restarted(since)
        standing = self.restarted(since) if self.is_outdated else self
        return dataclasses.replace(
            standing,
            best_value=value,
            best_step=self.best_step,
            counted=value,
            stalls={key: stall._replace(best=value) for key, stall in standing.stalls.items()},
            since=since,
        )
