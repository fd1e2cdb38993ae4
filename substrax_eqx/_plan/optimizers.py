"""Building the run's optimizers, and listing the rules in them that schedules can reach."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._errors import SetupError
from .._experiment.experiment import Experiment
from .._experiment.hooks import defines, require
from .._step.freshness import current_code
from .._step.rule import named_optimizers
from ..optim import (
    Optimizer,
    OptimizerConfig,
    ParamGroup,
    Rule,
    create_optimizer,
    with_strong_state_types,
)
from ..optim._groups import DEFAULT, Group, Recipe
from ..optim._rules import nonschedulable
from ..optim._state import has_line_search, hyperparameters
from ..optim._transformation import build
from .settings import Settings


def build_optimizers(experiment: Experiment, settings: Settings, model: PyTree) -> PyTree:
    """An `Optimizer`, or in manual mode a dict of them."""
    builder = _manual if defines(experiment, "train_step") else _automatic
    try:
        with current_code("optimizer"):
            return builder(experiment, settings, model)
    except SetupError:
        raise
    except ValueError as error:  # `optim` stands alone, and knows no SetupError.
        raise SetupError(str(error)) from error


def _automatic(experiment: Experiment, settings: Settings, model: PyTree) -> Optimizer:
    if defines(experiment, "optimizers"):
        raise SetupError(
            "optimizers() belongs to manual mode: define train_step() too, or rename it to "
            "optimizer() and return one config."
        )
    require(experiment, "loss", "to be trained")
    config = experiment.optimizer() if settings.optimizer is None else settings.optimizer
    groups = experiment.param_groups()
    if not isinstance(groups, Mapping) or not all(
        isinstance(g, ParamGroup) for g in groups.values()
    ):
        raise SetupError(
            f"param_groups() must return a dict of ParamGroups, not {groups!r:.80}. Write "
            '{"name": ParamGroup(where, ratio=...)}.'
        )
    if isinstance(config, OptimizerConfig | Rule):
        optimizer = create_optimizer(model, config, groups)
    elif not isinstance(config, optax.GradientTransformation):
        raise SetupError(
            "The optimizer must be an OptimizerConfig, a Rule or an optax transformation, "
            f"such as optax.adam(1e-3), not {config!r:.80}."
        )
    elif groups:
        raise SetupError(
            f"A raw optax transformation takes no param_groups ({', '.join(groups)}). "
            "Write it as Rule(factory, **fields)."
        )
    else:
        optimizer = Optimizer(model, with_strong_state_types(config))
    if has_line_search(optimizer.opt_state):
        _refuse("A line search", {"accum > 1": settings.accum > 1, "precision": settings.autocasts})
        trained = jax.tree.leaves(optimizer.partition(model)[0])
        if len(dtypes := {str(jnp.finfo(leaf.dtype).dtype) for leaf in trained}) > 1:
            raise SetupError(f"A line search needs parameters of one dtype, not {sorted(dtypes)}.")
    return optimizer


def _manual(experiment: Experiment, settings: Settings, model: PyTree) -> PyTree:
    conflicts = {
        "accum > 1": settings.accum > 1,
        "optimizer=": settings.optimizer is not None,
        "param_groups": bool(experiment.param_groups()),
    }
    _refuse("Manual mode, in which train_step() owns the whole step,", conflicts)
    require(experiment, "optimizers", "for train_step()")
    optimizers = experiment.optimizers(model)
    for path, optimizer in named_optimizers(optimizers).items():
        if not all(isinstance(name, str) and name and "." not in name for name in path):
            raise SetupError(
                f"optimizers() has the key {'/'.join(map(repr, path))}. Its keys make up schedule "
                "paths, so they must be strings without dots."
            )
        if not (path and isinstance(optimizer, Optimizer)):
            place = f" at {'.'.join(path)!r}" if path else " on its own"
            raise SetupError(
                "optimizers() must return a dict of Optimizers, as create_optimizer(model, config) "
                f"makes them. It gave {type(optimizer).__name__}{place}."
            )
    return optimizers


def _refuse(subject: str, conflicts: Mapping[str, bool]) -> None:
    if found := [name for name, present in conflicts.items() if present]:
        raise SetupError(f"{subject} cannot be combined with {found[0]}. Remove {found[0]}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A rule in use, or an optimizer's clip."""

    path: tuple[str, ...]  # The optimizer's path, then the group's name, unless it is a clip.
    owner: tuple[str, ...]
    positions: Mapping[str, list[int]]  # Of each field's value, among the leaves of all optimizers.
    scheduled: frozenset[str]  # Fields that follow an optax schedule inside the optimizer.
    initial: Mapping[int, Any]  # The value at each of those positions.
    group: Group | None
    recipe: Recipe | None
    size: int | None  # Unknown for one of several parts of a raw transformation.

    @property
    def frozen(self) -> bool:
        return self.group is not None and self.group.frozen

    @property
    def fixed(self) -> frozenset[str]:
        if self.group is None:
            return frozenset()
        # Momentum that was left out is absent, not fixed: it would need state of its own.
        return nonschedulable(self.group.rule) - ({"momentum"} - self.group.rule.fields.keys())

    @property
    def rule_name(self) -> str:
        return "the optax transformation" if self.group is None else self.group.rule.name

    def takes_number(self, field: str) -> bool:
        """Whether a bare number makes sense for this fixed field."""
        assert self.group is not None
        return isinstance(self.group.rule.argument(field), int | float)


def sites_of(optimizers: PyTree) -> list[Site]:
    sites, offset = [], 0
    for owner, optimizer in named_optimizers(optimizers).items():
        recipe = optimizer.blueprint.recipe
        found, leaves = hyperparameters(optimizer), jax.tree.leaves(optimizer)
        groups: dict[Any, Group | None] = dict.fromkeys([h.group for h in found] or [DEFAULT])
        if recipe is not None:
            groups = {**recipe.groups, None: None}
            found = [h._replace(group=None) if h.field in recipe.clip else h for h in found]
        for name, group in groups.items():
            own = [h for h in found if h.group == name]
            positions = {
                h.field: [offset + x.position for x in own if x.field == h.field] for h in own
            }
            initial = {offset + h.position: leaves[h.position] for h in own}
            scheduled = frozenset(h.field for h in own if h.scheduled)
            path = (*owner, name) if name else owner
            size = group.size if group else optimizer.blueprint.size if len(groups) == 1 else None
            sites.append(Site(path, owner, positions, scheduled, initial, group, recipe, size))
        offset += len(leaves)
    return sites


def with_field(optimizers: PyTree, model: PyTree, site: Site, field: str, value: Any) -> PyTree:
    """The optimizers with one argument of one rule replaced."""
    old = named_optimizers(optimizers)[site.owner]
    assert old.blueprint.recipe is not None
    recipe = old.blueprint.recipe.with_field(site.path[-1], field, value)
    if not site.owner:
        with current_code("optimizer"):
            return Optimizer(model, recipe, old.wrt)
    # What part of the model it was built on is unknown, so its state must stay as it is.
    if field not in ("b1", "b2", "eps"):
        raise SetupError(f"Set {field} where optimizers() builds {'.'.join(site.owner)!r}.")
    blueprint = dataclasses.replace(old.blueprint, transformation=build(recipe), recipe=recipe)
    return _replaced_at(optimizers, site.owner, old.replace(blueprint=blueprint))


def _replaced_at(tree: Any, path: tuple[str, ...], value: Any) -> Any:
    return tree | {path[0]: _replaced_at(tree[path[0]], path[1:], value)} if path else value
