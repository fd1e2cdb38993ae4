"""Host functions that run between steps."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

from ._data.array_loader import is_count
from ._errors import SetupError

if TYPE_CHECKING:
    from ._run import Run


class _Signal(enum.Enum):
    STOP = "STOP"


STOP = _Signal.STOP
"""A callback returns this to end the run."""


@dataclasses.dataclass(frozen=True)
class Callback:
    period: int
    function: Callable[["Run"], object]


def every(steps: int, function: Callable[["Run"], object]) -> Callback:
    """Calls `function(run)` on the host after every `steps` steps. It may return `sx.STOP`."""
    if not (is_count(steps) and callable(function)):
        raise SetupError("sx.every takes a positive number of steps, then a function of the run.")
    return Callback(int(steps), function)
