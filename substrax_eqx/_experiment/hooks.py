"""Finding, checking and calling an experiment's hooks."""

import inspect
from typing import Any

from .._core.errors import SetupError, did_you_mean
from .._data.unread import explaining_unread
from .experiment import HOOKS, Experiment
from .keywords import KEYWORDS, TRACED, declared_keywords

_POSITIONAL = TRACED | {
    "build_model": ("key",),
    "finalize_metrics": ("metrics",),
    "optimizers": ("model",),
}


def defines(experiment: Experiment, hook: str) -> bool:
    return getattr(type(experiment), hook) is not getattr(Experiment, hook)


def require(experiment: Experiment, hook: str, purpose: str) -> None:
    if not defines(experiment, hook):
        cls = type(experiment)
        own = set(dir(cls)) - set(dir(Experiment))
        near = [name for name in own if hook in name or did_you_mean(hook, [name])]
        found = f" It has {min(near)}(): rename that if it is meant." if near else ""
        raise SetupError(f"{cls.__name__} must define {hook}() {purpose}.{found}")


def keywords_of(experiment: Experiment, hook: str) -> set[str]:
    """The keyword parameters that a traced hook declares."""
    if not defines(experiment, hook):
        return set()
    return declared_keywords(experiment, hook)


def call_hook(experiment: Experiment, hook: str, *arguments: Any, **available: Any) -> Any:
    keywords = {name: available[name] for name in keywords_of(experiment, hook)}
    with explaining_unread(arguments):
        return getattr(experiment, hook)(*arguments, **keywords)


def check_hooks(experiment: Experiment) -> None:
    for hook in HOOKS:
        if defines(experiment, hook):
            _check_signature(experiment, hook)
        else:
            _check_not_shadowed(type(experiment), hook)


def _check_not_shadowed(cls: type, hook: str) -> None:
    for base in cls.__mro__[cls.__mro__.index(Experiment) + 1 :]:
        if hook in vars(base):
            raise SetupError(
                f"{base.__name__}.{hook} would never be called, since sx.Experiment's default "
                f"comes first. List {base.__name__} before it among the bases of {cls.__name__}."
            )


def _check_signature(experiment: Experiment, hook: str) -> None:
    positional = _POSITIONAL.get(hook, ())
    try:
        signature = inspect.signature(getattr(experiment, hook))
        bound = (signature.bind_partial if hook in TRACED else signature.bind)(*positional)
    except TypeError:
        bound = None
    # In `loss(self, model, key)`, `key` would receive the batch.
    if bound is None or (hook in TRACED and bound.arguments.keys() & KEYWORDS):
        keywords = f", then any of {', '.join(KEYWORDS)}" if hook in TRACED else ""
        raise SetupError(
            f"{type(experiment).__name__}.{hook} must be a method that takes "
            f"({', '.join(('self', *positional))}){keywords}."
        )
    if hook in TRACED:
        keywords_of(experiment, hook)
