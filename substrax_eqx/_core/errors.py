"""The exceptions that users meet, and the pieces that their messages share."""

import difflib
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

_CARRIED = ("run", "runs", "__reduce_ex__")
_WORD = re.compile(r"[^\W_]+")
_LEAST_LIKENESS = 0.75  # One wrong letter in four.
_LIKENESS_OF_A_PART = 0.5  # Less than that of any misspelling.
_SHORTEST_PART = 3  # Of an abbreviation, as `acc` is.
_MOST_SUGGESTED = 3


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
    likeness = {other: _likeness(name.lower(), other.lower()) for other in known}
    best = max(likeness.values(), default=0)
    if not best:
        return ""
    close = [other for other in likeness if likeness[other] == best][:_MOST_SUGGESTED]
    return f" Did you mean {' or '.join(map(repr, close))}?"


def _likeness(name: str, other: str) -> float:
    """Up to 1, and 0 if not close. Shared words do not count, or `val/a` would be like `val/b`."""
    words = _WORD.findall(name)
    other_words = _WORD.findall(other)
    own = "".join(word for word in words if word not in other_words)
    others = "".join(word for word in other_words if word not in words)
    if sorted(own) == sorted(others):  # Letters or words are swapped.
        return 1.0
    ratio = difflib.SequenceMatcher(None, own, others).ratio()
    if ratio >= _LEAST_LIKENESS:
        return ratio
    is_part = not own or not others or (len(own) >= _SHORTEST_PART and own in others)
    if is_part and words and other_words:
        return _LIKENESS_OF_A_PART
    return 0.0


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
