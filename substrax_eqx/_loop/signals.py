"""Signals during training: they are noted at once, and obeyed where the run can stop.

Python runs a signal's handler between any two bytecodes of the main thread, so an exception from a
handler can land anywhere: between a call that was given the state and the line that stores its
result, for one. So every handler runs behind `Signals`, which holds such exceptions back until the
driver asks for them. Only other people's code, which may never return, can be interrupted.
"""

import dataclasses
import functools
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from .._data import stream

PATIENCE_SECONDS = 0.5  # How long a signal waits for work that can be done again later.
_HURRIED_SECONDS = 0.1  # How long a second Ctrl-C waits for anything that it may abandon.
_WATCH_SECONDS = 0.05
# Those that a program might start to handle in the middle of a run, as a callback's timeout does.
_USUAL_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD", "SIGUSR1", "SIGUSR2")
_USUAL = [getattr(signal, name) for name in _USUAL_NAMES if hasattr(signal, name)]

_Handler: TypeAlias = Callable[[int, FrameType | None], Any] | int | None


class Abandoned(KeyboardInterrupt):
    """Raised inside code that keeps Ctrl-C or SIGTERM waiting for too long."""


class Policy(NamedTuple):
    """What signals may do to the code that is running."""

    patience: float  # Seconds until Ctrl-C or SIGTERM abandons it.
    is_exposed: bool  # To what the program's own handlers raise, and to a second Ctrl-C.
    module: str | None = None  # If given, only code that runs under this module may be cut short.


PROTECTED = Policy(math.inf, is_exposed=False)
"""The loop's own bookkeeping."""
USER_CODE = Policy(2.0, is_exposed=True)
"""Validations and callbacks, which may set an alarm and catch its exception themselves."""
LOADER = USER_CODE._replace(module=stream.__name__)
"""The same for the training loader. A stream can be put back, but a half-written block is lost."""
COLLECTIVE = Policy(math.inf, is_exposed=True)
"""User code that other processes take part in. They would hang if this one left alone."""
SCHEDULES = Policy(2.0, is_exposed=False)
LOGGERS = Policy(20.0, is_exposed=False)
"""A client may need a while to upload what it has."""


class Signals:
    """Stands in for the process's signal handlers, from `install` to `restore`.

    Attributes:
        received: SIGTERM if it has come, else SIGINT if that has, else 0.
        policy: What signals may do to the code that is running now.
        is_in_charge: False once the handlers are back, and in a forked child.
        errors: What the program's own handlers raised, and has been held back.
    """

    def __init__(self, *, takes_sigterm: bool) -> None:
        self._takes_sigterm = takes_sigterm
        self.received = 0
        self.errors: list[BaseException] = []
        self.policy = PROTECTED
        self._waiting_since = 0.0
        self._is_hurried = False
        self.is_in_charge = True
        self._covered: set[int] = set()
        self._watcher: threading.Thread | None = None
        self._is_over = False

    def install(self) -> None:
        """Takes Ctrl-C, and SIGTERM if asked to, and goes in front of every other handler."""
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers run only in the main thread, so none can raise in this one.
        _spare_forked_children()
        # A handler that the program installed for Ctrl-C is left to decide for itself.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._stand_in(signal.SIGINT, self._note)
        if self._takes_sigterm:
            self._stand_in(signal.SIGTERM, self._note)
        self._cover(signal.valid_signals())

    def cover_new_handlers(self) -> None:
        """Goes in front of handlers that the program has installed since `install`."""
        if threading.current_thread() is threading.main_thread():
            self._cover(_USUAL)

    def restore(self) -> None:
        """Puts the handlers back, except where the program has installed another meanwhile."""
        self._is_over = True
        if self._watcher is not None:
            self._watcher.join()  # A signal that it sent later would meet the wrong handler.
        for number in self._covered:
            if self._owns(handler := signal.getsignal(number)):
                signal.signal(number, handler.replaced or signal.SIG_DFL)
        self.is_in_charge = False

    def under(self, policy: Policy) -> "_Stretch":
        """A context manager, inside which `policy` holds."""
        if self.received:
            self._waiting_since = time.monotonic()
        return _Stretch(self, policy)

    def pending(self) -> bool:
        """Whether the run should stop as soon as it can."""
        return bool(self.received or self.errors)

    def obey_if_overdue(self) -> None:
        """For work that can be done again later to call between its parts."""
        if self.received and time.monotonic() > self._waiting_since + PATIENCE_SECONDS:
            raise Abandoned

    def _cover(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            handler = signal.getsignal(number)
            if callable(handler) and not self._owns(handler):
                self._stand_in(number, functools.partial(self._pass_on, handler))

    def _stand_in(self, number: int, handle: Callable[[int, FrameType | None], None]) -> None:
        self._covered.add(number)
        signal.signal(number, _StandIn(self, handle, signal.getsignal(number)))

    def _owns(self, handler: _Handler) -> TypeGuard["_StandIn"]:
        return isinstance(handler, _StandIn) and handler.owner is self

    def _would_note(self, number: int) -> bool:
        """Whether this signal still comes to `_note`, if only through a `train` in a callback."""
        handler = signal.getsignal(number)
        while isinstance(handler, _StandIn) and handler.handle != self._note:
            handler = handler.replaced
        return isinstance(handler, _StandIn)

    def _pass_on(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        """Runs a handler of the program's on time. Only its exception may have to wait."""
        try:
            handler(number, frame)
        except BaseException as error:
            policy = self._policy_at(frame)
            if policy.is_exposed and not self.received:
                raise
            if policy.is_exposed and policy is not COLLECTIVE:
                # PyTorch's handler reports workers that the same SIGTERM has killed.
                raise Abandoned from error
            self.errors.append(error)

    def _note(self, number: int, frame: FrameType | None) -> None:
        """The handler of Ctrl-C and SIGTERM."""
        if not self.received:
            self._waiting_since = time.monotonic()
        is_overdue = self._is_overdue(self._policy_at(frame))
        self._is_hurried = self.received == number == signal.SIGINT and not is_overdue
        if self.received != signal.SIGTERM:
            self.received = number
        if self._watcher is None and not self._is_over and hasattr(signal, "pthread_kill"):
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        if is_overdue:
            self._waiting_since = time.monotonic()  # Its `finally` blocks get time of their own.
            raise Abandoned

    def _policy_at(self, frame: FrameType | None) -> Policy:
        """Reading the stack when a signal comes spares every batch a change of policy."""
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if self.policy.module is None or self.policy.module in modules:
            return self.policy
        return PROTECTED

    def _is_overdue(self, policy: Policy) -> bool:
        patience = policy.patience
        if self._is_hurried and policy.is_exposed:
            patience = _HURRIED_SECONDS
        return time.monotonic() > self._waiting_since + patience

    def _watch(self) -> None:
        """Sends the signal again when it is overdue: nothing else wakes a blocked main thread."""
        main = threading.main_thread().ident
        assert main is not None
        while not self._is_over:
            if self._is_overdue(self.policy) and self._would_note(self.received):
                signal.pthread_kill(main, self.received)
            time.sleep(_WATCH_SECONDS)


class _Stretch:
    """Some lines that run under a policy of their own."""

    def __init__(self, signals: Signals, policy: Policy) -> None:
        self._signals = signals
        self._inside = policy
        self._outside = signals.policy

    def __enter__(self) -> None:
        self._signals.policy = self._inside

    def __exit__(self, *error: object) -> None:
        self._signals.policy = self._outside


@dataclasses.dataclass(frozen=True, eq=False)
class _StandIn:
    """A handler of ours, and the one that it replaced.

    A library may keep it and call it from a handler of its own, as PyTorch does. So once training
    is over, it acts as the one that it replaced.
    """

    owner: Signals
    handle: Callable[[int, FrameType | None], None]
    replaced: _Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.owner.is_in_charge:
            self.handle(number, frame)
        elif callable(self.replaced):
            self.replaced(number, frame)
        elif self.replaced != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


@functools.cache
def _spare_forked_children() -> None:
    """Gives a forked child the program's own handlers. With ours, SIGTERM would not end it."""
    if not hasattr(os, "register_at_fork"):
        return
    forking = threading.local()

    def block() -> None:
        """Python drops a signal that reaches a child before its fork hooks have run."""
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def hand_back() -> None:
        for number in signal.valid_signals():
            while isinstance(handler := signal.getsignal(number), _StandIn):
                handler.owner.is_in_charge = False
                signal.signal(number, handler.replaced or signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=hand_back)
