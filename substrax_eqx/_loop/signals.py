"""Ctrl-C and SIGTERM, held back until the run is between two calls."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

PATIENCE_SECONDS = 0.5  # How long a signal waits for work that can be done again later.


class Signals:
    received = 0
    _received_at = 0.0

    def pending(self) -> bool:
        return bool(self.received)

    def obey_if_overdue(self) -> None:
        if self.received and time.monotonic() > self._received_at + PATIENCE_SECONDS:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def held(self, *, sigterm: bool) -> Iterator[None]:
        # A handler that the program installed for Ctrl-C is left to decide for itself.
        numbers = [signal.SIGINT] * (signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        numbers += [signal.SIGTERM] * sigterm
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:  # The second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.received, self._received_at = number, time.monotonic()
