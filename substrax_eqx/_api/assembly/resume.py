"""Starting in a run directory: afresh, or with `resume` from its latest checkpoint."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from ..._core.cluster import Cluster
from ..._core.errors import SetupError, differences, import_extra, warn
from ..._core.names import VALIDATION
from ..._experiment.chosen import ChosenSettings
from ..._experiment.experiment import Experiment
from ..._experiment.parts import changed_parts
from ..._progress.snapshot import Progress, Snapshot
from ..._step.state import TrainState
from ..._step.task import Task
from ..._store.checkpoint import Checkpoint
from ..._store.description import ArrayLayout
from ..._store.directory import RunDirectory
from ..._store.sealed import DamageError
from .continuing import Past, continued, placed_in_data, refuse_changes
from .description import array_layout, identity, in_todays_terms, parts
from .model import BuiltModel, obtain_model
from .plan import Plan, Rebind, RunData, make_plan, with_average

_ADVICE = "Undo the change, or choose another run_dir."


class Found(NamedTuple):
    """What a run finds in its directory."""

    run_id: str | None = None
    checkpoint: Checkpoint | None = None


@contextlib.contextmanager
def inspecting(
    path: Path | None, cluster: Cluster, *, may_resume: bool, is_copy: bool = False
) -> Iterator[Found]:
    """Checks that a run may use this directory, and holds its lock meanwhile.

    `is_copy` is for a branch or a `save`, to which an unfinished one of those counts as nothing.
    """
    if path is None:
        yield Found()
        return
    if importlib.util.find_spec("orbax") is None:  # Imported later, off the training thread.
        import_extra("orbax.checkpoint", "checkpoint")
    if cluster.is_alone and jax.process_index() > 0:
        raise SetupError(
            f"Process {jax.process_index()} trains alone, and under jax.distributed Orbax saves "
            "such a run only from process 0. Pass mesh='all' for one run in all processes, or "
            "start separate runs without jax.distributed."
        )
    directory = RunDirectory(path)
    with contextlib.ExitStack() as stack:
        with cluster.together():
            if cluster.is_leader:
                stack.enter_context(directory.locked())
        with cluster.together():
            run_id = directory.run_id()
            has_checkpoints = bool(directory.steps())
            if directory.is_unfinished_copy():
                if not is_copy:
                    raise SetupError(
                        f"{directory.path} holds a branch or a save that was cut short before its "
                        "first checkpoint. Branch or save to it again, or choose another run_dir."
                    )
                run_id = None
                has_checkpoints = False
            elif directory.holds_a_run() and not may_resume:
                raise SetupError(
                    f"{directory.path} already holds a run. Pass resume=True to continue it, or "
                    "choose another run_dir."
                )
        yield Found(run_id, Checkpoint.latest(directory) if has_checkpoints else None)


def plan_resume(
    experiment: Experiment,
    chosen: ChosenSettings,
    types: BuiltModel,
    data: RunData,
    checkpoint: Checkpoint,
    rebind: Rebind,
) -> tuple[Plan, Snapshot]:
    """Plans from the model's types, so the state that is read is the only one on the device."""
    before = checkpoint.description
    progress = _progress_of(checkpoint, data, chosen, types)
    try:
        plan, fresh = make_plan(experiment, chosen, types, data, rebind, progress.offset.batches)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        # The optimizer's `init`, or a group's filter, looks at the weights' values.
        built = obtain_model(experiment, chosen.values)
        plan, fresh = make_plan(experiment, chosen, built, data, rebind, progress.offset.batches)
    plan = dataclasses.replace(plan, run_id=before.run_id)  # It salts the secrets' fingerprints.
    _check_same_run(plan, checkpoint)

    layout = array_layout(plan.task, plan.optimizers)
    state = read_state(checkpoint, plan.task, layout, fresh.state)
    snapshot = Snapshot(state, progress)
    best = _best(checkpoint, plan, layout, fresh.state, snapshot, types)
    snapshot = Snapshot(state, dataclasses.replace(progress, best=best))
    # The hooks' code and a streamed loader's data may have changed unseen, so a best is checked.
    is_measurable = plan.data.validation is not None and plan.monitor.series in progress.history
    is_measurable &= plan.monitor.series.startswith(VALIDATION)
    plan, snapshot = continued(Past(before, snapshot), plan, fresh, doubts_scores=is_measurable)

    cluster = plan.placement.cluster
    directory = checkpoint.directory
    damaged = [directory.checkpoint(step) for step in directory.steps() if step > checkpoint.step]
    with cluster.together():  # So nothing moves while another process reads.
        frozen, is_damaged = read_frozen(checkpoint, plan.task, experiment, chosen)
    if is_damaged and checkpoint.folder_of("frozen").exists():
        damaged.append(checkpoint.folder_of("frozen"))
    context = plan.evaluator.context._replace(frozen=frozen)
    evaluator = dataclasses.replace(plan.evaluator, context=context)
    with cluster.together():
        for folder in damaged if cluster.is_leader else ():
            directory.set_aside(folder)
    return dataclasses.replace(plan, evaluator=evaluator), snapshot


def read_state(
    checkpoint: Checkpoint, task: Task, layout: ArrayLayout, like: TrainState, on_host: bool = False
) -> TrainState:
    """The checkpoint's state, in the structure and the placement of `like`."""
    state = checkpoint.read_state(layout, like, on_host)
    if state.ema and not state.ema_weight:
        # In format 1 the average had its full weight from the start, and no layer state.
        return with_average(task, state, weight=1)._replace(ema=state.ema)
    return state


def read_frozen(
    checkpoint: Checkpoint, task: Task, experiment: Experiment, chosen: ChosenSettings
) -> tuple[list[jax.Array], bool]:
    """The frozen arrays, and whether theirs are damaged, so that the model's own stand in."""
    like = task.context_types.frozen
    try:
        refuse_other_run(checkpoint, checkpoint.other_frozen(array_layout(task, None), like))
        return checkpoint.read_section("frozen", task.placement, like), False
    except DamageError as error:
        problem = f"The frozen weights are damaged: {error}."
    arrays = task.model.take(obtain_model(experiment, chosen.values).model)
    given = arrays[len(arrays) - len(like) :]
    if not checkpoint.had_frozen(given):
        raise DamageError(f"{problem} Pass a model that holds the same.")
    warn(f"{problem} Using the model's, which are the same.")
    return given, True


def refuse_other_run(checkpoint: Checkpoint, changes: Sequence[str], advice: str = _ADVICE) -> None:
    refuse_changes(f"{checkpoint.directory.path} holds a different run", changes, advice)


def _progress_of(
    checkpoint: Checkpoint, data: RunData, chosen: ChosenSettings, types: BuiltModel
) -> Progress:
    progress = checkpoint.read_progress(types.placement)
    return placed_in_data(progress, checkpoint.description.data, data, chosen.values["accum"])


def _check_same_run(plan: Plan, checkpoint: Checkpoint) -> None:
    before = checkpoint.description
    stored = in_todays_terms(before.identity, plan.experiment, plan.run_id)
    changes = differences(stored, identity(plan))
    if checkpoint.standing.best_step is not None and plan.is_monitored:
        monitors = ({"monitor": " ".join(one)} for one in (before.monitor, plan.monitor))
        changes += differences(*monitors)
    refuse_other_run(checkpoint, changes)
    layout = array_layout(plan.task, plan.optimizers)
    state = plan.training.carry_types.state
    refuse_other_run(checkpoint, checkpoint.other_arrays(layout, state))
    now = parts(plan.task)
    refuse_other_run(checkpoint, changed_parts(checkpoint.record["parts"], now))


def _best(
    checkpoint: Checkpoint,
    plan: Plan,
    layout: ArrayLayout,
    like: TrainState,
    latest: Snapshot,
    types: BuiltModel,
) -> Snapshot | None:
    """In host memory, where the device has its own."""
    best_step = latest.progress.standing.best_step
    placement = plan.placement
    if best_step == checkpoint.step:
        if placement.has_own_memory:
            return latest._replace(state=placement.offloaded(latest.state))
        return latest
    if best_step not in checkpoint.directory.steps():
        return None
    try:
        best = Checkpoint.at(checkpoint.directory, best_step)
    except DamageError as error:
        warn(f"The best checkpoint is damaged: {error}.")
        return None
    if best.other_arrays(layout, like):  # It was saved before `replace` changed the optimizer.
        return None
    on_host = placement.has_own_memory and placement.cluster.is_alone
    state = read_state(best, plan.task, layout, like, on_host)
    return Snapshot(state, _progress_of(best, plan.data, plan.chosen, types))
