"""Host functions that run between steps."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any


class _Answer(enum.Enum):
    """What a callback can ask of the run."""

    STOP = "STOP"


STOP = _Answer.STOP
"""A callback returns this to end the run."""


@dataclasses.dataclass(frozen=True)
class Callback:
    """A function that is called with the run after every `period` steps. `sx.every` makes one."""

    period: int
    function: Callable[[Any], object]
