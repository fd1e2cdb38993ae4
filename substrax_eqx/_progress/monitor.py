"""The value that ranks a run, and how it has gone so far."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple


class Monitor(NamedTuple):
    """A validation value, and whether its least or its greatest is the best."""

    name: str
    direction: Literal["min", "max"]

    @classmethod
    def of(cls, setting: str | tuple[str, Literal["min", "max"]] | None) -> "Monitor":
        """From the setting `monitor`."""
        if setting is None:
            return cls("loss", "min")
        if isinstance(setting, str):
            return cls(setting.removeprefix("val/"), "min")
        return cls(setting[0].removeprefix("val/"), setting[1])

    @property
    def series(self) -> str:
        """Its name in the history."""
        return f"val/{self.name}"

    def cost(self, value: float | None) -> float:
        """The value on a scale where less is better. One that is missing or not finite is worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        if self.direction == "min":
            return float(value)
        return -float(value)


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
        stale: Validations since then.
        stalls: The state of each `on_plateau`, by its schedule's key.
        judged: The step of the last validation that is counted here.
    """

    best_value: float | None = None
    best_step: int | None = None
    stale: int = 0
    stalls: Mapping[str, Stall] = dataclasses.field(default_factory=dict)
    judged: int = 0

    def after(self, step: int, value: float, monitor: Monitor) -> "Standing":
        """With one more validation. A tie is no gain."""
        if monitor.cost(value) < monitor.cost(self.best_value):
            return dataclasses.replace(self, best_value=value, best_step=step, stale=0, judged=step)
        return dataclasses.replace(self, stale=self.stale + 1, judged=step)
