"""How many steps go into one round of calls."""

from .._plan.plan import Plan

# On CPU each call maps its scratch memory anew, which can cost half a step, so calls are long.
_ROUND_SECONDS = 0.8
# Nothing hides the staging of the first round after a pause, so that is kept short.
_STAGING_SECONDS = 0.02
# Where pauses are far apart, a round may be this share of the way, which evens out a bursty loader.
_SHARE_OF_INTERVAL = 1 / 32
_ROUND_BYTES = 16 << 20


class Pace:
    """Long enough to hide the host's work; short enough for Ctrl-C, progress and memory."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._share = _SHARE_OF_INTERVAL * plan.horizon.pause_after(0)
        self.step_seconds = _ROUND_SECONDS
        self._staging_seconds = 0.0

    def steps(self) -> int:
        plan = self._plan
        adaptive = min(
            _ROUND_SECONDS / max(self.step_seconds, self._staging_seconds, 1e-9),
            max(self._share, _STAGING_SECONDS / max(self._staging_seconds, 1e-9)),
            _ROUND_BYTES / max(plan.feed.staged_bytes * plan.horizon.accum, 1),
        )
        return min(plan.settings.steps_per_call or max(1, int(adaptive)), plan.training.table_steps)

    def staged(self, steps: int, seconds: float) -> None:
        if steps:
            self._staging_seconds = seconds / steps

    def ran(self, steps: int, seconds: float, waited: float) -> None:
        """Unless the host had to wait, the device finished earlier, at a time unknown."""
        at_most = seconds / steps
        self.step_seconds = at_most if waited > seconds / 10 else min(self.step_seconds, at_most)
