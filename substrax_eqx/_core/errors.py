"""The exceptions that users meet, and the pieces that their messages share."""

import difflib
import functools
import importlib
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

_CARRIED = ("run", "runs", "__reduce_ex__")


class SetupError(ValueError):
    """A mistake in configuration or data. The message names the culprit and the fix."""


class HostFieldError(SetupError):
    """Traced code read a Host field."""


class CheckpointError(SetupError):
    """A run directory is damaged, in use, or cannot be written."""


def carrying(error: BaseException, **runs: object) -> None:
    """Puts `run` or `runs` on an exception of any type, which still pickles and copies.

    Runs cannot be pickled, and that must not hide the error from a process pool. So a pickle or a
    copy leaves them out. `pickle` and `copy` look for the method on the instance first.
    """
    vars(error).update(runs, __reduce_ex__=functools.partial(_reduced_without_runs, error))


def _reduced_without_runs(error: BaseException, protocol: SupportsIndex) -> str | tuple[Any, ...]:
    reduced = type(error).__reduce_ex__(error, protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    constructor, arguments, attributes, *rest = reduced
    attributes = {name: value for name, value in attributes.items() if name not in _CARRIED}
    return constructor, arguments, attributes, *rest


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in the package the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("substrax_eqx._"):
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
