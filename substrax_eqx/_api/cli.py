"""An experiment as a script."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._core.errors import SetupError
from .._experiment.experiment import Experiment
from .flags import parse_flags
from .run import DivergenceError, Interrupted, Run
from .train import train

_Experiment = TypeVar("_Experiment", bound=Experiment)

_STATUS_AFTER_CTRL_C = 130


def cli(
    experiment_class: type[_Experiment],
    data: Callable[[_Experiment], Any],
    args: Sequence[str] | None = None,
) -> Run:
    """Parses flags for the experiment's fields and the settings, trains, and prints the run.

    `--config FILE` reads their values from YAML, TOML or JSON, and flags override those. A horizon
    given in either place replaces both `max_steps` and `max_epochs`.

    Args:
        experiment_class: A subclass of `Experiment`. Its plain fields become flags.
        data: Gives the experiment's loaders: `train`, `(train, val)`, or a dict of those.
        args: By default, the command line's.

    Returns:
        The trained run.

    Raises:
        SystemExit: After `--help`, a wrong flag or file, a setup error, divergence or Ctrl-C.
    """
    is_class = isinstance(experiment_class, type) and issubclass(experiment_class, Experiment)
    if not (is_class and callable(data)):
        raise SetupError(
            "sx.cli takes an experiment's class, not an instance, and a function from the "
            "experiment to its loaders, as in sx.cli(Digits, lambda experiment: loader)."
        )
    try:
        flags = parse_flags(experiment_class, args)
        experiment = experiment_class(**flags.fields)
        loader, val = _loaders(data(experiment))
        run = train(experiment, loader, val=val, **flags.settings)
    except (SetupError, DivergenceError) as error:
        raise SystemExit(f"error: {error}") from error
    except Interrupted as interrupt:
        print(interrupt.run, file=sys.stderr)
        raise SystemExit(_STATUS_AFTER_CTRL_C) from interrupt
    print(run)
    return run


def _loaders(given: Any) -> tuple[Any, Any]:
    """The training loader and the validation loader, from what `data` returned."""
    if isinstance(given, Mapping):
        if "train" in given and given.keys() <= {"train", "val"}:
            return given["train"], given.get("val")
        raise _not_loaders(f"a dict with the keys {list(given)}")
    if not isinstance(given, tuple):
        return given, None
    if len(given) != 2:
        raise _not_loaders(f"a tuple of {len(given)}")
    return given


def _not_loaders(found: str) -> SetupError:
    return SetupError(
        f"data() must return a loader, (train, val) or {{'train': ..., 'val': ...}}, not {found}."
    )
