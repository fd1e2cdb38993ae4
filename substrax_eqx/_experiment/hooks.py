"""Finding, checking and calling an experiment's hooks."""

import inspect
from typing import Any

from .._core.errors import SetupError, did_you_mean
from .._data.unread import explaining_unread
from .experiment import HOOKS, Experiment

_KEYWORDS = ("key", "state", "step", "training")
_TRACED = {
    "loss": ("model", "batch"),
    "metrics": ("model", "batch"),
    "forward": ("model", "batch"),
    "train_step": ("model", "optimizers", "batch"),
}
_POSITIONAL = _TRACED | {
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
    positional, where = _TRACED[hook], f"{type(experiment).__name__}.{hook}"
    signature = inspect.signature(getattr(experiment, hook))
    bound, declared = signature.bind_partial(*positional).arguments, set()
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            declared |= _inherited_keywords(type(experiment), hook)
        elif name in bound or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in _KEYWORDS:
            declared.add(name)
        elif parameter.default is parameter.empty:
            raise SetupError(
                f"{where} takes {name!r}, but a hook can only ask for {', '.join(_KEYWORDS)}."
                + did_you_mean("key" if "rng" in name else name, _KEYWORDS)
            )
    return declared


def _inherited_keywords(cls: type, hook: str) -> set[str]:
    """What `**kwargs` receives: whatever an overridden version asks for, to be passed on."""
    versions = (vars(base)[hook] for base in cls.__mro__ if callable(vars(base).get(hook)))
    return {name for v in versions for name in inspect.signature(v).parameters if name in _KEYWORDS}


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
        bound = (signature.bind_partial if hook in _TRACED else signature.bind)(*positional)
    except TypeError:
        bound = None
    # In `loss(self, model, key)`, `key` would receive the batch.
    if bound is None or (hook in _TRACED and bound.arguments.keys() & _KEYWORDS):
        keywords = f", then any of {', '.join(_KEYWORDS)}" if hook in _TRACED else ""
        raise SetupError(
            f"{type(experiment).__name__}.{hook} must be a method that takes "
            f"({', '.join(('self', *positional))}){keywords}."
        )
    if hook in _TRACED:
        keywords_of(experiment, hook)
