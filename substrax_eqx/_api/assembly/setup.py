"""The three ways to come to a plan: for training, for a short trial, and from shapes alone."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from ..._core.errors import SetupError
from ..._core.names import TRAINING
from ..._core.placement import Placement
from ..._experiment.chosen import ChosenSettings, choose_settings
from ..._experiment.experiment import Experiment
from ..._experiment.settings import SETTINGS
from ..._progress.snapshot import Snapshot
from ..._schedules.bindings import Binder, Binding
from ..._step.records import UNTRACED
from ..._store.directory import RunDirectory
from .model import model_types, obtain_model
from .plan import (
    Plan,
    Rebind,
    RunData,
    check_experiment,
    directory_of,
    make_plan,
    trace_hooks,
    unchanged,
)
from .resume import inspecting, plan_resume


def plan_training(
    experiment: Experiment, loader: object, keywords: Mapping[str, object]
) -> tuple[Plan, Snapshot]:
    """A checked plan, and the snapshot at step 0 or where the run resumes."""
    check_experiment(experiment)
    chosen = choose_settings(experiment, keywords)
    open_data = functools.partial(RunData.opened, loader, chosen.values)
    return plan_in_directory(experiment, chosen, open_data, unchanged, traced)


def plan_in_directory(
    experiment: Experiment,
    chosen: ChosenSettings,
    open_data: Callable[[Placement], RunData],
    rebind: Rebind,
    finish: Callable[[Plan], Plan],
) -> tuple[Plan, Snapshot]:
    """The same from parts. `finish` checks the plan, before any new directory is made."""
    built = obtain_model(experiment, chosen.values)
    data = open_data(built.placement)
    path = directory_of(chosen.values)
    may_resume = chosen.values["resume"]
    cluster = built.placement.cluster
    if path is not None and may_resume and cluster.any(bool(RunDirectory(path).steps())):
        built = built.as_types()  # Its arrays make room for the saved ones.
        with inspecting(path, cluster, may_resume=True) as found:
            assert found.checkpoint is not None
            plan, start = plan_resume(experiment, chosen, built, data, found.checkpoint, rebind)
        return finish(plan), start
    plan, start = make_plan(experiment, chosen, built, data, rebind)
    plan = finish(plan)
    with inspecting(path, cluster, may_resume=may_resume) as found:
        return dataclasses.replace(plan, run_id=found.run_id or plan.run_id), start


def traced(plan: Plan) -> Plan:
    """The plan of a new run, once its hooks have been traced and found fit."""
    trace_hooks(plan)
    has_use = plan.data.validation is not None or plan.monitor.series.startswith(TRAINING)
    if plan.settings["val_every"] and not has_use:
        records = plan.training.records_of(plan.data.source.first)
        if records is not UNTRACED and not records.layout.metrics:
            raise SetupError(
                "val_every needs val=, which is not given. To go by the training loss, pass "
                "monitor='train/loss'."
            )
    return plan


def plan_trial(
    experiment: Experiment,
    loader: object,
    keywords: Mapping[str, object],
    steps: int,
    rebind: Rebind = unchanged,
) -> tuple[Plan, Snapshot]:
    """A short run that keeps the settings which shape a step, and validates and saves nothing."""

    def without_plateaus(bindings: list[Binding], binder: Binder) -> list[Binding]:
        return rebind([dataclasses.replace(binding, plateau=None) for binding in bindings], binder)

    check_experiment(experiment)
    shaping = [name for name, setting in SETTINGS.items() if setting.shapes_step]
    chosen = choose_settings(experiment, keywords, only=shaping)
    chosen = chosen.overridden(max_steps=steps, progress=False)
    built = obtain_model(experiment, chosen.values)
    data = RunData.opened(loader, chosen.values, built.placement)
    plan, start = make_plan(experiment, chosen, built, data, without_plateaus)
    return traced(plan), start


def plan_from_shapes(
    experiment: Experiment, loader: object, keywords: Mapping[str, object]
) -> Plan:
    """The plan and the programs that training would have, without allocating a parameter."""
    check_experiment(experiment)
    chosen = choose_settings(experiment, keywords)
    built = model_types(experiment, chosen.values)
    data = RunData.opened(loader, chosen.values, built.placement)
    plan, _ = make_plan(experiment, chosen, built, data)
    return traced(plan)
