"""`Run.save`: writing a run directory in one go."""

import dataclasses
import os

from ..._core.errors import SetupError
from ..._core.files import local_path
from ..._experiment.describe import graph_constants
from ..._progress.history import History
from ..._store.checkpoint import Checkpoint
from ..._store.directory import RunDirectory
from ..._store.saver import Saver
from .description import provenance
from .resume import inspecting
from .source import Source


def save(source: Source, path: str | os.PathLike[str], report: str) -> None:
    """Writes the run, and its best, into a new directory or one that holds its own past.

    Raises:
        SetupError: The directory holds anything else. Nothing has then been written.
    """
    directory = RunDirectory(local_path(path, "The directory"))
    description, snapshot = source.past
    task = source.evaluator.task
    with inspecting(directory.path, task.placement.cluster, may_resume=True, is_copy=True) as found:
        if found.checkpoint is not None or found.run_id not in (None, description.run_id):
            _check_is_past(found.checkpoint, source, directory)
    # A loaded run may have been given other fields than it was saved with.
    constants = graph_constants(task.experiment, description.run_id)
    description = dataclasses.replace(description, identity={**description.identity, **constants})
    saver = Saver(
        directory,
        description,
        provenance(task, description.run_id, report),
        source.layout,
        frozen=source.evaluator.context.frozen,
        types=snapshot.state,
        keep=description.settings.get("keep", 1),
        log_every=description.settings.get("log_every", 1),
    )
    saver.save_alone(snapshot)


def _check_is_past(latest: Checkpoint | None, source: Source, directory: RunDirectory) -> None:
    progress = source.past.snapshot.progress
    is_same_run = latest is not None and latest.description.run_id == source.past.description.run_id
    if latest is None or not is_same_run or not _leads_to(latest.history, progress.history):
        raise SetupError(f"{directory.path} already holds another run. Choose another directory.")
    if latest.step >= progress.step:
        raise SetupError(
            f"{directory.path} already holds this run at step {latest.step}. Choose another "
            "directory."
        )


def _leads_to(earlier: History, later: History) -> bool:
    """Two runs that `replace` made from one have the same id, and part ways in their histories."""
    for name in earlier:
        count = min(len(earlier[name]), len(later.get(name, ())))
        if name not in later or earlier[name][:count].tobytes() != later[name][:count].tobytes():
            return False
    return True
