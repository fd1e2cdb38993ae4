"""Ctrl-C and SIGTERM, held back until the run is between two calls."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Signals:
    received = 0

    def pending(self) -> bool:
        return bool(self.received)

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
        self.received = number
