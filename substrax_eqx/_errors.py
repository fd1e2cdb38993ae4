"""The exceptions that users meet, and the pieces that their messages share."""

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._run import Run


class SetupError(ValueError):
    """A mistake in configuration or data. The message names the culprit and the fix."""


class HostFieldError(SetupError):
    """Traced code read a Host field."""


class CheckpointError(SetupError):
    """A run directory is damaged, in use, or cannot be written."""


class DivergenceError(ArithmeticError):
    """The loss or the gradient was not finite.

    Attributes:
        step: The step whose update was refused.
        run: The last good run.
    """

    step: int
    run: "Run"

    def __reduce__(self) -> tuple[Any, ...]:
        """A run cannot be pickled, and that must not hide this error from a process pool."""
        return type(self), self.args, {k: v for k, v in vars(self).items() if k != "run"}


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the training.

    Attributes:
        run: The run so far, which can be used or trained further.
    """

    run: "Run"


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in the package the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}._"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append that names the near misses, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{name} was {before.get(name, 'absent'):.200}, and is now {now.get(name, 'absent'):.200}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, which comes with the extra substrax-eqx[{extra}]."
        ) from error
