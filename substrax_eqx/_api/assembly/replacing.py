"""`Run.replace`: a new plan for a run that stays where it is."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping

from ..._core.equality import same_value
from ..._core.errors import SetupError, differences
from ..._core.names import VALIDATION
from ..._core.placement import Placement
from ..._data.array_loader import ArrayLoader
from ..._experiment.chosen import ChosenSettings, choose_settings
from ..._experiment.describe import graph_constants
from ..._experiment.experiment import Experiment
from ..._experiment.markers import Marker, fields_of
from ..._experiment.settings import SETTINGS
from ..._progress.snapshot import Progress, Snapshot
from .carrying import Carrier, at_prescribed_weights
from .continuing import Past, continued, placed_in_data, with_todays_numbers
from .description import NO_DATA, identity, run_description
from .plan import (
    Plan,
    Rebind,
    RunData,
    check_experiment,
    make_plan,
    trace_hooks,
    unchanged,
)
from .replaced_model import may_shape, model_to_go_on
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
    built, changes = model_to_go_on(source, experiment, chosen, named.get("model"))
    data = _data(source, chosen, built.placement, named)
    before = source.past.description
    placed = functools.partial(
        placed_in_data,
        old=before.data,
        data=data,
        accum=chosen.values["accum"],
        is_new_loader=source.plan is not None and data.source is not source.plan.data.source,
    )
    shift = placed(source.past.snapshot.progress).offset.batches
    plan, fresh = make_plan(experiment, chosen, built, data, _rebind(source, named), shift)
    plan = dataclasses.replace(plan, run_id=before.run_id)
    carrier = Carrier(source, plan, fresh.state, named.get("model") is not None)
    if source.layout.prescribed and not carrier.keeps_optimizer:
        return replaced(at_prescribed_weights(source), experiment, named)
    plan = _traced(plan, source.plan)

    changes += differences(before.identity, identity(plan))
    if type(experiment) is not type(source.evaluator.experiment):
        changes.append(f"the experiment is of another class, {type(experiment).__name__}")
    if not carrier.keeps_optimizer:
        changes.append("the optimizer starts afresh")
    past = Past(before, _carried(carrier, placed))
    doubts_scores = _may_score_otherwise(source, plan, named)
    plan, snapshot = continued(past, plan, fresh, changes, doubts_scores=doubts_scores)
    changes = _changed_values(before.settings, run_description(plan).settings, experiment)
    plan = dataclasses.replace(plan, changes=[*plan.changes, *changes])
    return _in_directory(plan, source), snapshot


def _rebind(source: Source, named: Mapping[str, object]) -> Rebind:
    """A sweep's member keeps its values, unless it is given an optimizer or schedules."""
    if source.plan is None or named.keys() & set(_OBJECTS_TO_GIVE_AGAIN):
        return unchanged
    return source.plan.rebind


def _carried(carrier: Carrier, placed: Callable[[Progress], Progress]) -> Snapshot:
    """The run's snapshot and its best, in the terms of the new plan."""
    latest = carrier.source.past.snapshot
    standing = latest.progress.standing
    best = latest if standing.best_step == latest.progress.step else latest.progress.best
    if not carrier.keeps_best:
        best = None
        standing = standing.restarted(since=latest.progress.step + 1)
    elif best is not None:
        state = with_todays_numbers(carrier.carried(best.state), {}, carrier.plan, carrier.fresh)
        best = Snapshot(state, dataclasses.replace(placed(best.progress), best=None))
    state = carrier.plan.placement.restored(carrier.carried(latest.state), carrier.fresh)
    progress = placed(latest.progress)
    return Snapshot(
        state, dataclasses.replace(progress, best=best, standing=standing, stop_reason=None)
    )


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
        is_same_code = not may_shape(source.evaluator.experiment, plan.experiment)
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
