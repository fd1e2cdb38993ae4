"""Finding, checking and calling an experiment's hooks."""

import difflib
import inspect
import types
from collections.abc import Iterator
from typing import Any

from .._errors import SetupError, did_you_mean
from .experiment import HOOKS, Experiment

_KEYWORDS = ("key", "state", "step", "training")
_POSITIONAL = {
    "loss": ("model", "batch"),
    "metrics": ("model", "batch"),
    "forward": ("model", "batch"),
    "train_step": ("model", "optimizers", "batch"),
}
_NAMES_ELSEWHERE = {"configure_optimizers": "optimizer", "training_step": "loss"}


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
    positional = _POSITIONAL[hook]
    signature = inspect.signature(getattr(experiment, hook))
    where = f"{type(experiment).__name__}.{hook}"
    try:
        bound = signature.bind_partial(*positional).arguments
    except TypeError:
        raise SetupError(f"{where} must take (self, {', '.join(positional)}).") from None
    declared = set()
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
    return getattr(experiment, hook)(*arguments, **keywords)


def names_in(member: Any) -> set[str]:
    """Every attribute name that a method's or a property's code mentions."""

    def mentioned(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from mentioned(constant)

    function = inspect.unwrap(getattr(member, "fget", member))
    return set(mentioned(function.__code__)) if hasattr(function, "__code__") else set()


def names_in_use(cls: type) -> set[str]:
    own = [base for base in cls.__mro__ if base not in Experiment.__mro__]
    members = [value for base in own for key, value in vars(base).items() if key != "__init__"]
    return set().union(*map(names_in, members))


def check_hooks(experiment: Experiment) -> None:
    """Refuses a method that nothing calls and that is nearly a hook: it would be ignored."""
    cls = type(experiment)
    unused = set(dir(cls)) - set(dir(Experiment)) - vars(experiment).keys() - names_in_use(cls)
    for name in sorted(unused):
        if name.startswith("_") or not callable(getattr(cls, name)):
            continue
        close = difflib.get_close_matches(_NAMES_ELSEWHERE.get(name, name), HOOKS, 1, cutoff=0.82)
        if close and not defines(experiment, close[0]):
            raise SetupError(
                f"{cls.__name__}.{name} is not a hook, so it would never be called. Did you mean "
                f"{close[0]!r}? If it is a helper, start its name with an underscore."
            )
    for hook in _POSITIONAL:
        keywords_of(experiment, hook)
