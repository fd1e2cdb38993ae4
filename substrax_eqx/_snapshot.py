"""A run at one step: its arrays, and everything on the host that its future depends on."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ._data.stream import Bookmark
from ._history import History
from ._step.state import TrainState

StopReason: TypeAlias = Literal[
    "horizon", "until", "patience", "callback", "interrupted", "diverged", "error"
]


class Stall(NamedTuple):
    """The state of one `on_plateau`."""

    best: float | None = None
    bad: int = 0
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Standing:
    """How the validations of `monitor` have gone."""

    best_value: float | None = None
    best_step: int | None = None
    stale: int = 0
    stalls: Mapping[str, Stall] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Progress:
    """All that the host knows of a run at one step."""

    step: int = 0
    skipped: int = 0
    streak: int = 0  # Skipped steps in a row.
    validated: int = 0  # The step of the last validation.
    callbacks_owed: int = 0  # Those of this step that an exception kept from being called.
    history: History = dataclasses.field(default_factory=History)
    device_values: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    bookmark: Bookmark | None = None  # At or before this step.
    standing: Standing = Standing()
    best: "Snapshot | None" = None
    stop_reason: StopReason | None = None


class Snapshot(NamedTuple):
    """All that a run needs in order to go on."""

    state: TrainState
    progress: Progress
