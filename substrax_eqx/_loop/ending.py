"""How a `train` ended: all that went wrong, and what the caller and the loggers are told."""

import logging
import signal
from collections.abc import Callable

from .._progress.snapshot import StopReason
from ..loggers import Outcome
from .signals import Signals

_TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell gives such a process.
_log = logging.getLogger("substrax_eqx")


class Ending:
    """Collects the exceptions of one `train`, and chooses the one to raise.

    Args:
        signals: Those that came, and the exceptions that their handlers raised.
        background_failure: Gives the exception of a save that failed, if one did.

    Attributes:
        chosen: What `exception` last returned.
    """

    def __init__(
        self, signals: Signals, background_failure: Callable[[], BaseException | None]
    ) -> None:
        self.chosen: BaseException | None = None
        self._signals = signals
        self._background_failure = background_failure
        self._errors: list[BaseException] = []
        self._was_signalled_first = False

    def add(self, error: BaseException) -> None:
        """Notes an exception, unless it is known."""
        if not self._errors:
            self._was_signalled_first = bool(self._signals.received)
        if error is not self.chosen and not any(error is known for known in self._errors):
            self._errors.append(error)

    def stop_reason(self) -> StopReason:
        """Why a run that was still training stops."""
        if self._is_interrupted():
            return "interrupted"
        return "error"

    def outcome(self, reason: StopReason | None) -> Outcome:
        """What the loggers of a run are told, if it stopped for this reason."""
        if self._background_failure() or reason in ("diverged", "error"):
            return "failed"
        if self._is_interrupted():
            return "interrupted"
        if self._all_errors():
            return "failed"
        return "finished"

    def raise_unless_finished(self) -> None:
        """For a loop that ran out. A signal, or the last save, may still have spoilt its end."""
        if errors := self._all_errors():
            raise errors[-1]
        if self._signals.received:
            raise KeyboardInterrupt

    def exception(self) -> BaseException:
        """The exception for the caller."""
        self.chosen = self._choose()
        return self.chosen

    def _choose(self) -> BaseException:
        """A failed save comes first, since a scheduler takes status 143 for a saved run."""
        if failure := self._background_failure():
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
            return _caused(KeyboardInterrupt(), earlier)
        first, *later = self._all_errors()
        if not later:
            return first
        later[-1].__context__ = later[-1].__context__ or first
        return later[-1]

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
