"""An experiment as a script."""

import ast
import contextlib
import copy
import dataclasses
import enum
import inspect
import itertools
import sys
import textwrap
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

_PLAIN = (int, float, str, Path, type(None), enum.Enum, Sequence, Mapping, frozenset)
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
    is_class = isinstance(experiment_class, type) and issubclass(experiment_class, Experiment)
    if not (is_class and callable(data)):
        raise SetupError(
            "sx.cli takes an experiment's class, not an instance, and a function from the "
            "experiment to its loaders, as in sx.cli(Digits, lambda experiment: loader)."
        )
    fields, settings = _parsed(experiment_class, args)
    try:
        experiment = experiment_class(**fields)
        loader, val = _loaders(data(experiment))
        run = train(experiment, loader, val=val, **settings)
    except (SetupError, DivergenceError) as error:
        raise SystemExit(f"error: {error}") from error
    except Interrupted as interrupt:
        print(interrupt.run, file=sys.stderr)
        raise SystemExit(130) from interrupt
    print(run)
    return run


def _parsed(cls: type[Experiment], args: Sequence[str] | None) -> tuple[dict[str, Any], ...]:
    """The values of the fields, and of the other settings that differ from their defaults."""
    tyro = import_extra("tyro", "cli")
    own, helps = fields_of(cls), _SETTINGS | _field_docstrings(cls)

    def flag(field: dataclasses.Field[Any], hint: Any) -> tuple[str, Any, Any]:
        described = typing.Annotated[hint, tyro.conf.arg(help=helps.get(field.name))]
        return field.name, described, copy.copy(field)

    fields = [f for f in dataclasses.fields(cls) if f.init and _fits_a_flag(own[f.name].hint)]
    settings = [f for f in dataclasses.fields(Settings) if f.name in _SETTINGS.keys() - own.keys()]
    hints = typing.get_type_hints(Settings) | _AS_FLAGS | {k: v.hint for k, v in own.items()}
    flags = [flag(field, hints[field.name]) for field in fields + settings]
    options = dataclasses.make_dataclass("Options", flags, kw_only=True)
    values = vars(tyro.cli(options, args=args, description=_description(cls)))
    return (
        {f.name: values[f.name] for f in fields},
        {f.name: values[f.name] for f in settings if values[f.name] != f.default},
    )


def _description(cls: type) -> str:
    written = vars(cls).get("__doc__") or ""
    is_generated = written.startswith(f"{cls.__name__}(")  # By dataclasses, from the signature.
    return inspect.cleandoc(written) if written and not is_generated else f"Trains {cls.__name__}."


def _field_docstrings(cls: type) -> dict[str, str]:
    """The string under each field. Only the source has these, so they may be out of reach."""
    found = {}
    for owner in reversed(cls.__mro__[: cls.__mro__.index(Experiment)]):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found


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
    if isinstance(given, Mapping):
        if "train" in given and given.keys() <= {"train", "val"}:
            return given["train"], given.get("val")
        wrong = f"a dict with the keys {list(given)}"
    elif not isinstance(given, tuple):
        return given, None
    elif len(given) == 2:
        return given
    else:
        wrong = f"a tuple of {len(given)}"
    raise SetupError(
        f"data() must return a loader, (train, val) or {{'train': ..., 'val': ...}}, not {wrong}."
    )
