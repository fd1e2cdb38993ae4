"""The names in the history and the logs: which are the trainer's, and what they tell."""

from collections.abc import Iterable

VALIDATION = "val/"
TRAINING = "train/"
STEPS_PER_SECOND = "speed/steps_per_second"
EXAMPLES_PER_SECOND = "speed/examples_per_second"

# Each of these, and every name below it such as `loss/<term>`, has an entry for each step.
_EACH_STEP = ("loss", "learning_rate", "grad_norm", "device", "opt")
_OTHER_NAMES = ("step", "ema", STEPS_PER_SECOND, EXAMPLES_PER_SECOND)


def is_trainers_name(name: str) -> bool:
    """Whether the trainer uses this name, in any run. All others are free for callbacks."""
    return is_of_each_step(name) or name in _OTHER_NAMES or name.startswith((VALIDATION, TRAINING))


def is_of_each_step(name: str) -> bool:
    """Whether a series of this name has an entry for every step."""
    return name == "ema" or name.split("/")[0] in _EACH_STEP


def validation_losses(names: Iterable[str]) -> list[str]:
    """`val/loss`, or else the loss of each named set, in their order."""
    losses = [name for name in names if name.startswith(VALIDATION) and name.endswith("/loss")]
    if "val/loss" in losses:
        return ["val/loss"]
    return [name for name in losses if name.count("/") == 2]


def summarised(names: Iterable[str]) -> list[str]:
    """Those whose last values `print(run)` shows: the losses, validation's and the callbacks'."""
    return [n for n in names if n.startswith(("loss", VALIDATION)) or not is_trainers_name(n)]
