"""`setup`'s work: from what the user wrote to a plan, and the run's starting point."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._data.feeds import ArrayFeed, Feed, open_feed
from .._errors import SetupError
from .._experiment.checks import check_values
from .._experiment.experiment import Experiment
from .._experiment.hooks import check_hooks, defines
from .._snapshot import Progress, Snapshot
from .._step.catalogue import InferencePrograms, TrainingPrograms
from .._step.state import TrainState
from .._step.task import Task
from ..optim._groups import Recipe
from ..optim._leaves import leaves_of
from ..optim._wrappers import strongly_typed
from .bindings import Binding, all_slots, apply_fixed, bind, table_steps
from .horizon import Horizon
from .keys import Resolver, Target, read_keys
from .model import obtain_model
from .optimizers import Site, build_optimizers, sites_of
from .rules import rule_for
from .settings import SHAPE_A_STEP, Settings, read_settings
from .ties import Tie, check_ties
from .validation import Validation, check_monitor


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    task: Task
    settings: Settings
    sources: Mapping[str, str]  # Of the settings given: "keyword" or "field".
    horizon: Horizon
    feed: Feed
    validation: Validation | None
    sites: Sequence[Site]
    bindings: Sequence[Binding]
    hyperparameters: Mapping[int, float | None]  # By position among the optimizer's leaves.
    training: TrainingPrograms
    inference: InferencePrograms
    directory: Path | None  # Absolute, in case the working directory changes.
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    ties: Sequence[Tie] = ()
    resumed_at: int = 0
    changes: Sequence[str] = ()  # Since the checkpoint that was resumed.

    @property
    def recipes(self) -> dict[tuple[str, ...], Recipe]:
        return {site.owner: site.recipe for site in self.sites if site.recipe is not None}

    @property
    def buffers(self) -> Sequence[str]:
        """The paths of the parameters that the loss on the first batch gives no gradient."""
        return self.training.for_block(self.feed.first).results[1].buffers

    @property
    def has_plateau(self) -> bool:
        return any(binding.plateau for binding in self.bindings)


Rebind = Callable[[list[Binding], Resolver, Callable[[Target], Binding]], list[Binding]]
"""Lets a sweep change the bindings, given the means to resolve and bind keys of its own."""


def check_experiment(experiment: Any) -> None:
    if not isinstance(experiment, Experiment):
        is_class = isinstance(experiment, type) and issubclass(experiment, Experiment)
        fix = f" Write {experiment.__name__}()." if is_class else ""
        raise SetupError(f"Expected an instance of sx.Experiment, not {experiment!r:.80}.{fix}")
    check_values(experiment)  # Again, since `eqx.tree_at` skips the checks.
    check_hooks(experiment)


def root_keys(seed: int) -> Iterable[jax.Array]:
    """The key of `build_model`, and the one that every hook's key derives from."""
    return jax.random.split(jax.random.key(np.uint32(seed)))


def make_plan(
    experiment: Experiment,
    loader: Any,
    settings: Settings,
    sources: Mapping[str, str],
    *,
    data_of: Plan | None = None,
    rebind: Rebind | None = None,
) -> tuple[Plan, Snapshot]:
    """Resolves everything, and traces nothing yet. `data_of` lends its opened loaders."""
    model_key, key = root_keys(settings.seed)
    model, layer_state, placement, ties = obtain_model(experiment, settings, model_key)
    if data_of is None:
        with placement.together():
            feed = open_feed(loader, settings.seed, placement)
            validation = None if settings.val is None else Validation(settings.val, placement)
    else:
        feed, validation = data_of.feed.reseeded(settings.seed), data_of.validation
    placement.check_same(_agreed_on(settings, feed, loader))
    horizon = Horizon.of(settings, feed.length)

    keys = read_keys(experiment.schedules() if settings.schedules is None else settings.schedules)
    optimizers = build_optimizers(experiment, settings, model)
    targets = Resolver(experiment, sites_of(optimizers)).targets(keys)
    optimizers = apply_fixed(targets, optimizers, model)
    resolver = Resolver(experiment, sites_of(optimizers))

    task, state = Task.of(
        experiment,
        model,
        layer_state,
        _changing(experiment, model, optimizers),
        key,
        placement,
        settings.autocasts,
        settings.compiler_options,
    )
    leaves = [
        placement.put_parameter(strongly_typed(leaf if eqx.is_array(leaf) else jnp.asarray(leaf)))
        for leaf in jax.tree.leaves(optimizers)
    ]
    bound = functools.partial(bind, task=task, optimizer_leaves=leaves, total=horizon.total)
    bindings = list(map(bound, resolver.targets(keys)))
    if rebind is not None:
        bindings = rebind(bindings, resolver, bound)
    if validation is None and (stalled := [b.key for b in bindings if b.plateau]):
        raise SetupError(f"on_plateau, in '{stalled[0]}', needs val=, which is not given.")

    device_values = _place_constants(bindings, leaves, task)
    state = state._replace(optimizer=leaves)
    if settings.ema:
        state = task.average.started(state, placement.put(np.zeros((), jnp.result_type(float))))
    slots = all_slots(task, resolver.sites, leaves, bindings)
    mode = rule_for(task, optimizers, state)
    training = TrainingPrograms(mode, slots, table_steps(slots), settings.accum, state)
    plan = Plan(
        task,
        settings,
        sources,
        horizon,
        feed,
        validation,
        resolver.sites,
        bindings,
        _hyperparameters(resolver.sites, bindings, leaves),
        training,
        InferencePrograms(task, mode),
        None if settings.run_dir is None else Path(settings.run_dir).expanduser().absolute(),
        ties=ties,
    )
    return plan, Snapshot(state, Progress(device_values=device_values, bookmark=feed.start))


def trace(plan: Plan, state: TrainState) -> None:
    """Traces the hooks on the first batches, which finds their mistakes before any compile."""
    buffers = plan.buffers
    if plan.training.mode.hook == "loss":  # In manual mode, one of a pair may be a target network.
        check_ties(plan.ties, set(plan.task.model.names[: len(state.params)]) - set(buffers))
    if plan.validation is not None:
        names = plan.validation.trace(plan.task, plan.inference, state)
        if names is not None:
            check_monitor(names, plan.settings, plan.has_plateau)


def trial_plan(
    experiment: Experiment,
    loader: Any,
    keywords: Mapping[str, Any],
    steps: int,
    rebind: Rebind = lambda bindings, *_: bindings,
) -> tuple[Plan, Snapshot]:
    """A short run that keeps the settings which shape a step, and validates and saves nothing."""

    def without_plateaus(bindings: list[Binding], *means: Any) -> list[Binding]:
        return rebind([dataclasses.replace(b, plateau=None) for b in bindings], *means)

    check_experiment(experiment)
    settings, sources = read_settings(experiment, keywords, only=SHAPE_A_STEP)
    settings = dataclasses.replace(settings, max_steps=steps, progress=False)
    plan, start = make_plan(experiment, loader, settings, sources, rebind=without_plateaus)
    trace(plan, start.state)
    return plan, start


def _agreed_on(settings: Settings, feed: Feed, loader: Any) -> dict[str, Any]:
    """What every process of a run must have alike."""
    s = settings
    periods = [s.val_every, s.checkpoint_every, *(callback.period for callback in s.callbacks)]
    arrays = loader.arrays if isinstance(feed, ArrayFeed) else ()
    return {
        "the seed": s.seed,
        "the number of steps": [feed.length, s.max_epochs, s.max_steps, s.accum],
        "the steps that validate, save or call back": [s.val is None, s.run_dir is None, *periods],
        "the data of the ArrayLoader, which takes the whole data set": [x[:1] for x in arrays],
    }


def _changing(experiment: Experiment, model: PyTree, optimizers: PyTree) -> Sequence[int]:
    if defines(experiment, "train_step"):  # It may change any array.
        return [i for i, leaf in enumerate(leaves_of(model)) if eqx.is_array(leaf)]
    return optimizers.blueprint.trained


def _place_constants(
    bindings: Sequence[Binding], optimizer_leaves: list[Any], task: Task
) -> dict[str, np.ndarray]:
    """Writes the optimizer's constants into its leaves, and returns those of Device fields."""
    device_values = {}
    for binding in (binding for binding in bindings if binding.constant is not None):
        for slot, factor in binding.writes.items():
            if slot.in_optimizer:
                like = optimizer_leaves[slot.position]
                optimizer_leaves[slot.position] = task.placement.put_like(
                    binding.constant * factor, like
                )
            else:
                device_values[binding.key.name] = np.asarray(binding.constant, slot.type.dtype)
    return device_values


def _hyperparameters(
    sites: Sequence[Site], bindings: Sequence[Binding], optimizer_leaves: Sequence[Any]
) -> dict[int, float | None]:
    """Each injected value, or `None` where it varies."""
    varying = {s.position for b in bindings if b.varies for s in b.writes if s.in_optimizer}
    values = {}
    for site in sites:
        for field, positions in site.positions.items():
            for i in positions:
                is_steady = not (
                    field in site.scheduled or i in varying or optimizer_leaves[i].ndim
                )
                values[i] = float(np.real(np.asarray(optimizer_leaves[i]))) if is_steady else None
    return values
