"""How a `train` ended: all that went wrong, and what the caller and the loggers are told."""

import logging
import math
import signal
from collections.abc import Sequence

from .._errors import DivergenceError, Interrupted, carrying
from .._snapshot import StopReason
from .engines import SKIP_LIMIT
from .log import Outcome
from .member import Member
from .signals import Signals

_TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell gives such a process.
_log = logging.getLogger("substrax_eqx")


class Ending:
    """Collects the exceptions of one `train`, and chooses the one to raise.

    Attributes:
        has_left_together: Whether the loop ran out, as it then has in every process.
        chosen: What `exception` last returned.
    """

    def __init__(self, members: Sequence[Member], signals: Signals) -> None:
        self.has_left_together = False
        self._members = members
        self._signals = signals
        self._errors: list[BaseException] = []
        self._was_signalled_first = False
        self.chosen: BaseException | None = None

    def add(self, error: BaseException) -> None:
        """Notes an exception, unless it is known."""
        if not self._errors:
            self._was_signalled_first = bool(self._signals.received)
        if error is not self.chosen and not any(error is known for known in self._errors):
            self._errors.append(error)

    def stop_reason(self) -> StopReason:
        """Why the members that were still training stop."""
        if self._is_interrupted():
            return "interrupted"
        return "error"

    def failed_save(self) -> BaseException | None:
        return next(filter(None, (member.saver.failure() for member in self._members)), None)

    def outcome(self, member: Member) -> Outcome:
        """What a member's loggers are told."""
        if member.saver.failure() or member.progress.stop_reason in ("diverged", "error"):
            return "failed"
        if self._is_interrupted():
            return "interrupted"
        if self._all_errors():
            return "failed"
        return "finished"

    def raise_unless_finished(self, may_diverge: bool) -> None:
        """For a loop that ran out. A signal, or the last save, may still have spoilt its end."""
        if errors := self._all_errors():
            raise errors[-1]
        if self._signals.received:
            raise KeyboardInterrupt
        if self._members[0].progress.stop_reason == "diverged" and not may_diverge:
            raise _divergence(self._members[0])

    def exception(self) -> BaseException:
        """The exception for the caller, with the last good run on it."""
        member = self._culprit()
        error = self._choose(member.progress.step)
        if member.result is not None and error is not self.chosen:
            carrying(error, run=member.run())
            if isinstance(error, Exception) and not isinstance(error, DivergenceError):
                step = member.progress.step
                error.add_note(f"The last good run, at step {step}, is this exception's `.run`.")
        self.chosen = error
        return error

    def _choose(self, step: int) -> BaseException:
        """A failed save comes first, since a scheduler takes status 143 for a saved run."""
        if failure := self.failed_save():
            return failure
        # What follows a signal is mostly its effect: it kills a loader's workers too.
        earlier = None
        if not self._was_signalled_first and isinstance(self._errors[0], Exception):
            earlier = self._errors[0]
        if self._signals.received == signal.SIGTERM:
            if isinstance(self.chosen, SystemExit):
                return self.chosen
            if earlier is not None:  # Python prints nothing for a SystemExit.
                _log.error("Training had failed before SIGTERM came.", exc_info=earlier)
            return _caused(SystemExit(_TERMINATED), earlier)
        if self._is_interrupted():
            message = f"Stopped at step {step}. The run is this exception's `.run`."
            return _caused(Interrupted(message), earlier)
        first, *later = self._all_errors()
        if not later:
            return first
        later[-1].__context__ = later[-1].__context__ or first
        return later[-1]

    def _culprit(self) -> Member:
        """The first member that was cut short, or else the first."""
        for member in self._members:
            if member.progress.stop_reason in ("interrupted", "error"):
                return member
        return self._members[0]

    def _all_errors(self) -> list[BaseException]:
        held = [e for e in self._signals.errors if not any(e is known for known in self._errors)]
        return [*self._errors, *held]

    def _is_interrupted(self) -> bool:
        if self._signals.received:
            return True
        return any(isinstance(error, KeyboardInterrupt) for error in self._all_errors())


def _caused(error: BaseException, cause: BaseException | None) -> BaseException:
    error.__cause__ = cause
    return error


def _divergence(member: Member) -> DivergenceError:
    step, loss = member.progress.step + 1, member.refused_loss
    what = f"The loss is {loss:.4g}"
    if math.isfinite(loss):
        what += ", but the gradient or the update is not finite"
    if member.plan.settings.on_nonfinite == "skip":
        advice = f"That makes {SKIP_LIMIT} skipped steps in a row."
    else:
        advice = "Lower the learning rate, clip the gradient, or pass on_nonfinite='skip'."
    error = DivergenceError(f"{what} at step {step}. {advice} The last good run is `.run`.")
    error.step = step
    return error
