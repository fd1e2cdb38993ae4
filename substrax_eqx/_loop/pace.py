"""How many steps go into one round."""

from .._data.sources import BatchSource

# On CPU each call maps its scratch memory anew, which can cost half a step, so calls are long.
_ROUND_SECONDS = 0.8
# Nothing hides the staging of the first round after a pause, so that is kept short.
_STAGING_SECONDS = 0.02
# Where pauses are far apart, a round may be this share of the way, which evens out a bursty loader.
_SHARE_OF_INTERVAL = 1 / 32
_ROUND_BYTES = 16 << 20
_SHARE_SPENT_WAITING = 0.1  # Below it, the device was probably done before the host asked.
_LANDING_SECONDS = 0.01  # Taking in a round that is already finished takes less.
_INSTANT = 1e-9  # Stands in for a time of zero.


class Pace:
    """Keeps rounds long enough to hide the host's work, and short enough for Ctrl-C and memory.

    Args:
        source: Its batches take memory while they are staged.
        accum: Batches in a step.
        interval: The steps from one pause to the next.
        most_steps: What the schedules' tables hold.
        fixed_steps: The user's own choice, if there is one.

    Attributes:
        step_seconds: How long a step takes, at most.
        can_drop_rounds: Whether the batches of a round that is not run can be read again.
    """

    def __init__(
        self,
        source: BatchSource,
        *,
        accum: int,
        interval: int,
        most_steps: int,
        fixed_steps: int | None,
    ) -> None:
        self.step_seconds = _ROUND_SECONDS
        self.can_drop_rounds = source.rewinds
        self._source = source
        self._accum = accum
        self._interval = interval
        self._most_steps = most_steps
        self._fixed_steps = fixed_steps
        self._staging_seconds = _INSTANT  # For one step.

    def steps(self) -> int:
        """The length of the next round."""
        if self._fixed_steps is not None:
            return min(self._fixed_steps, self._most_steps)
        by_time = _ROUND_SECONDS / max(self.step_seconds, self._staging_seconds)
        by_staging = max(
            _SHARE_OF_INTERVAL * self._interval, _STAGING_SECONDS / self._staging_seconds
        )
        by_memory = _ROUND_BYTES / max(self._source.staged_bytes * self._accum, 1)
        return max(1, int(min(by_time, by_staging, by_memory, self._most_steps)))

    def note_staging(self, steps: int, seconds: float) -> None:
        if steps:
            self._staging_seconds = max(seconds / steps, _INSTANT)

    def note_round(self, steps: int, seconds: float, waited: float) -> None:
        """Unless the host had to wait, the device finished earlier, at a time unknown."""
        if waited > seconds * _SHARE_SPENT_WAITING:
            self.step_seconds = seconds / steps
        else:
            self.step_seconds = min(self.step_seconds, seconds / steps)


def was_still_running(seconds: float, waited: float) -> bool:
    """Whether a round of this length outlasted the host's work, after which the host `waited`."""
    return waited > min(seconds * _SHARE_SPENT_WAITING, _LANDING_SECONDS)
