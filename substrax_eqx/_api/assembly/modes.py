"""Choosing the kind of step, and building the optimizers that it needs."""

import dataclasses
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..._compile.freshness import current_code
from ..._core.errors import SetupError
from ..._core.trees import leaves_of
from ..._experiment.experiment import Experiment
from ..._experiment.hooks import defines, require
from ..._experiment.settings import Settings
from ..._schedules.fixed import with_fixed_fields
from ..._schedules.keys import Key
from ..._schedules.resolver import Resolver
from ..._schedules.sites import sites_of
from ..._step.after_update import leaves_changed
from ..._step.automatic import Automatic
from ..._step.custom_gradient import CustomGradient
from ..._step.line_search import LineSearch
from ..._step.manual import Manual
from ..._step.optimizers import Owner, describe, named_optimizers
from ..._step.rule import StepRule
from ...optim import (
    Optimizer,
    OptimizerConfig,
    ParamGroup,
    Rule,
    create_optimizer,
    with_strong_state_types,
)
from ...optim._description import OptimizerDescription
from .model import BuiltModel


@dataclasses.dataclass(frozen=True)
class Mode:
    """The kind of step, with its optimizers.

    Attributes:
        experiment: Whose hooks decided it.
        rule: The kind.
        optimizers: An `Optimizer`, or in manual mode a dict of them.
        changing: The positions of the model's leaves that a step changes.
        places: For each optimizer, from the position of a leaf that it trains to that leaf's
            place among those.
    """

    experiment: Experiment
    rule: type[StepRule]
    optimizers: PyTree
    changing: Sequence[int]
    places: Mapping[Owner, Mapping[int, int]]

    def with_after_update(self, built: BuiltModel) -> "Mode":
        """With the frozen leaves that `after_update` changes among those that a step changes."""
        if not defines(self.experiment, "after_update"):
            return self
        with built.placement.tracing():
            steered = leaves_changed(self.experiment, built.model, built.layer_state)
        changing = sorted({*self.changing, *steered})
        place_of = {position: place for place, position in enumerate(changing)}
        places = {
            owner: {i: place_of[self.changing[place]] for i, place in own.items()}
            for owner, own in self.places.items()
        }
        return dataclasses.replace(self, changing=changing, places=places)


def choose_mode(
    experiment: Experiment, settings: Settings, model: PyTree, keys: Sequence[Key]
) -> Mode:
    """Builds the optimizers, with whatever these schedule keys fix in them."""
    build = _manual if defines(experiment, "train_step") else _automatic
    try:
        with current_code("optimizer"):
            mode = build(experiment, settings, model)
            targets = Resolver(type(experiment), sites_of(mode.optimizers)).targets(keys)
            optimizers = with_fixed_fields(mode.optimizers, model, targets)
    except SetupError:
        raise
    except ValueError as error:  # `optim` stands alone, and knows no SetupError.
        raise SetupError(str(error)) from error
    return dataclasses.replace(mode, optimizers=optimizers)


def _automatic(experiment: Experiment, settings: Settings, model: PyTree) -> Mode:
    if defines(experiment, "optimizers"):
        raise SetupError(
            "optimizers() belongs to manual mode: define train_step() too, or rename it to "
            "optimizer() and return one config."
        )
    gives_gradient = defines(experiment, "loss_and_gradient")
    if not gives_gradient:
        require(experiment, "loss", "to be trained")
    optimizer = _one_optimizer(experiment, settings, model)
    description = OptimizerDescription(optimizer)
    places = {(): {i: place for place, i in enumerate(description.trained)}}
    evaluator = description.loss_evaluator
    if evaluator is None:
        rule = CustomGradient if gives_gradient else Automatic
        return Mode(experiment, rule, optimizer, description.trained, places)

    conflicts = {
        "accum > 1": settings["accum"] > 1,
        "precision": settings["precision"] == "bfloat16",
        "loss_and_gradient()": gives_gradient,
    }
    _refuse(evaluator, conflicts)
    trained = jax.tree.leaves(optimizer.partition(model)[0])
    if len(dtypes := {str(jnp.finfo(leaf.dtype).dtype) for leaf in trained}) > 1:
        raise SetupError(f"{evaluator} needs parameters of one dtype, not {sorted(dtypes)}.")
    return Mode(experiment, LineSearch, optimizer, description.trained, places)


def _one_optimizer(experiment: Experiment, settings: Settings, model: PyTree) -> Optimizer:
    config = settings["optimizer"]
    if config is None:
        config = experiment.optimizer()
    groups = experiment.param_groups()
    is_dict = isinstance(groups, Mapping)
    if not (is_dict and all(isinstance(group, ParamGroup) for group in groups.values())):
        raise SetupError(
            f"param_groups() must return a dict of ParamGroups, not {groups!r:.80}. Write "
            '{"name": ParamGroup(where, ratio=...)}.'
        )
    if isinstance(config, OptimizerConfig | Rule):
        return create_optimizer(model, config, groups)
    if not isinstance(config, optax.GradientTransformation | optax.MultiSteps):
        raise SetupError(
            "The optimizer must be an OptimizerConfig, a Rule or an optax transformation, "
            f"such as optax.adam(1e-3), not {config!r:.80}."
        )
    if groups:
        raise SetupError(
            f"A raw optax transformation takes no param_groups ({', '.join(groups)}). "
            "Write it as Rule(factory, **fields)."
        )
    return Optimizer(model, with_strong_state_types(config))


def _manual(experiment: Experiment, settings: Settings, model: PyTree) -> Mode:
    conflicts = {
        "accum > 1": settings["accum"] > 1,
        "optimizer=": settings["optimizer"] is not None,
        "param_groups": bool(experiment.param_groups()),
        "loss_and_gradient()": defines(experiment, "loss_and_gradient"),
    }
    _refuse("Manual mode, in which train_step() owns the whole step,", conflicts)
    require(experiment, "optimizers", "for train_step()")
    optimizers = experiment.optimizers(model)
    for owner, optimizer in named_optimizers(optimizers).items():
        _check_entry(owner, optimizer)

    leaves = leaves_of(model)
    changing = [i for i, leaf in enumerate(leaves) if eqx.is_array(leaf)]  # It may change any.
    place_by_id = {id(leaves[i]): place for place, i in enumerate(changing)}
    places = {}
    for owner, description in describe(optimizers).items():
        ids = zip(description.trained, description.leaf_ids, strict=True)
        places[owner] = {i: place_by_id[found] for i, found in ids if found in place_by_id}
        if description.prescribes_weights and len(places[owner]) < len(description.trained):
            raise SetupError(
                f"The optimizer {'.'.join(owner)!r} has weights of its own for evaluation, but it "
                "is unknown which of the model's they stand for. In optimizers(), build it on the "
                "model or a part of it, not on a copy."
            )
    return Mode(experiment, Manual, optimizers, changing, places)


def _check_entry(owner: Owner, optimizer: object) -> None:
    if not all(isinstance(name, str) and name and "." not in name for name in owner):
        raise SetupError(
            f"optimizers() has the key {'/'.join(map(repr, owner))}. Its keys make up schedule "
            "paths, so they must be strings without dots."
        )
    if not (owner and isinstance(optimizer, Optimizer)):
        place = f" at {'.'.join(owner)!r}" if owner else " on its own"
        raise SetupError(
            "optimizers() must return a dict of Optimizers, as create_optimizer(model, config) "
            f"makes them. It gave {type(optimizer).__name__}{place}."
        )


def _refuse(subject: str, conflicts: Mapping[str, bool]) -> None:
    if found := [name for name, is_present in conflicts.items() if is_present]:
        raise SetupError(f"{subject} cannot be combined with {found[0]}. Remove {found[0]}.")
