"""A run at one step: its arrays, and everything on the host that its future depends on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._data.stream import Bookmark
from .._step.state import TrainState
from ..loggers._media import Shown
from .history import History
from .monitor import Standing
from .position import Offset
from .timing import Timing

StopReason: TypeAlias = Literal[
    "horizon", "patience", "callback", "until", "time_limit", "interrupted", "diverged", "error"
]
"""Why training stopped. Where several hold at one step, the first of them is given."""


@dataclasses.dataclass(frozen=True, eq=False)
class Progress:
    """All that the host knows of a run at one step."""

    step: int = 0
    skipped: int = 0
    streak: int = 0  # Skipped steps in a row.
    validated: int = -1  # The step of the last validation, which may be 0.
    callbacks_owed: int = 0  # Those of this step that an exception kept from being called.
    history: History = dataclasses.field(default_factory=History)
    # The Device fields that schedules have set, as last applied.
    device_values: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # The running totals of the `train/` series, over the steps since their last entry.
    tally: Mapping[str, Sequence[np.ndarray]] = dataclasses.field(default_factory=dict)
    bookmark: Bookmark | None = None  # The loader's place, at or before this step.
    offset: Offset = dataclasses.field(default_factory=Offset)
    changed_at: int = -1  # The last step after which it went on under a changed plan.
    standing: Standing = dataclasses.field(default_factory=Standing)
    best: "Snapshot | None" = None
    stop_reason: StopReason | None = None
    shown: Shown = dataclasses.field(default_factory=Shown)  # The latest, for the loggers.
    timing: Timing = dataclasses.field(default_factory=Timing)


class Snapshot(NamedTuple):
    """All that a run needs in order to go on."""

    state: TrainState
    progress: Progress
