"""Starting from a run directory: to train on, or to load for inference."""

import contextlib
import dataclasses
import importlib.util

import jax

from ..._core.errors import SetupError, differences, import_extra, warn
from ..._core.trees import dotted, paths_of
from ..._experiment.describe import graph_constants
from ..._experiment.experiment import Experiment
from ..._experiment.settings import Settings
from ..._loop.evaluation import Evaluator
from ..._progress.snapshot import Progress, Snapshot
from ..._step.optimizers import Optimizers
from ..._step.programs import InferencePrograms
from ..._step.state import TrainState
from ..._step.task import Task
from ..._store import tagged_json
from ..._store.checkpoint import Checkpoint
from ..._store.directory import RunDirectory
from ..._store.migration import UNKNOWN
from ..._store.sealed import DamageError
from .description import array_layout, choices, identity, in_todays_terms
from .model import obtain_model, root_keys
from .plan import Plan, numerics_of, with_average


def open_directory(plan: Plan, fresh: Snapshot) -> tuple[Plan, Snapshot]:
    """Checks that the run may use its directory, and with `resume` continues from it."""
    if plan.directory is None:
        return plan, fresh
    if importlib.util.find_spec("orbax") is None:  # Imported later, off the training thread.
        import_extra("orbax.checkpoint", "checkpoint")
    directory = RunDirectory(plan.directory)
    cluster = plan.placement.cluster
    if cluster.is_alone and jax.process_index() > 0:
        raise SetupError(
            f"Process {jax.process_index()} trains alone, and under jax.distributed Orbax saves "
            "such a run only from process 0. Pass mesh='all' for one run in all processes, or "
            "start separate runs without jax.distributed."
        )
    with contextlib.ExitStack() as stack:
        with cluster.together():
            if cluster.is_leader:
                stack.enter_context(directory.locked())
        with cluster.together():
            run_id = directory.run_id()
            steps = directory.steps()
            if directory.holds_a_run() and not plan.settings["resume"]:
                raise SetupError(
                    f"{directory.path} already holds a run. Pass resume=True to continue it, or "
                    "choose another run_dir."
                )
        if not steps:
            return dataclasses.replace(plan, run_id=run_id or plan.run_id), fresh
        checkpoint = Checkpoint.latest(directory)
        plan, snapshot = _resumed(plan, fresh, checkpoint)
        damaged = [directory.checkpoint(step) for step in steps if step > checkpoint.step]
        with cluster.together():  # So nothing moves while another process reads.
            evaluator = _with_saved_frozen(plan.evaluator, checkpoint)
        if evaluator is plan.evaluator and directory.frozen.exists():
            damaged.append(directory.frozen)
        with cluster.together():
            for folder in damaged if cluster.is_leader else ():
                directory.set_aside(folder)
    return dataclasses.replace(plan, evaluator=evaluator, run_id=run_id or plan.run_id), snapshot


def _resumed(plan: Plan, fresh: Snapshot, checkpoint: Checkpoint) -> tuple[Plan, Snapshot]:
    record = checkpoint.record
    plan = dataclasses.replace(plan, run_id=record["run_id"])  # It salts the secrets' fingerprints.
    _check_same_run(plan, checkpoint)
    state, progress = _read(checkpoint, plan, fresh)
    for i, value in plan.schedules.hyperparameters.items():
        if value is not None and repr(value) != record["hyperparameters"].get(str(i)):
            state.optimizer[i] = fresh.state.optimizer[i]

    best = _best(checkpoint, plan, fresh, Snapshot(state, progress))
    # A field that no longer varies takes the value that it is given now.
    varying = plan.schedules.varying_device_fields
    applied = {name: value for name, value in progress.device_values.items() if name in varying}
    device_values = {**fresh.progress.device_values, **applied}
    progress = dataclasses.replace(progress, best=best, device_values=device_values)

    now = choices(plan)
    before = in_todays_terms(record["choices"], plan.experiment, plan.run_id)
    before |= {name: now[name] for name in now if before.get(name) == UNKNOWN}
    plan = dataclasses.replace(plan, resumed_at=checkpoint.step, changes=differences(before, now))
    return plan, Snapshot(state, progress)


def _check_same_run(plan: Plan, checkpoint: Checkpoint) -> None:
    stored = in_todays_terms(checkpoint.record["identity"], plan.experiment, plan.run_id)
    checkpoint.refuse_changes(stored, identity(plan))
    if checkpoint.standing.best_step is not None:
        before = {"monitor": " ".join(checkpoint.monitor)}
        checkpoint.refuse_changes(before, {"monitor": " ".join(plan.monitor)})
    if checkpoint.step > plan.horizon.total:
        raise SetupError(
            f"{checkpoint.directory.path} is at step {checkpoint.step}, past this run's horizon of "
            f"{plan.horizon.total} steps. Lengthen the run, or read it with sx.load."
        )


def _best(checkpoint: Checkpoint, plan: Plan, fresh: Snapshot, latest: Snapshot) -> Snapshot | None:
    best_step = latest.progress.standing.best_step
    if best_step == checkpoint.step:
        best = latest
    elif best_step in checkpoint.directory.steps():
        try:
            best = _read(Checkpoint.at(checkpoint.directory, best_step), plan, fresh)
        except DamageError as error:
            warn(f"The best checkpoint is damaged: {error}.")
            return None
    else:
        return None
    if plan.placement.has_own_memory:
        return best._replace(state=plan.placement.offloaded(best.state))
    return best


def _read(checkpoint: Checkpoint, plan: Plan, fresh: Snapshot) -> Snapshot:
    """The saved snapshot. The secrets in its loader's state are those of the loader given now."""
    state = _read_state(checkpoint, plan.task, plan.optimizers, fresh.state)
    progress = _read_progress(checkpoint, plan.task)
    saved = progress.bookmark
    start = fresh.progress.bookmark
    if saved is not None and start is not None:
        bookmark = saved._replace(
            loader_state=tagged_json.with_secrets_of(start.loader_state, saved.loader_state),
            iterator_state=tagged_json.with_secrets_of(start.iterator_state, saved.iterator_state),
        )
        progress = dataclasses.replace(progress, bookmark=bookmark)
    return Snapshot(state, progress)


def _read_state(
    checkpoint: Checkpoint, task: Task, optimizers: Optimizers | None, like: TrainState
) -> TrainState:
    state = checkpoint.read_state(array_layout(task, optimizers), like)
    if state.ema and not state.ema_weight:
        # In format 1 the average had its full weight from the start, and no layer state.
        return with_average(task, state, weight=1)._replace(ema=state.ema)
    return state


def _read_progress(checkpoint: Checkpoint, task: Task) -> Progress:
    progress = checkpoint.read_progress(task.placement)
    values = {k: v for k, v in progress.device_values.items() if k in task.fields.positions}
    return dataclasses.replace(progress, device_values=values)


def _with_saved_frozen(evaluator: Evaluator, checkpoint: Checkpoint) -> Evaluator:
    """The same evaluator, if the saved arrays are damaged and its own are the same."""
    layout = array_layout(evaluator.task, None)
    frozen = checkpoint.read_frozen(layout, evaluator.context.frozen)
    if frozen is None:
        return evaluator
    return dataclasses.replace(evaluator, context=evaluator.context._replace(frozen=frozen))


def load_checkpoint(
    experiment: Experiment, settings: Settings, checkpoint: Checkpoint
) -> tuple[Evaluator, Snapshot]:
    """The saved run without its optimizer."""
    record = checkpoint.record
    stored = {k: v for k, v in record["identity"].items() if k.startswith("GraphConst ")}
    stored = in_todays_terms(stored, experiment, record["run_id"])
    checkpoint.refuse_changes(stored, graph_constants(experiment, record["run_id"]))

    settings = settings.copy()
    settings["seed"] = int(record["identity"]["seed"])
    settings["precision"] = settings["precision"] or record["choices"]["precision"]
    built = obtain_model(experiment, settings)
    trained = {entry["name"] for entry in record["arrays"]["params"]}
    task, context, like = Task.split(
        experiment,
        built.model,
        built.layer_state,
        changing=[i for i, path in enumerate(paths_of(built.model)) if dotted(path) in trained],
        key=root_keys(settings["seed"])[1],
        placement=built.placement,
        numerics=numerics_of(settings),
    )
    if record["arrays"]["ema"]:
        like = with_average(task, like, weight=0)
    snapshot = Snapshot(_read_state(checkpoint, task, None, like), _read_progress(checkpoint, task))
    evaluator = Evaluator(task, context, InferencePrograms(task, None))
    return _with_saved_frozen(evaluator, checkpoint), snapshot
