"""Parameter groups, and the recipe that a config and its groups resolve to on one model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from .._core.trees import dotted, leaves_of, paths_of
from ._buffers import non_trainable
from ._decay import decay_filter, decayed
from ._filters import PARAMETERS, FilterLike, check_filter, mask_over, select_among, trainable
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
        maximize: Whether the group ascends the loss. Decay still pulls toward the anchor.
    """

    where: FilterLike
    _: dataclasses.KW_ONLY
    learning_rate: float | None = None
    ratio: float | None = None
    weight_decay: float | None = None
    anchor: Literal["zero", "init"] | PyTree = "zero"
    rule: OptimizerType | Rule | None = None
    maximize: bool = False

    def __post_init__(self) -> None:
        check_filter(self.where, "ParamGroup")
        if not isinstance(self.maximize, bool):
            raise TypeError(f"A ParamGroup's maximize is True or False, not {self.maximize!r}.")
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
    maximize: bool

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
    non_trainable: frozenset[int]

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
        taken = select_among(group.where, model, wrt)
        members[name] = taken & left
        if not members[name]:
            paths = paths_of(model)
            examples = ", ".join(dotted(paths[i]) for i in sorted(wrt)[:6])
            reason = (
                "earlier groups took all of its leaves, so list it before them"
                if taken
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


def _rate(name: str, spec: ParamGroup, rule: Rule, base: Any) -> tuple[Any, float]:
    """The group's curve and its ratio. The group's own rate wins over that of its rule."""
    own = rule.fields.get("learning_rate") if rule is spec.rule else None
    curve = base if rule.takes("learning_rate") else None
    if spec.ratio == 0 or spec.learning_rate == 0:
        return curve, 0.0
    if spec.ratio is None and spec.learning_rate is None:
        if own is None:
            return curve, 1.0
        if callable(own) or base is None:
            return own, 1.0
    if curve is None:
        culprit = "the base Rule" if base is None else rule.name
        raise ValueError(f"Group {name!r} sets a rate, but {culprit} has no learning_rate.")
    if spec.ratio is not None:
        return curve, spec.ratio
    if callable(curve):
        raise ValueError(
            f"Group {name!r} sets a learning_rate, but the base rate is a schedule. "
            "Give the group ratio= instead."
        )
    rate: Any = spec.learning_rate or own
    return curve, float(rate) / float(curve)


def _rule(
    name: str, spec: ParamGroup, config: OptimizerConfig | Rule, base: Rule
) -> tuple[Rule, float]:
    """The group's rule, with its curve and decay filled in, and its ratio."""
    rule = rule_of_type(spec.rule, config) if isinstance(spec.rule, str) else spec.rule or base
    curve, ratio = _rate(name, spec, rule, base.fields.get("learning_rate"))
    if curve is not None:
        rule = rule.with_fields(learning_rate=curve)

    anchored = not (isinstance(spec.anchor, str) and spec.anchor == "zero")
    if "weight_decay" not in {*parameters_of(rule.factory), *rule.fields}:
        if spec.weight_decay or anchored:
            raise ValueError(
                f"Group {name!r} sets {'an anchor' if anchored else 'weight_decay'}, but "
                f"{rule.name} has no weight_decay. Use a rule that has, such as 'adamw'."
            )
    elif spec.weight_decay is not None:
        rule = rule.with_fields(weight_decay=spec.weight_decay)
    if anchored:
        pull = {field: rule.argument(field) for field in ("learning_rate", "weight_decay")}
        for field, value in pull.items():
            if value is None:
                raise ValueError(f"Group {name!r} sets an anchor, so its rule needs a {field}.")
        rule = rule.with_fields(**pull)

    for field, parameter in parameters_of(rule.factory).items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_supplied = field in rule.fields or field == rule.mask_argument
        if parameter.default is parameter.empty and not (is_variadic or is_supplied):
            raise ValueError(f"Group {name!r}: {rule.name} needs {field}. Pass it to a Rule.")
    return rule, ratio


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
    base_decayed = decayed(decay_filter(config), model, wrt)

    resolved: dict[str, Group] = {}
    for name, members in _partition(model, wrt, groups).items():
        spec = (groups or {}).get(name) or ParamGroup(True)
        rule, ratio = _rule(name, spec, config, base)
        own_filter = decay_filter(rule) if isinstance(spec.rule, Rule) else None
        decays = base_decayed if own_filter is None else decayed(own_filter, model, members)
        if rule.mask_argument is None and rule.fields.get("weight_decay") and members - decays:
            raise ValueError(f"Group {name!r}: {rule.name} takes no mask for the decay filter.")
        resolved[name] = Group(
            rule=rule,
            ratio=ratio,
            anchor=_anchor(name, spec.anchor, leaves, members),
            own_decay=spec.weight_decay is not None,
            members=tuple(sorted(members)),
            decayed=frozenset(decays & members),
            size=sum(leaves[i].size for i in members),
            maximize=spec.maximize,
        )
    clip = {
        field: float(value)
        for option, field in CLIP_FIELDS.items()
        if (value := getattr(config, option)) is not None
    }
    is_double = all(jnp.finfo(leaves[i].dtype).bits == 64 for i in wrt)
    dtype = jnp.result_type(float) if is_double else jnp.float32
    paths = tuple(map(dotted, paths_of(model)))
    recipe = Recipe(resolved, clip, paths, dtype, frozenset(non_trainable(model)))
    if not recipe.trained:
        raise ValueError("Every parameter is in a frozen group, so there is nothing to train.")
    return recipe
