"""The one list of settings. The checks, the flags and the manual's table all come from it."""

import dataclasses
import datetime
import math
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import optax
from jax.sharding import Mesh
from jaxtyping import PyTree

from .._core.files import local_path
from .._core.names import TRAINING, is_trainers_name
from .._core.numbers import is_count, is_whole_number
from ..loggers import Logger
from ..optim import OptimizerConfig, Rule
from .callbacks import Callback


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """What the trainer knows of one setting, beside its name, its type and its description.

    Attributes:
        wanted: Completes the error "<name> must be ...".
        default: Its value where nothing gives one.
        accepts: A further test of a value of the right type, other than `None`.
        needs: Another setting, without which this one would do nothing.
        unless: Given all settings, whether it does something without that one after all.
        from_field: Whether a Host field of the same name gives it. False for every new setting,
            so that it cannot capture a field that an experiment already has.
        flag: Whether the command line has a flag for it, or that flag's type if it is narrower.
        is_plain: Whether its value is short and plain enough to be reported and logged.
        shapes_step: Whether it changes what a step computes, and so applies in a trial run.
    """

    wanted: str = ""
    default: object = None
    accepts: Callable[[Any], bool] = lambda value: True
    needs: str | None = None
    unless: Callable[[Mapping[str, Any]], object] | None = None
    from_field: bool = False
    flag: object = True
    is_plain: bool = True
    shapes_step: bool = False


def _is_local_path(path: str | os.PathLike[str]) -> bool:
    local_path(path, "run_dir")  # It has an error of its own for a URL.
    return path != ""


def _names_a_direction(monitor: str | tuple[str, str]) -> bool:
    """Guessing the direction could keep the worst model as the best. A loss is known to fall."""
    return not isinstance(monitor, str) or "loss" in monitor.removeprefix("val/").split("/")[:2]


def _monitors_without_val(settings: Mapping[str, Any]) -> bool:
    """Whether `monitor` names a `train/` series, or could name a callback's value."""
    name = settings["monitor"]
    if isinstance(name, tuple) and name:
        name = name[0]
    if not isinstance(name, str):
        return False
    return name.startswith(TRAINING) or (bool(settings["callbacks"]) and not is_trainers_name(name))


_like = dataclasses.replace
_COUNT = Setting(wanted="an integer > 0", accepts=is_count, from_field=True)
_SWITCH = Setting(wanted="True or False", default=False, from_field=True)
_OBJECT = Setting(flag=False, is_plain=False)


class Settings(TypedDict, total=False):
    """The keywords of `train`, `setup` and `sweep`. A step is always one optimizer update."""

    max_epochs: Annotated[int | None, _COUNT]
    """Epochs to train."""

    max_steps: Annotated[int | None, _COUNT]
    """Steps to train. Of two limits the earlier holds, and without any the run is one epoch."""

    time_limit: Annotated[
        float | datetime.timedelta | None,
        Setting(
            wanted="a positive number of seconds, or a timedelta",
            accepts=lambda limit: limit > 0 * limit or limit == math.inf,
            flag=float | None,
        ),
    ]
    """Seconds that one call of `train` may take. It stops in time to save."""

    accum: Annotated[int, _like(_COUNT, default=1, shapes_step=True)]
    """Micro-batches in a step."""

    seed: Annotated[
        int,
        Setting(
            wanted="an integer from 0 to 2**32 - 1",
            default=0,
            accepts=lambda seed: is_whole_number(seed) and 0 <= seed < 2**32,
            from_field=True,
            shapes_step=True,
        ),
    ]
    """Seeds the model, the hooks' keys and the order of an `ArrayLoader`."""

    val: Annotated[object, _OBJECT]
    """The validation loader, or a dict of them by name. Without batches, `[None]`."""

    val_every: Annotated[int | None, _COUNT]
    """Steps between validations or `train/` entries; by default an epoch. The last step has one."""

    val_at_start: Annotated[bool, Setting(wanted="True or False", default=False, needs="val")]
    """Whether to validate at step 0 too, which can then be the best."""

    model: Annotated[PyTree, _like(_OBJECT, shapes_step=True)]
    """A model to start from, or `(model, state)`, in place of `build_model`."""

    optimizer: Annotated[
        OptimizerConfig | Rule | optax.GradientTransformation | optax.MultiSteps | None,
        _like(
            _OBJECT,
            wanted="an OptimizerConfig, a Rule or an optax transformation such as optax.adam(1e-3)",
            shapes_step=True,
        ),
    ]
    """The optimizer, in place of the hook's."""

    schedules: Annotated[
        Mapping[Any, Any] | None, _like(_OBJECT, wanted="a dict", shapes_step=True)
    ]
    """The schedules, in place of the hook's whole dict."""

    on_nonfinite: Annotated[
        Literal["raise", "skip"],
        Setting(wanted="'raise' or 'skip'", default="raise", from_field=True),
    ]
    """What follows a step that is refused for a NaN or an infinity."""

    steps_per_call: Annotated[int | None, _COUNT]
    """Steps fused into one call of the program. By default this adapts to their speed."""

    compiler_options: Annotated[
        Mapping[str, Any] | None,
        Setting(wanted="a dict", from_field=True, flag=False, shapes_step=True),
    ]
    """Options for XLA, which override those that the trainer chooses."""

    cpu_rewrites: Annotated[bool, Setting(wanted="True or False", default=True, shapes_step=True)]
    """Whether to swap some operations for equal ones that XLA runs faster on a CPU."""

    progress: Annotated[bool | None, _like(_SWITCH, default=None)]
    """Whether to show a progress bar. By default, in terminals and notebooks."""

    run_dir: Annotated[
        str | os.PathLike[str] | None,
        Setting(wanted="a path", accepts=_is_local_path, from_field=True, flag=Path | None),
    ]
    """The folder for checkpoints and the log."""

    resume: Annotated[bool, _like(_SWITCH, needs="run_dir")]
    """Whether to continue the run in `run_dir`, if there is one."""

    checkpoint_every: Annotated[int | None, _like(_COUNT, needs="run_dir")]
    """Steps between checkpoints. By default, one is saved every five minutes."""

    keep: Annotated[int, _like(_COUNT, default=3)]
    """How many checkpoints stay, ranked by `monitor`. The latest stays as well."""

    monitor: Annotated[
        str | tuple[str, Literal["min", "max"]] | None,
        Setting(
            wanted="'loss', ('accuracy', 'max') or ('accuracy', 'min')",
            accepts=_names_a_direction,
            needs="val",
            unless=_monitors_without_val,
            from_field=True,
        ),
    ]
    """What ranks the run, with its direction: a value of validation's or a callback's, or a
    `train/` series. By default, the lowest loss on the first validation set."""

    patience: Annotated[int | None, _like(_COUNT, needs="val", unless=_monitors_without_val)]
    """How many values of `monitor` in a row may fail to beat the best before the run stops."""

    min_delta: Annotated[
        float,
        Setting(wanted="a number >= 0", accepts=lambda value: 0 <= value < math.inf, default=0.0),
    ]
    """The least gain of `monitor` that counts, for `patience` and `on_plateau`."""

    ema: Annotated[
        float | None,
        Setting(
            wanted="a decay between 0 and 1, such as 0.999",
            accepts=lambda decay: 0 < decay < 1,
            from_field=True,
        ),
    ]
    """The decay of a moving average of the weights, which evaluation then uses."""

    loggers: Annotated[
        Sequence[Logger], _like(_OBJECT, wanted="a list of loggers", default=(), from_field=True)
    ]
    """Where to send the history while the run goes on."""

    log_every: Annotated[int, _like(_COUNT, default=50)]
    """Steps between entries of the log."""

    callbacks: Annotated[
        Sequence[Callback],
        _like(_OBJECT, wanted="a list of sx.every(n, fn)", default=(), from_field=True),
    ]
    """Functions to call between steps, each made by `sx.every`."""

    precision: Annotated[
        Literal["float32", "bfloat16"] | None,
        Setting(wanted="'bfloat16'", from_field=True, shapes_step=True),
    ]
    """The precision of matmuls and convolutions. By default, that of their operands."""

    mesh: Annotated[
        Mesh | Literal["all"] | None,
        Setting(
            wanted="a jax.sharding.Mesh or 'all'",
            from_field=True,
            flag=Literal["all"] | None,
            shapes_step=True,
        ),
    ]
    """The devices to split each batch over."""

    fsdp: Annotated[bool, _like(_SWITCH, needs="mesh", shapes_step=True)]
    """Whether to split the parameters and the optimizer's state over the mesh too."""


_HINTS = typing.get_type_hints(Settings, include_extras=True)

SETTINGS: Mapping[str, Setting] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
"""Each setting by its name, in the order of the list."""

TYPES: Mapping[str, object] = {name: hint.__origin__ for name, hint in _HINTS.items()}
"""The type of each setting."""
