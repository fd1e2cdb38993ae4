"""The entry points."""

import os
from typing import Any, Literal

from jax.sharding import Mesh

from ._experiment.experiment import Experiment
from ._loop.driver import Driver
from ._plan.plan import Plan, check_experiment, make_plan, trace
from ._plan.settings import Settings, read_settings
from ._run import Run, as_run
from ._snapshot import Snapshot
from ._step.catalogue import InferencePrograms
from ._store.resume import load_checkpoint, open_directory


def _prepared(
    experiment: Experiment, loader: Any, keywords: dict[str, Any]
) -> tuple[Plan, Snapshot]:
    check_experiment(experiment)
    plan, snapshot = make_plan(experiment, loader, *read_settings(experiment, keywords))
    trace(plan, snapshot.state)
    return open_directory(plan, snapshot)


def setup(experiment: Experiment, loader: Any = None, **settings: Any) -> Run:
    """Resolves and checks everything, and returns the run at step 0, or where it resumes.

    Args:
        experiment: An instance of a subclass of `Experiment`.
        loader: Anything that yields pytrees of arrays and can be iterated again, or `None`.
        **settings: `max_epochs`, `val`, `run_dir` and the rest. All but `val`, `model`,
            `optimizer` and `schedules` may instead be Host fields of the experiment.
    """
    return as_run(*_prepared(experiment, loader, settings))


def train(experiment: Experiment, loader: Any = None, **settings: Any) -> Run:
    """`setup(experiment, loader, **settings).train()`, without keeping step 0 in memory."""
    driver = Driver([_prepared(experiment, loader, settings)], as_run)
    return driver.train()[0]


def load(
    experiment: Experiment,
    run_dir: str | os.PathLike[str],
    which: Literal["best", "latest"] | int | None = None,
    *,
    model: Any = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    mesh: Mesh | Literal["all"] | None = None,
    fsdp: bool = False,
) -> Run:
    """A saved run, for inference.

    Args:
        which: `"best"`, `"latest"` or a step. By default the best, or without one the latest.
        model: The structure to load into, for a run that did not use `build_model`.
        precision: By default, the run's own.
    """
    check_experiment(experiment)
    settings = Settings(run_dir=run_dir, model=model, precision=precision, mesh=mesh, fsdp=fsdp)
    task, snapshot, total = load_checkpoint(experiment, settings, which)
    return Run(task, InferencePrograms(task), snapshot, None, total)
