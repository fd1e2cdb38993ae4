"""The three ways to come to a plan: for training, for a short trial, and from shapes alone."""

import dataclasses
from collections.abc import Mapping

from ..._experiment.chosen import choose_settings
from ..._experiment.experiment import Experiment
from ..._experiment.settings import SETTINGS
from ..._progress.snapshot import Snapshot
from ..._schedules.bindings import Binder, Binding
from .model import model_types, obtain_model
from .plan import Plan, Rebind, RunData, check_experiment, make_plan, trace_hooks
from .resume import open_directory


def plan_training(
    experiment: Experiment, loader: object, keywords: Mapping[str, object]
) -> tuple[Plan, Snapshot]:
    """A checked plan, and the snapshot at step 0 or where the run resumes."""
    check_experiment(experiment)
    chosen = choose_settings(experiment, keywords)
    built = obtain_model(experiment, chosen.values)
    data = RunData.opened(loader, chosen.values, built.placement)
    plan, start = make_plan(experiment, chosen, built, data)
    trace_hooks(plan)
    return open_directory(plan, start)


def plan_trial(
    experiment: Experiment,
    loader: object,
    keywords: Mapping[str, object],
    steps: int,
    rebind: Rebind = lambda bindings, binder: bindings,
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
    trace_hooks(plan)
    return plan, start


def plan_from_shapes(
    experiment: Experiment, loader: object, keywords: Mapping[str, object]
) -> Plan:
    """The plan and the programs that training would have, without allocating a parameter."""
    check_experiment(experiment)
    chosen = choose_settings(experiment, keywords)
    built = model_types(experiment, chosen.values)
    data = RunData.opened(loader, chosen.values, built.placement)
    plan, _ = make_plan(experiment, chosen, built, data)
    trace_hooks(plan)
    return plan
