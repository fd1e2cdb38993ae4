"""Reading a checkpoint as the function that was saved, or refusing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.errors import differences, warn
from ..._core.trees import dotted, paths_of
from ..._experiment.chosen import ChosenSettings, check_settings
from ..._experiment.describe import graph_constants
from ..._experiment.experiment import Experiment
from ..._experiment.parts import changed_parts
from ..._loop.evaluation import Evaluator
from ..._progress.snapshot import Progress, Snapshot
from ..._step.programs import InferencePrograms
from ..._step.state import TrainState
from ..._step.task import Task
from ..._store.checkpoint import Checkpoint
from ..._store.description import ArrayLayout
from ..._store.sealed import DamageError
from .continuing import Past
from .description import array_layout, in_todays_terms, parts
from .model import obtain_model, root_keys
from .plan import check_experiment, numerics_of, with_average
from .resume import read_frozen, read_state, refuse_other_run
from .saved_fields import with_saved_fields


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What a run from `load` holds in place of a plan, so that it can be saved or go on.

    Attributes:
        past: The run as it was saved. Its optimizer and its best are in host memory.
        layout: The names of those arrays.
        chosen: The settings that it was loaded with.
        changes: The fields that were given otherwise than they were saved.
    """

    past: Past
    layout: ArrayLayout
    chosen: ChosenSettings
    changes: Sequence[str]


def load_checkpoint(
    given: Experiment | type[Experiment], checkpoint: Checkpoint, keywords: Mapping[str, Any]
) -> tuple[Evaluator, Snapshot, Loaded]:
    """The means to evaluate the saved run, its snapshot for that, and all the rest of it."""
    before = checkpoint.description
    experiment, changed = with_saved_fields(given, checkpoint)
    check_experiment(experiment)
    keywords = {**keywords, "seed": int(before.identity["seed"])}
    keywords["precision"] = keywords["precision"] or before.choices["precision"]
    chosen = check_settings(keywords)

    types = obtain_model(experiment, chosen.values).as_types()
    trained = set(checkpoint.names("params"))
    task, context, like = Task.split(
        experiment,
        types.model,
        types.layer_state,
        changing=[i for i, path in enumerate(paths_of(types.model)) if dotted(path) in trained],
        key=root_keys(chosen.values["seed"])[1],
        placement=types.placement,
        numerics=numerics_of(chosen.values),
    )
    if checkpoint.names("ema"):
        like = with_average(task, like, weight=0)
    layout = array_layout(task, None)
    problems = checkpoint.other_arrays(layout, like)
    problems = problems or changed_parts(checkpoint.record["parts"], parts(task))
    if problems:
        stored = {k: v for k, v in before.identity.items() if k.startswith("GraphConst ")}
        stored = in_todays_terms(stored, experiment, before.run_id)
        causes = differences(stored, graph_constants(experiment, before.run_id))
        refuse_other_run(
            checkpoint, causes + problems, "Give the experiment or model= that it had."
        )

    state = read_state(checkpoint, task, layout, like)
    frozen, _ = read_frozen(checkpoint, task, experiment, chosen)
    progress = _progress_of(checkpoint, task, changed)
    whole = state._replace(optimizer=checkpoint.read_section("optimizer", task.placement))
    if checkpoint.names("prescribed"):
        weights = checkpoint.read_section("prescribed", task.placement, like.params)
        state = state._replace(params=weights)
    # Only the checkpoint itself could tell the weights that an earlier best is evaluated at.
    best = None if checkpoint.names("prescribed") else _best(checkpoint, task, like)
    past = Snapshot(whole, dataclasses.replace(progress, best=best))
    loaded = Loaded(
        past=Past(before, past),
        layout=dataclasses.replace(
            layout,
            optimizer=checkpoint.names("optimizer"),
            prescribed=(lambda _: state.params) if checkpoint.names("prescribed") else None,
        ),
        chosen=chosen,
        changes=list(changed.values()),
    )
    evaluator = Evaluator(task, context._replace(frozen=frozen), InferencePrograms(task, None))
    return evaluator, Snapshot(state, progress), loaded


def _progress_of(checkpoint: Checkpoint, task: Task, changed: Mapping[str, str]) -> Progress:
    """A scheduled field has its last value, unless another is given."""
    progress = checkpoint.read_progress(task.placement)
    kept = task.fields.positions.keys() - changed.keys()
    values = {name: value for name, value in progress.device_values.items() if name in kept}
    return dataclasses.replace(progress, device_values=values)


def _best(checkpoint: Checkpoint, task: Task, like: TrainState) -> Snapshot | None:
    """An earlier best, which a run that goes on from here must still beat."""
    step = checkpoint.standing.best_step
    if step == checkpoint.step or step not in checkpoint.directory.steps():
        return None
    layout = array_layout(task, None)
    try:
        best = Checkpoint.at(checkpoint.directory, step)
        has_other_optimizer = best.names("optimizer") != checkpoint.names("optimizer")
        if has_other_optimizer or best.other_arrays(layout, like):
            return None
        state = read_state(best, task, layout, like, on_host=task.placement.cluster.is_alone)
        state = state._replace(optimizer=best.read_section("optimizer", task.placement))
    except DamageError as error:
        warn(f"The best checkpoint is damaged: {error}.")
        return None
    return Snapshot(state, _progress_of(best, task, {}))
