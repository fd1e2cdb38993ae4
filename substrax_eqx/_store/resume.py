"""Starting from a run directory: to train on, or to load for inference."""

import contextlib
import dataclasses
import importlib.util
from typing import Literal

import jax
import numpy as np

from .._data.array_loader import is_whole_number
from .._errors import CheckpointError, SetupError, differences, import_extra, warn
from .._experiment.describe import graph_constants
from .._experiment.experiment import Experiment
from .._plan.description import choices, identity, in_todays_terms
from .._plan.model import obtain_model
from .._plan.plan import Plan, root_keys
from .._plan.settings import Settings
from .._snapshot import Snapshot
from .._step.task import Task
from ..optim._leaves import dotted, paths_of
from . import tagged_json
from .checkpoint import Checkpoint
from .directory import RunDirectory
from .sealed import DamageError


def open_directory(plan: Plan, fresh: Snapshot) -> tuple[Plan, Snapshot]:
    """Checks that the run may use its directory, and with `resume` continues from it."""
    if plan.directory is None:
        return plan, fresh
    if importlib.util.find_spec("orbax") is None:  # Imported later, off the training thread.
        import_extra("orbax.checkpoint", "checkpoint")
    directory, placement = RunDirectory(plan.directory), plan.task.placement
    if not placement.spans_processes and jax.process_index() > 0:
        raise SetupError(
            f"Process {jax.process_index()} trains alone, and under jax.distributed Orbax saves "
            "such a run only from process 0. Pass mesh='all' for one run in all processes, or "
            "start separate runs without jax.distributed."
        )
    with contextlib.ExitStack() as stack:
        with placement.together():
            if placement.writes:
                stack.enter_context(directory.locked())
        with placement.together():
            run_id, steps = directory.run_id(), directory.steps()
            _check_may_use(directory, plan.settings.resume)
        if not steps:
            return dataclasses.replace(plan, run_id=run_id or plan.run_id), fresh
        checkpoint = Checkpoint.latest(directory)
        plan, snapshot = _resumed(plan, fresh, checkpoint)
        damaged = [directory.checkpoint(step) for step in steps if step > checkpoint.step]
        with placement.together():  # So nothing moves while another process reads.
            if not checkpoint.restore_frozen(plan.task, fresh.state) and directory.frozen.exists():
                damaged.append(directory.frozen)
        with placement.together():
            for folder in damaged if placement.writes else ():
                directory.set_aside(folder)
    return dataclasses.replace(plan, run_id=run_id or checkpoint.record["run_id"]), snapshot


def _check_may_use(directory: RunDirectory, resume: bool) -> None:
    if directory.holds_a_run() and not resume:
        raise SetupError(
            f"{directory.path} already holds a run. Pass resume=True to continue it, or choose "
            "another run_dir."
        )


def _resumed(plan: Plan, fresh: Snapshot, checkpoint: Checkpoint) -> tuple[Plan, Snapshot]:
    record = checkpoint.record
    plan = dataclasses.replace(plan, run_id=record["run_id"])  # It salts the secrets' fingerprints.
    experiment = plan.task.experiment
    stored = in_todays_terms(record["identity"], experiment, plan.run_id)
    checkpoint.refuse_changes(stored, identity(plan))
    if checkpoint.standing.best_step is not None:
        monitors = ({"monitor": " ".join(m)} for m in (record["monitor"], plan.settings.monitored))
        checkpoint.refuse_changes(*monitors)
    if checkpoint.step > plan.horizon.total:
        raise SetupError(
            f"{checkpoint.directory.path} is at step {checkpoint.step}, past this run's horizon of "
            f"{plan.horizon.total} steps. Lengthen the run, or read it with sx.load."
        )
    state, progress = _read(checkpoint, plan, fresh)
    for i, value in plan.hyperparameters.items():
        if value is not None and repr(value) != record["hyperparameters"].get(str(i)):
            state.optimizer[i] = fresh.state.optimizer[i]

    best, best_step = None, progress.standing.best_step
    if best_step == checkpoint.step:
        best = Snapshot(state, progress)
    elif best_step in checkpoint.directory.steps():
        try:
            best = _read(Checkpoint.at(checkpoint.directory, best_step), plan, fresh)
        except DamageError as error:
            warn(f"The best checkpoint is damaged: {error}.")
    if best is not None and plan.task.placement.has_own_memory:
        best = best._replace(state=plan.task.placement.offloaded(best.state))
    # A field that no longer varies takes the value that it is given now.
    varying = {b.key.name for b in plan.bindings if b.varies and b.target.sites is None}
    device_values = {k: v for k, v in progress.device_values.items() if k in varying}
    progress = dataclasses.replace(
        progress, best=best, device_values={**fresh.progress.device_values, **device_values}
    )
    changes = differences(
        in_todays_terms(record["choices"], experiment, plan.run_id), choices(plan)
    )
    plan = dataclasses.replace(plan, resumed_at=checkpoint.step, changes=changes)
    return plan, Snapshot(state, progress)


def _read(checkpoint: Checkpoint, plan: Plan, fresh: Snapshot) -> Snapshot:
    """The saved snapshot. The secrets in its loader's state are those of the loader given now."""
    state, progress = checkpoint.read(plan.task, fresh.state, plan.training.mode.optimizers)
    saved = progress.bookmark
    start = fresh.progress.bookmark
    if saved is not None and start is not None:
        bookmark = saved._replace(
            loader_state=tagged_json.with_secrets_of(start.loader_state, saved.loader_state),
            iterator_state=tagged_json.with_secrets_of(start.iterator_state, saved.iterator_state),
        )
        progress = dataclasses.replace(progress, bookmark=bookmark)
    return Snapshot(state, progress)


def load_checkpoint(
    experiment: Experiment, settings: Settings, which: Literal["best", "latest"] | int | None
) -> tuple[Task, Snapshot, int]:
    """The task and the snapshot, without an optimizer, and the run's horizon."""
    assert settings.run_dir is not None
    checkpoint = _chosen(RunDirectory(settings.run_dir), which)
    record = checkpoint.record
    stored = {k: v for k, v in record["identity"].items() if k.startswith("GraphConst ")}
    stored = in_todays_terms(stored, experiment, record["run_id"])
    checkpoint.refuse_changes(stored, graph_constants(experiment, record["run_id"]))

    model_key, key = root_keys(int(record["identity"]["seed"]))
    model, layer_state, placement, _ = obtain_model(experiment, settings, model_key)
    trained = {entry["name"] for entry in record["arrays"]["params"]}
    changing = [i for i, path in enumerate(paths_of(model)) if dotted(path) in trained]
    autocasts = (settings.precision or record["choices"]["precision"]) == "bfloat16"
    task, like = Task.of(experiment, model, layer_state, changing, key, placement, autocasts, None)
    if record["arrays"]["ema"]:
        like = task.average.started(like, placement.put(np.zeros((), jax.numpy.result_type(float))))
    snapshot = checkpoint.read(task, like, None)
    checkpoint.restore_frozen(task, like)
    return task, snapshot, record["total_steps"]


def _chosen(directory: RunDirectory, which: Literal["best", "latest"] | int | None) -> Checkpoint:
    if not directory.contents():
        raise CheckpointError(f"{directory.path} holds no run.")
    directory.run_id()  # Checks the format.
    if which not in ("best", "latest", None):
        if not is_whole_number(which) or which not in directory.steps():
            raise CheckpointError(
                f"which is 'best', 'latest' or a step in {directory.steps()}, not {which!r}."
            )
        return Checkpoint.at(directory, int(which))
    latest = Checkpoint.latest(directory)
    best_step = latest.standing.best_step
    if which == "best" and best_step is None:
        raise SetupError(
            f"The run in {directory.path} has no validation, so no best. Use 'latest'."
        )
    if which == "latest" or best_step in (None, latest.step):
        return latest
    try:
        return Checkpoint.at(directory, best_step)
    except DamageError as error:
        raise DamageError(
            f"The best checkpoint is damaged: {error}. Load another of the steps "
            f"{directory.steps()}."
        ) from None
