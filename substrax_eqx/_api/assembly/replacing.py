"""`Run.replace`: a new plan for a run that stays where it is."""

import dataclasses
import uuid
from collections.abc import Mapping

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..._core.equality import same_value
from ..._core.errors import SetupError, differences
from ..._core.names import VALIDATION
from ..._core.placement import Placement
from ..._core.trees import dotted, leaves_of, paths_of
from ..._data.array_loader import ArrayLoader
from ..._experiment.chosen import ChosenSettings, choose_settings
from ..._experiment.describe import graph_constants
from ..._experiment.experiment import Experiment
from ..._experiment.markers import Marker, fields_of
from ..._experiment.parts import changed_parts, parts_of
from ..._experiment.results import State
from ..._experiment.settings import SETTINGS
from ..._progress.snapshot import Snapshot
from ..._step.state import TrainState
from ..._store.description import ArrayLayout
from .continuing import Past, continued, placed_in_data, refuse_changes, with_todays_numbers
from .description import NO_DATA, array_layout, identity, run_description
from .model import BuiltModel, obtain_model, placed_model
from .plan import (
    Plan,
    RunData,
    check_experiment,
    make_plan,
    trace_hooks,
    unchanged,
    with_average,
)
from .resume import inspecting
from .sharing import with_programs_of
from .source import Source

_HORIZON = ("max_steps", "max_epochs")
_OBJECTS_TO_GIVE_AGAIN = ("optimizer", "schedules")
# The report has other words for a change of these, or no need of any.
_NOT_LISTED = (*_HORIZON, "accum", "precision", "ema", "resume")


def replaced(
    source: Source, experiment: Experiment, named: Mapping[str, object]
) -> tuple[Plan, Snapshot]:
    """The plan and the snapshot of `source`, with what is `named`: settings, and `loader`.

    Raises:
        SetupError: For a change that a run cannot go on under. Nothing has then been written.
    """
    check_experiment(experiment)
    chosen = _settings(source, experiment, {k: v for k, v in named.items() if k != "loader"})
    before, (state, progress) = source.past
    has_new_weights = named.get("model") is not None
    built, changes = _model(source, experiment, chosen, named.get("model"))
    data = _data(source, chosen, built.placement, named)
    accum = chosen.values["accum"]
    is_new_loader = source.plan is not None and data.source is not source.plan.data.source
    progress = placed_in_data(progress, before.data, data, accum, is_new_loader=is_new_loader)

    keeps_rebind = source.plan is not None and not named.keys() & set(_OBJECTS_TO_GIVE_AGAIN)
    rebind = source.plan.rebind if source.plan and keeps_rebind else unchanged
    plan, fresh = make_plan(experiment, chosen, built, data, rebind, progress.offset.batches)
    plan = dataclasses.replace(plan, run_id=before.run_id)
    plan = _traced(plan, source.plan)

    changes += differences(before.identity, identity(plan))
    if type(experiment) is not type(source.evaluator.experiment):
        changes.append(f"the experiment is of another class, {type(experiment).__name__}")
    keeps_optimizer = _has_same_optimizer(source, plan, fresh.state, has_new_weights)
    if not keeps_optimizer:
        changes.append("the optimizer starts afresh")
    if not keeps_optimizer or has_new_weights:
        # The numbers in a fresh optimizer are today's already.
        hyperparameters = before.hyperparameters if keeps_optimizer else {}
        before = dataclasses.replace(before, hyperparameters=hyperparameters)

    has_same_leaves = source.layout.model[: len(state.params)] == _trained_names(plan)
    keeps_weights = has_same_leaves and not has_new_weights
    carried = _Carrier(
        plan, fresh.state, keeps_optimizer, keeps_weights, source.evaluator.task.placement
    )
    best = source.past.snapshot if progress.standing.best_step == progress.step else progress.best
    if not keeps_weights:
        progress = dataclasses.replace(
            progress, best=None, standing=progress.standing.restarted(progress.step + 1)
        )
    elif best is not None:
        own = placed_in_data(best.progress, before.data, data, accum, is_new_loader=is_new_loader)
        arrays = with_todays_numbers(carried.state(best.state), {}, plan, fresh.state)
        best = Snapshot(arrays, dataclasses.replace(own, best=None))
        progress = dataclasses.replace(progress, best=best)
    state = plan.placement.restored(carried.state(state), fresh.state)
    progress = dataclasses.replace(progress, stop_reason=None)
    past = Past(before, Snapshot(state, progress))
    doubts_scores = _may_score_otherwise(source, plan, named)
    plan, snapshot = continued(past, plan, fresh, changes, doubts_scores=doubts_scores)
    changes = _changed_values(before.settings, run_description(plan).settings, experiment)
    plan = dataclasses.replace(plan, changes=[*plan.changes, *changes])
    return _in_directory(plan, source), snapshot


def _settings(
    source: Source, experiment: Experiment, named: Mapping[str, object]
) -> ChosenSettings:
    """What is named, and the run's own settings where they still have a use."""
    if named.get("resume"):
        raise SetupError("replace goes on from this run, so it takes no resume=. Use sx.train.")
    inherited = {**source.settings, "resume": False}
    if any(named.get(name) is not None for name in _HORIZON):
        inherited |= dict.fromkeys(_HORIZON)
    if source.plan is None:
        for name in _OBJECTS_TO_GIVE_AGAIN:
            if name in source.past.description.keywords and name not in named:
                raise SetupError(
                    f"This run may depend on its {name}=, which no checkpoint holds. Pass it to "
                    f"replace again, or pass {name}=None to use the experiment's."
                )
    keywords = {**inherited, **named}
    chosen = choose_settings(experiment, keywords, droppable=SETTINGS.keys() - named.keys())
    if str(chosen.values["seed"]) != source.past.description.identity["seed"]:
        raise SetupError(
            f"seed was {source.past.description.identity['seed']}, and a run keeps its seed. For "
            "another, start a run with model=run.model."
        )
    return chosen


def _model(
    source: Source, experiment: Experiment, chosen: ChosenSettings, given: PyTree
) -> tuple[BuiltModel, list[str]]:
    """The model to go on with, and what has changed in it."""
    task = source.evaluator.task
    state = source.past.snapshot.state
    old = task.model.fill([*state.params, *source.evaluator.context.frozen])
    layer_state = task.layer_state.fill(state.layer_state)
    model = old
    changes = []
    if given is not None:
        is_pair = type(given) in (tuple, list) and _paths(given) != _paths(old)
        model, layer_state = given if is_pair and len(given) == 2 else (given, layer_state)
        if isinstance(layer_state, State):
            layer_state = layer_state.tree
        changes.append("the model's weights are those given")
    elif "model" not in source.past.description.keywords and _may_shape(
        task.experiment, experiment
    ):
        model = obtain_model(experiment, chosen.values).model

    if model is not old:
        problems = differences(_array_types(old), _array_types(model))
        refuse_changes("The model must keep its arrays' shapes", problems, "Start a new run.")
        changes += changed_parts(parts_of(old, "model"), parts_of(model, "model"))
    if model is not old and given is None:  # Its parts are new, and its weights the run's.
        arrays = iter(filter(eqx.is_array, jax.tree.leaves(old)))
        model = jax.tree.map(lambda leaf: next(arrays) if eqx.is_array(leaf) else leaf, model)
    if task.placement.mesh is not None and not _has_same_devices(source, chosen):
        arrays, rest = eqx.partition((model, layer_state), eqx.is_array)
        model, layer_state = eqx.combine(task.placement.offloaded(arrays), rest)
    return placed_model(model, layer_state, chosen.values), changes


def _has_same_devices(source: Source, chosen: ChosenSettings) -> bool:
    own = source.settings
    return (own.get("mesh"), own.get("fsdp", False)) == (chosen.get("mesh"), chosen.get("fsdp"))


def _paths(tree: PyTree) -> list[str]:
    return list(map(dotted, paths_of(tree)))


def _array_types(model: PyTree) -> dict[str, str]:
    pairs = zip(_paths(model), leaves_of(model), strict=True)
    return {
        path: f"{jax.dtypes.canonicalize_dtype(leaf.dtype, True)}{list(leaf.shape)}"
        for path, leaf in pairs
        if eqx.is_array(leaf)
    }


def _may_shape(old: Experiment, new: Experiment) -> bool:
    """Whether `build_model` may give other parts. Device values and settings are taken not to."""
    if type(old) is not type(new):
        return True
    fields = fields_of(type(new))
    names = [n for n in fields if fields[n].marker is not Marker.DEVICE and n not in SETTINGS]
    return not all(same_value(vars(old)[name], vars(new)[name]) for name in names)


def _data(
    source: Source, chosen: ChosenSettings, placement: Placement, named: Mapping[str, object]
) -> RunData:
    """The run's own loaders stay open, and so keep their place."""
    if source.plan is None:
        if "loader" not in named and source.past.description.choices["the data"] != NO_DATA:
            raise SetupError("A loaded run has no loader. Pass one: run.replace(loader=...).")
        return RunData.opened(named.get("loader"), chosen.values, placement)
    own = source.plan.data
    loader = named.get("loader", own.loader)
    if placement != source.plan.placement:
        return RunData.opened(loader, chosen.values, placement)
    # A list or an array that is named again may have been filled anew.
    is_refilled = "loader" in named and isinstance(loader, list | ArrayLoader)
    return RunData.opened(
        loader,
        chosen.values,
        placement,
        source=own.source if loader is own.loader and not is_refilled else None,
        validation=None if "val" in named else own.validation,
    )


def _may_score_otherwise(source: Source, plan: Plan, named: Mapping[str, object]) -> bool:
    """Whether the monitored value may mean something else, in a way that no description shows."""
    if plan.monitor.series.startswith(VALIDATION):
        is_same_code = not _may_shape(source.evaluator.experiment, plan.experiment)
        return source.plan is None or "val" in named or not is_same_code
    return source.plan is not None and plan.data.source is not source.plan.data.source


def _traced(plan: Plan, old: Plan | None) -> Plan:
    """With the old plan's programs where they fit, so that nothing is traced."""
    if old is not None and type(old.experiment) is type(plan.experiment):
        constants = graph_constants(old.experiment).keys()
        names = [name.removeprefix("GraphConst ") for name in constants]
        is_alike = all(same_value(vars(old.experiment)[n], vars(plan.experiment)[n]) for n in names)
        if is_alike:
            plan = with_programs_of(plan, old)
    trace_hooks(plan)
    return plan


def _changed_values(
    before: Mapping[str, object], now: Mapping[str, object], experiment: Experiment
) -> list[str]:
    """Of the Host fields and the plain settings."""
    fields = fields_of(type(experiment))
    names = [
        name
        for name in now
        if name in before and name not in _NOT_LISTED
        if name not in fields or fields[name].marker is Marker.HOST
    ]
    return differences(*({name: str(values[name]) for name in names} for values in (before, now)))


def _trained_names(plan: Plan) -> list[str]:
    return plan.task.model.names[: len(plan.training.carry_types.state.params)]


def _has_same_optimizer(
    source: Source, plan: Plan, fresh: TrainState, has_new_weights: bool
) -> bool:
    """One that averages the weights itself cannot go on from others."""
    if has_new_weights and plan.optimizers.prescribe_weights:
        return False

    def kinds(described: Mapping[str, str]) -> dict[str, str]:
        return {k: v for k, v in described.items() if k.startswith(("the rule", "the optimizer"))}

    def types(layout: ArrayLayout, state: TrainState) -> list[object]:
        named = layout.sections(state)["optimizer"]
        return [(name, array.shape, array.dtype) for name, array in named]

    old = types(source.layout, source.past.snapshot.state)
    new = types(array_layout(plan.task, plan.optimizers), fresh)
    return old == new and kinds(source.past.description.identity) == kinds(identity(plan))


@dataclasses.dataclass(frozen=True)
class _Carrier:
    """Brings a state of the old run into the structure of the new one, whose step 0 is `fresh`."""

    plan: Plan
    fresh: TrainState
    keeps_optimizer: bool
    keeps_weights: bool
    old_placement: Placement

    def state(self, old: TrainState) -> TrainState:
        state = self._restructured(old)
        placement = self.plan.placement
        if placement == self.old_placement:
            return state
        return jax.tree.map(lambda x, like: placement.put(x, like.sharding), state, self.fresh)

    def _restructured(self, old: TrainState) -> TrainState:
        state = old if self.keeps_weights else self.fresh
        state = state._replace(optimizer=(old if self.keeps_optimizer else self.fresh).optimizer)
        if not self.fresh.ema_weight:
            return state._replace(ema=[], ema_layer_state=[], ema_weight=[])
        if not state.ema_weight:
            return with_average(self.plan.task, state, weight=0)
        return state


def _in_directory(plan: Plan, source: Source) -> Plan:
    """A new directory makes it a branch, which is a run of its own."""
    own = source.plan.directory if source.plan else None
    if plan.directory is not None and own is not None and plan.directory.resolve() == own.resolve():
        return plan
    if plan.directory is None and own is None and source.plan is not None:
        return plan
    with inspecting(plan.directory, plan.placement.cluster, may_resume=True, is_copy=True) as found:
        is_its_own = source.plan is None and found.run_id == plan.run_id
    if is_its_own:  # A loaded run goes on in the directory that it came from, as a resume does.
        latest = found.checkpoint.step if found.checkpoint else 0
        if latest <= source.past.snapshot.progress.step:
            return plan
    if found.run_id or found.checkpoint:
        raise SetupError(f"{plan.directory} already holds a run. Choose another run_dir.")
    return dataclasses.replace(plan, run_id=uuid.uuid4().hex)
