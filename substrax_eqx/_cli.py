"""An experiment as a script."""

import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import equinox as eqx

from ._errors import DivergenceError, Interrupted, SetupError, import_extra
from ._experiment.experiment import Experiment
from ._experiment.markers import fields_of, mentioned
from ._plan.settings import Settings
from ._run import Run
from ._train import train

_Experiment = TypeVar("_Experiment", bound=Experiment)

_PLAIN = (int, float, str, Path, type(None), enum.Enum, tuple, list, dict, frozenset)
_SETTINGS = {
    "max_epochs": "Epochs to train.",
    "max_steps": "Optimizer steps to train.",
    "accum": "Micro-batches per optimizer step.",
    "seed": "The root of all randomness.",
    "val_every": "Steps between validations.",
    "on_nonfinite": "What a non-finite loss or gradient does.",
    "steps_per_call": "Steps fused into one call.",
    "progress": "Whether to show a progress bar.",
    "run_dir": "Where checkpoints and logs go.",
    "resume": "Continue the run in --run-dir.",
    "checkpoint_every": "Steps between checkpoints.",
    "keep": "How many of the best checkpoints stay.",
    "monitor": "The validation name that ranks checkpoints, and its direction.",
    "patience": "Validations without gain before stopping.",
    "ema": "The decay of a moving average of the weights.",
    "log_every": "Steps between log entries.",
    "precision": "The precision of matmuls and convolutions.",
    "mesh": "Split batches over all devices.",
    "fsdp": "Also shard the parameters and the optimizer.",
}
_AS_FLAGS = {
    "run_dir": Path | None,
    "mesh": Literal["all"] | None,
    "monitor": tuple[str, Literal["min", "max"]] | None,
}


def cli(
    experiment_class: type[_Experiment],
    data: Callable[[_Experiment], Any],
    args: Sequence[str] | None = None,
) -> Run:
    """Parses flags for the experiment's fields and the settings, trains, and prints the run.

    Args:
        data: Gives the experiment's loaders: `train`, `(train, val)`, or a dict of those.
        args: By default, the command line's.
    """
    tyro = import_extra("tyro", "cli")
    own = fields_of(experiment_class)
    flags = [
        (field.name, own[field.name].hint, _default_of(field))
        for field in dataclasses.fields(experiment_class)
        if field.init and _fits_a_flag(own[field.name].hint)
    ]
    hints = typing.get_type_hints(Settings) | _AS_FLAGS
    defaults = {name: getattr(Settings, name) for name in _SETTINGS if name not in own}
    flags += [
        (name, typing.Annotated[hints[name], tyro.conf.arg(help=_SETTINGS[name])], default)
        for name, default in defaults.items()
    ]
    options = dataclasses.make_dataclass("Options", flags, kw_only=True)
    description = vars(experiment_class).get("__doc__") or experiment_class.__name__
    values = vars(tyro.cli(options, args=args, description=inspect.cleandoc(description)))

    try:
        experiment = experiment_class(**{k: v for k, v in values.items() if k not in defaults})
        settings = {name: values[name] for name in defaults if values[name] != defaults[name]}
        loader, val = _loaders(data(experiment))
        run = train(experiment, loader, val=val, **settings)
    except (SetupError, DivergenceError) as error:
        raise SystemExit(f"error: {error}") from error
    except Interrupted as interrupt:
        print(interrupt.run, file=sys.stderr)
        raise SystemExit(130) from interrupt
    print(run)
    return run


def _default_of(field: dataclasses.Field[Any]) -> Any:
    return dataclasses.field(default=field.default, default_factory=field.default_factory)  # pyright: ignore[reportCallIssue, reportArgumentType]


def _fits_a_flag(hint: Any) -> bool:
    """Arrays, models and functions keep their defaults."""

    def fits(item: Any) -> bool:
        cls = typing.get_origin(item) or item
        if not isinstance(cls, type) or cls in (types.UnionType, typing.Annotated):
            return True
        is_config = dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module)
        return is_config or issubclass(cls, _PLAIN)

    return all(map(fits, mentioned(hint)))


def _loaders(given: Any) -> tuple[Any, Any]:
    if isinstance(given, Mapping) and "train" in given and given.keys() <= {"train", "val"}:
        return given["train"], given.get("val")
    return given if isinstance(given, tuple) and len(given) == 2 else (given, None)
