"""The keywords that a traced hook asks for, read from its signature."""

import inspect

from .._core.errors import SetupError, did_you_mean

KEYWORDS = ("key", "state", "step", "training")
TRACED = {
    "loss": ("model", "batch"),
    "loss_and_gradient": ("model", "batch"),
    "after_update": ("model",),
    "metrics": ("model", "batch"),
    "forward": ("model", "batch"),
    "train_step": ("model", "optimizers", "batch"),
}
"""The traced hooks, each with its positional parameters."""


def declared_keywords(experiment: object, hook: str) -> set[str]:
    """The keyword parameters of the experiment's version of that hook."""
    signature = inspect.signature(getattr(experiment, hook))
    bound = signature.bind_partial(*TRACED[hook]).arguments
    declared = set()
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            declared |= _inherited_keywords(type(experiment), hook)
            if hook == "loss_and_gradient":  # The default passes them on to `loss`.
                declared |= declared_keywords(experiment, "loss")
        elif name in bound or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in KEYWORDS:
            declared.add(name)
        elif parameter.default is parameter.empty:
            raise SetupError(
                f"{type(experiment).__name__}.{hook} takes {name!r}, but a hook can only ask for "
                f"{', '.join(KEYWORDS)}." + did_you_mean("key" if "rng" in name else name, KEYWORDS)
            )
    return declared


def _inherited_keywords(cls: type, hook: str) -> set[str]:
    """What `**kwargs` receives: whatever an overridden version asks for, to be passed on."""
    versions = (vars(base)[hook] for base in cls.__mro__ if callable(vars(base).get(hook)))
    return {name for v in versions for name in inspect.signature(v).parameters if name in KEYWORDS}
