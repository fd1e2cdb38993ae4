"""How many steps go into one round of calls."""

from .._plan.plan import Plan

_ROUND_SECONDS = 0.05
_ROUND_BYTES = 16 << 20


class Pace:
    """Long enough to hide the host's work; short enough for Ctrl-C, progress and memory."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.step_seconds = _ROUND_SECONDS

    def steps(self) -> int:
        plan = self._plan
        step_bytes = max(1, plan.feed.staged_bytes * plan.horizon.accum)
        adaptive = min(int(_ROUND_SECONDS / self.step_seconds), _ROUND_BYTES // step_bytes)
        return min(plan.settings.steps_per_call or max(1, adaptive), plan.training.table_steps)

    def observe(self, steps: int, staged_steps: int, staging: float, waiting: float) -> None:
        """Seconds spent staging the next round while `steps` ran, then waiting for those."""
        at_most = (staging + waiting) / steps
        if waiting > staging / 10 or not staged_steps:
            self.step_seconds = max(at_most, 1e-9)
        else:  # The device finished first, at a time unknown.
            self.step_seconds = max(staging / staged_steps, min(self.step_seconds, at_most))
