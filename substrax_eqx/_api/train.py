"""The entry points."""

import os
import time
from collections.abc import Callable
from typing import Any, Literal, Unpack

from jax.sharding import Mesh
from jaxtyping import PyTree

from .._core.errors import SetupError
from .._core.numbers import is_count
from .._experiment.callbacks import Callback
from .._experiment.chosen import check_settings
from .._experiment.experiment import Experiment, Model
from .._experiment.settings import Settings
from .._store.checkpoint import Checkpoint
from .._store.directory import RunDirectory
from .assembly.loading import load_checkpoint
from .assembly.loop import Session
from .assembly.setup import plan_training
from .run import Run, Training, run_of


def setup(
    experiment: Experiment[Model], loader: object = None, **settings: Unpack[Settings]
) -> Run[Model]:
    """Checks everything and traces the hooks, without compiling or training.

    Args:
        experiment: An instance of a subclass of `Experiment`.
        loader: Anything that yields batches and can be iterated again, or `None`.
        **settings: See `Settings`. Most may instead be Host fields of the experiment.

    Returns:
        The run at step 0, or where it resumes. Its `train` method trains it.

    Raises:
        SetupError: For any mistake in the experiment, the loaders or the settings.
    """
    return run_of(*plan_training(experiment, loader, settings))


def train(
    experiment: Experiment[Model], loader: object = None, **settings: Unpack[Settings]
) -> Run[Model]:
    """Trains an experiment to its horizon.

    It is `setup(experiment, loader, **settings).train()`, without keeping step 0 in memory.

    Args:
        experiment: An instance of a subclass of `Experiment`.
        loader: Anything that yields batches and can be iterated again, or `None`.
        **settings: See `Settings`. Most may instead be Host fields of the experiment.

    Returns:
        The run where it stopped.

    Raises:
        SetupError: For any mistake in the experiment, the loaders or the settings.
        DivergenceError: A step was not finite.
        Interrupted: Ctrl-C was pressed. Like any exception during training, it carries the last
            good run as `.run`.

    Example:
        ```python
        run = sx.train(Digits(), loader, val=held_out, max_epochs=20)
        run.history["val/loss"], run.model
        ```
    """
    started = time.monotonic()
    plan, start = plan_training(experiment, loader, settings)
    training = Training(plan, start, Session.of(plan, started=started))
    del start  # The first step can then take its memory.
    return training.finish()


def load(
    experiment: Experiment[Model] | type[Experiment[Model]],
    run_dir: str | os.PathLike[str],
    which: Literal["best", "latest"] | int | None = None,
    *,
    model: PyTree = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    mesh: Mesh | Literal["all"] | None = None,
    fsdp: bool = False,
) -> Run[Model]:
    """Reads a saved run, as the function that it was. It takes no lock, and writes nothing.

    Args:
        experiment: The run's, or its class. A field that is left at its default takes its
            saved value. One that is given otherwise applies, and the report lists it.
        run_dir: The run's directory.
        which: `"best"`, `"latest"` or a step. By default the best, if later steps
            were compared with it, and else the latest.
        model: The structure to load into, for a run that did not use `build_model`.
        precision: By default, the run's own.
        mesh: The devices to evaluate on, whichever the run was trained on.
        fsdp: Whether to split the weights over them.

    Returns:
        The run at that checkpoint. `replace` makes it ready to train further.

    Raises:
        CheckpointError: The directory holds no such checkpoint, or it is damaged.
        SetupError: It holds a different model, or had a field that could not be stored.
    """
    keywords = {"model": model, "precision": precision, "mesh": mesh, "fsdp": fsdp}
    check_settings({**keywords, "run_dir": run_dir})
    checkpoint = Checkpoint.chosen(RunDirectory(run_dir), which)
    evaluator, snapshot, loaded = load_checkpoint(experiment, checkpoint, keywords)
    return Run(evaluator, snapshot, loaded, checkpoint.description.total_steps)


def every(steps: int, function: Callable[[Run[Any]], object]) -> Callback:
    """Makes a callback, for the setting `callbacks`.

    Args:
        steps: It is called after every this many steps, and after their validation.
        function: It gets the run, which it may keep. Returning `sx.STOP` ends the training. It may
            instead return a dict of numbers for the history, and of `Image`s and `Text`s.

    Returns:
        An item for the list `callbacks=`.

    Raises:
        SetupError: `steps` is not a positive integer, or `function` is not callable.
    """
    if not (is_count(steps) and callable(function)):
        raise SetupError("sx.every takes a positive number of steps, then a function of the run.")
    return Callback(int(steps), function)
