"""Parameter groups, and the recipe that a config and its groups resolve to on one model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from ._decay import decayed
from ._filters import PARAMETERS, FilterLike, check_filter, mask_over, select, trainable
from ._leaves import dotted, leaves_of, paths_of
from ._rules import (
    CLIP_FIELDS,
    OptimizerConfig,
    OptimizerType,
    Rule,
    alias,
    check_number,
    parameters_of,
    rule_of_type,
)

DEFAULT = "default"


@dataclasses.dataclass(frozen=True)
class ParamGroup:
    """Leaves with their own rate, decay or rule. A leaf joins the first group that takes it.

    Attributes:
        where: The filter that takes this group's leaves.
        learning_rate: The group's rate, kept as a ratio to a constant base rate.
        ratio: The ratio to the base rate. At 0 the group is frozen and has no state.
        weight_decay: The group's own decay, for a rule that has one.
        anchor: What decay pulls toward: `"zero"`, `"init"` (the starting weights) or a model.
        rule: Another optimizer type, or a `Rule`, for this group alone.
    """

    where: FilterLike
    _: dataclasses.KW_ONLY
    learning_rate: float | None = None
    ratio: float | None = None
    weight_decay: float | None = None
    anchor: Literal["zero", "init"] | PyTree = "zero"
    rule: OptimizerType | Rule | None = None

    def __post_init__(self) -> None:
        check_filter(self.where, "ParamGroup")
        if self.learning_rate is not None and self.ratio is not None:
            raise ValueError("Give a ParamGroup learning_rate or ratio, not both.")
        for name in ("learning_rate", "ratio", "weight_decay"):
            if (value := getattr(self, name)) is not None:
                check_number(f"A ParamGroup's {name}", value, zero_allowed=True)
        if isinstance(self.anchor, str) and self.anchor not in ("zero", "init"):
            raise ValueError(f"anchor is 'zero', 'init' or a model, not {self.anchor!r}.")
        if isinstance(self.rule, Rule):
            clipped = any(getattr(self.rule, name) is not None for name in CLIP_FIELDS)
            if clipped or self.rule.wrt is not PARAMETERS:
                raise ValueError("Clipping and wrt span all groups: set them on the base config.")
        elif self.rule is not None:
            alias(self.rule)


@dataclasses.dataclass(frozen=True)
class Group:
    """A resolved group. The rate in `rule` is the base curve, before `ratio`."""

    rule: Rule
    ratio: float
    anchor: Literal["zero", "init"] | Mapping[int, Any]
    own_decay: bool
    members: tuple[int, ...]
    decayed: frozenset[int]
    size: int

    @property
    def frozen(self) -> bool:
        return self.ratio == 0


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All that is needed to build the transformation, or to describe it."""

    groups: Mapping[str, Group]
    clip: Mapping[str, float]  # Empty, or one entry under optax's name for the threshold.
    paths: tuple[str, ...]
    dtype: Any  # Of the hyperparameters: real and at least float32, whatever the parameters are.

    @property
    def active(self) -> dict[str, Group]:
        return {name: group for name, group in self.groups.items() if not group.frozen}

    @property
    def trained(self) -> set[int]:
        return {i for group in self.active.values() for i in group.members}

    def with_field(self, name: str, field: str, value: Any) -> "Recipe":
        group = self.groups[name]
        changed = dataclasses.replace(group, rule=group.rule.with_fields(**{field: value}))
        return dataclasses.replace(self, groups={**self.groups, name: changed})


Groups = Mapping[str, ParamGroup] | None


def _partition(model: PyTree, wrt: set[int], groups: Groups) -> dict[str, set[int]]:
    members: dict[str, set[int]] = {}
    left = set(wrt)
    for name, group in (groups or {}).items():
        if not isinstance(group, ParamGroup):
            raise TypeError(f"Group {name!r} must be a ParamGroup, not {type(group).__name__}.")
        if not isinstance(name, str) or name == DEFAULT or "." in name:
            raise ValueError(
                f"{name!r} cannot name a group: use a string without dots, other than {DEFAULT!r}, "
                "which holds the leaves that no group takes."
            )
        taken = select(group.where, model)
        members[name] = taken & left
        if not members[name]:
            paths = paths_of(model)
            examples = ", ".join(dotted(paths[i]) for i in sorted(wrt)[:6])
            reason = (
                "earlier groups took all of its leaves, so list it before them"
                if taken & wrt
                else f"its filter takes no trained parameter. Their paths start: {examples}"
            )
            raise ValueError(f"Parameter group {name!r} is empty: {reason}.")
        left -= taken
    return {**members, DEFAULT: left}


def group_masks(model: PyTree, config: OptimizerConfig | Rule, groups: Groups) -> dict[str, PyTree]:
    """A mask for each group, `default` included. Together they partition the `wrt` leaves."""
    wrt = trainable(config.wrt, model)
    members = _partition(model, wrt, groups)
    return {name: mask_over(model, wrt, taken) for name, taken in members.items()}


def _rate(name: str, spec: ParamGroup, base: Any) -> tuple[Any, float]:
    """The group's curve and its ratio."""
    own = spec.rule.fields.get("learning_rate") if isinstance(spec.rule, Rule) else None
    if spec.ratio == 0 or spec.learning_rate == 0:
        return base, 0.0
    if own is not None and spec.learning_rate is None and (callable(own) or base is None):
        return own, spec.ratio or 1.0
    rate = own if spec.learning_rate is None else spec.learning_rate
    if base is None and (rate is not None or spec.ratio is not None):
        raise ValueError(f"Group {name!r} sets a rate, but the base Rule has no learning_rate.")
    if spec.ratio is not None or rate is None:
        return base, spec.ratio or 1.0
    if callable(base):
        raise ValueError(
            f"Group {name!r} sets a learning_rate, but the base rate is a schedule. "
            "Give the group ratio= instead."
        )
    return base, float(rate) / float(base)


def _rule(name: str, spec: ParamGroup, config: OptimizerConfig | Rule, base: Rule) -> Rule:
    rule = rule_of_type(spec.rule, config) if isinstance(spec.rule, str) else spec.rule or base
    anchored = not (isinstance(spec.anchor, str) and spec.anchor == "zero")
    takes = parameters_of(rule.factory)
    if "weight_decay" not in takes:
        if spec.weight_decay or anchored:
            raise ValueError(
                f"Group {name!r} sets {'an anchor' if anchored else 'weight_decay'}, but "
                f"{rule.name} has no weight_decay. Use a rule that has, such as 'adamw'."
            )
        return rule
    if spec.weight_decay is not None:
        return rule.with_fields(weight_decay=spec.weight_decay)
    if anchored and "weight_decay" not in rule.fields:
        return rule.with_fields(weight_decay=takes["weight_decay"].default)
    return rule


def _anchor(name: str, anchor: Any, leaves: list[Any], members: set[int]) -> Any:
    if isinstance(anchor, str):
        return anchor
    targets = leaves_of(anchor)
    if len(targets) != len(leaves) or not all(
        eqx.is_array(targets[i]) and targets[i].shape == leaves[i].shape for i in members
    ):
        raise ValueError(f"The anchor of group {name!r} must have the model's tree and shapes.")
    return {i: targets[i] for i in members}


def resolve(model: PyTree, config: OptimizerConfig | Rule, groups: Groups) -> Recipe:
    if not isinstance(config, OptimizerConfig | Rule):
        raise TypeError(
            f"Expected an OptimizerConfig or a Rule, not {type(config).__name__}. "
            "Wrap an optax transformation with Optimizer(model, transformation)."
        )
    base = config if isinstance(config, Rule) else rule_of_type(config.optimizer_type, config)
    leaves = leaves_of(model)
    wrt = trainable(config.wrt, model)
    base_decayed = decayed(config.weight_decay_filter, model, wrt)

    resolved: dict[str, Group] = {}
    for name, members in _partition(model, wrt, groups).items():
        spec = (groups or {}).get(name) or ParamGroup(True)
        rule = _rule(name, spec, config, base)
        curve, ratio = _rate(name, spec, base.fields.get("learning_rate"))
        own_filter = rule.weight_decay_filter if isinstance(spec.rule, Rule) else None
        decays = base_decayed if own_filter is None else decayed(own_filter, model, members)
        if rule.mask_argument is None and rule.fields.get("weight_decay") and members - decays:
            raise ValueError(f"Group {name!r}: {rule.name} takes no mask for the decay filter.")
        resolved[name] = Group(
            rule=rule if curve is None else rule.with_fields(learning_rate=curve),
            ratio=ratio,
            anchor=_anchor(name, spec.anchor, leaves, members),
            own_decay=spec.weight_decay is not None,
            members=tuple(sorted(members)),
            decayed=frozenset(decays & members),
            size=sum(leaves[i].size for i in members),
        )
    clip = {
        field: float(value)
        for option, field in CLIP_FIELDS.items()
        if (value := getattr(config, option)) is not None
    }
    is_double = all(jnp.finfo(leaves[i].dtype).bits == 64 for i in wrt)
    dtype = jnp.result_type(float) if is_double else jnp.float32
    recipe = Recipe(resolved, clip, tuple(map(dotted, paths_of(model))), dtype)
    if not recipe.trained:
        raise ValueError("Every parameter is in a frozen group, so there is nothing to train.")
    return recipe
