"""`setup`'s work: from what the user wrote to a plan, and the run's starting point."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arrays import Skeleton, abstract
from ..._core.errors import SetupError, did_you_mean
from ..._core.names import VALIDATION
from ..._core.placement import Placement
from ..._data.array_loader import ArrayLoader
from ..._data.sources import ArraySource, BatchSource, open_source
from ..._data.validation import ValidationSet, open_validation, set_names
from ..._experiment.checks import check_values
from ..._experiment.chosen import ChosenSettings
from ..._experiment.experiment import Experiment
from ..._experiment.hooks import check_hooks
from ..._experiment.settings import Settings
from ..._loop.evaluation import Evaluator
from ..._loop.observers.tallying import check_monitored
from ..._progress.horizon import Horizon
from ..._progress.monitor import Monitor
from ..._progress.snapshot import Progress, Snapshot
from ..._schedules.bindings import Binder, Binding
from ..._schedules.bound import BoundSchedules
from ..._schedules.keys import read_keys
from ..._schedules.resolver import Resolver
from ..._schedules.sites import sites_of
from ..._schedules.targets import Writable
from ..._step.optimizers import Optimizers
from ..._step.programs import InferencePrograms, TrainingPrograms
from ..._step.records import UNTRACED
from ..._step.state import TrainState
from ..._step.task import Numerics, Task
from .model import BuiltModel, root_keys
from .modes import choose_mode
from .optimizer_state import placed_mode
from .ties import Tie, check_ties
from .unused import refuse_near_misses

Rebind: TypeAlias = Callable[[list[Binding], Binder], list[Binding]]
"""Lets a sweep or a trial change a run's bindings, given the means to bind keys of its own."""


def unchanged(bindings: list[Binding], binder: Binder) -> list[Binding]:
    """The `Rebind` of an ordinary run."""
    return bindings


@dataclasses.dataclass(frozen=True)
class RunData:
    """A run's training loader, and its loaders opened."""

    loader: object
    source: BatchSource
    validation: Sequence[ValidationSet] | None

    @classmethod
    def opened(
        cls,
        loader: object,
        settings: Settings,
        placement: Placement,
        *,
        source: BatchSource | None = None,
        validation: Sequence[ValidationSet] | None = None,
    ) -> "RunData":
        """`source` and `validation` are those that are open already."""
        with placement.cluster.together():
            source = source or open_source(loader, settings["seed"], placement)
            if validation is None and settings["val"] is not None:
                validation = open_validation(settings["val"], placement, source.first.form)
        placement.cluster.check_same(_agreed_on(settings, source, loader))
        return cls(loader, source, validation)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All the parts of a run but its snapshot. Each part gets from it only what it uses.

    Attributes:
        chosen: The settings.
        horizon: The run's length.
        data: Its loaders.
        schedules: Its schedules.
        rebind: What a sweep changes in them.
        optimizers: The structure of its optimizers.
        training: The programs of its step.
        evaluator: The programs of evaluation, with the arrays that no step changes.
        directory: `run_dir`, made absolute in case the working directory changes.
        ties: The arrays that the model held at several paths.
        run_id: The same in every process that trains or resumes this run.
        changes: What differs from the run that it goes on from, after a resume or `replace`.
    """

    chosen: ChosenSettings
    horizon: Horizon
    data: RunData
    schedules: BoundSchedules
    rebind: Rebind
    optimizers: Optimizers
    training: TrainingPrograms
    evaluator: Evaluator
    directory: Path | None
    ties: Sequence[Tie]
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    changes: Sequence[str] = ()

    @property
    def settings(self) -> Settings:
        return self.chosen.values

    @property
    def task(self) -> Task:
        return self.evaluator.task

    @property
    def experiment(self) -> Experiment:
        return self.task.experiment

    @property
    def placement(self) -> Placement:
        return self.task.placement

    @property
    def monitor(self) -> Monitor:
        return Monitor.of(self.settings["monitor"], set_names(self.settings["val"]))

    @property
    def is_monitored(self) -> bool:
        return self.data.validation is not None or self.settings["monitor"] is not None

    @property
    def may_monitor_a_callback(self) -> bool:
        """Whether it remains to be seen if a callback gives the value of `monitor`."""
        is_chosen = self.settings["monitor"] is not None
        return is_chosen and bool(self.settings["callbacks"]) and self.monitor.may_be_a_callbacks

    @property
    def buffers(self) -> Sequence[str]:
        """The paths of the parameters that the loss on the first batch gives no gradient."""
        return self.training.records_of(self.data.source.first).buffers

    def check_validation_names(self, names: Collection[str]) -> None:
        """Refuses a validation that gives nothing, or not the value that the run depends on."""
        if not names:
            raise SetupError("val= has nothing to measure. Define loss() or metrics().")
        settings = self.settings
        is_needed = settings["monitor"] or settings["patience"] or self.schedules.on_plateau
        series = self.monitor.series
        is_left_to_others = self.may_monitor_a_callback or not series.startswith(VALIDATION)
        if is_needed and not is_left_to_others and series.removeprefix(VALIDATION) not in names:
            raise SetupError(
                f"monitor is {self.monitor.name!r}, but validation gives {', '.join(names)}."
                + did_you_mean(self.monitor.name, names)
            )


def check_experiment(experiment: object) -> None:
    """Raises `SetupError` unless this is an experiment with fit values and hooks."""
    if not isinstance(experiment, Experiment):
        fix = ""
        if isinstance(experiment, type) and issubclass(experiment, Experiment):
            fix = f" Write {experiment.__name__}()."
        raise SetupError(f"Expected an instance of sx.Experiment, not {experiment!r:.80}.{fix}")
    check_values(experiment)  # Again, since `eqx.tree_at` skips the checks.
    check_hooks(experiment)


def directory_of(settings: Settings) -> Path | None:
    run_dir = settings["run_dir"]
    return None if run_dir is None else Path(run_dir).expanduser().absolute()


def numerics_of(settings: Settings) -> Numerics:
    return Numerics(
        autocasts=settings["precision"] == "bfloat16",
        cpu_rewrites=settings["cpu_rewrites"],
        compiler_options=settings["compiler_options"] or {},
    )


def make_plan(
    experiment: Experiment,
    chosen: ChosenSettings,
    built: BuiltModel,
    data: RunData,
    rebind: Rebind = unchanged,
    shift: int = 0,
) -> tuple[Plan, Snapshot]:
    """Resolves everything, and traces no hook yet.

    For a model of mere types, the snapshot's state is of types too, and nothing large is allocated.
    `shift` is that of `Horizon`.
    """
    settings = chosen.values
    horizon = Horizon.of(
        max_epochs=settings["max_epochs"],
        max_steps=settings["max_steps"],
        accum=settings["accum"],
        batches=data.source.length,
        shift=shift,
    )
    entries = settings["schedules"]
    keys = read_keys(experiment.schedules() if entries is None else entries)
    mode = placed_mode(functools.partial(choose_mode, experiment, settings, keys=keys), built)
    skeleton, optimizer_leaves = Skeleton.of(mode.optimizers)
    optimizers = Optimizers(skeleton, mode.places)
    task, context, state = Task.split(
        experiment,
        built.model,
        built.layer_state,
        changing=mode.changing,
        key=root_keys(settings["seed"])[1],
        placement=built.placement,
        numerics=numerics_of(settings),
    )

    sites = sites_of(mode.optimizers)
    inputs = Writable(task.fields, abstract(optimizer_leaves))
    binder = Binder(Resolver(type(experiment), sites), inputs, horizon.total)
    schedules = BoundSchedules(rebind(binder.bind(keys), binder), sites, inputs, settings["ema"])
    if schedules.on_plateau and data.validation is None and settings["monitor"] is None:
        key = schedules.on_plateau[0].key
        raise SetupError(f"on_plateau, in '{key}', needs val= or a monitor such as 'train/loss'.")
    for position, value in schedules.optimizer_constants.items():
        optimizer_leaves[position] = task.placement.put_like(value, optimizer_leaves[position])
    state = state._replace(optimizer=optimizer_leaves)
    if schedules.keeps_average:
        state = with_average(task, state, weight=0)

    rule = mode.rule(task, optimizers)
    plan = Plan(
        chosen=chosen,
        horizon=horizon,
        data=data,
        schedules=schedules,
        rebind=rebind,
        optimizers=rule.optimizers,
        training=TrainingPrograms(
            rule, state, slots=schedules.slots, rows=schedules.rows, accum=settings["accum"]
        ),
        evaluator=Evaluator(task, context, InferencePrograms(task, optimizers)),
        directory=directory_of(settings),
        ties=built.ties,
    )
    progress = Progress(device_values=schedules.device_constants, bookmark=data.source.start)
    return plan, Snapshot(state, progress)


def with_average(task: Task, state: TrainState, weight: float) -> TrainState:
    """The state with a moving average that starts from its present arrays."""
    return task.average.started(
        state, task.placement.put(np.asarray(weight, jnp.result_type(float)))
    )


def trace_hooks(plan: Plan) -> None:
    """Traces the hooks on the first batches, which finds their mistakes before any compile."""
    state = plan.training.carry_types.state
    trained = set(plan.task.model.names[: len(state.params)]) - set(plan.buffers)
    if plan.training.rule.trains_all_params:
        check_ties(plan.ties, trained)
    records = plan.training.records_of(plan.data.source.first)
    if records is not UNTRACED:
        check_monitored(plan.monitor.series, records.layout.names)
    refuse_near_misses(plan.evaluator, state, plan.data.source.first, plan.chosen.origins)
    if plan.data.validation is not None:
        names = plan.evaluator.scalar_names(state, plan.data.validation)
        if names is not None:
            plan.check_validation_names(names)


def _agreed_on(settings: Settings, source: BatchSource, loader: object) -> dict[str, object]:
    """What every process of a run must have alike."""
    lengths = [source.length, settings["max_epochs"], settings["max_steps"], settings["accum"]]
    pauses = [settings["val"] is None, settings["run_dir"] is None]
    pauses += [settings["val_every"], settings["val_at_start"], settings["checkpoint_every"]]
    pauses += [callback.period for callback in settings["callbacks"]]
    names = repr((set_names(settings["val"]), settings["monitor"]))
    first_rows = []
    if isinstance(source, ArraySource) and isinstance(loader, ArrayLoader):
        first_rows = jax.tree.map(lambda array: array[:1], loader.arrays)
    return {
        "the seed": settings["seed"],
        "the number of steps": lengths,
        "the steps that validate, save or call back": pauses,
        "the names of val and monitor": np.frombuffer(names.encode(), np.uint8),
        "the data of the ArrayLoader, which takes the whole data set": first_rows,
    }
