"""Parameter groups, and the recipe that a config and its groups resolve to on one model."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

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
"""The group of the leaves that no other takes."""

_PATHS_SHOWN = 6

Rate: TypeAlias = float | optax.Schedule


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

    Raises:
        TypeError: `where` is not a filter, or an option has the wrong type.
        ValueError: A number is negative, or two options contradict each other.

    Example:
        ```python
        groups = {
            "embedding": ParamGroup(OfType(eqx.nn.Embedding), ratio=0),
            "encoder": ParamGroup(PathContains("encoder"), ratio=0.1, anchor="init"),
        }
        ```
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


Groups: TypeAlias = Mapping[str, ParamGroup] | None


@dataclasses.dataclass(frozen=True)
class Group:
    """A `ParamGroup` as it turns out on one model.

    Attributes:
        rule: Its rule. The rate in there is the base rate, before `ratio`.
        ratio: The ratio to the base rate.
        anchor: What decay pulls toward. A model is given as its arrays by position.
        own_decay: Whether the group sets its `weight_decay` itself.
        members: The positions of its leaves.
        decayed: Those of them that are decayed.
        size: How many numbers its leaves hold.
        maximize: Whether it ascends the loss.
    """

    rule: Rule
    ratio: float
    anchor: Literal["zero", "init"] | Mapping[int, Array]
    own_decay: bool
    members: tuple[int, ...]
    decayed: frozenset[int]
    size: int
    maximize: bool

    @property
    def frozen(self) -> bool:
        """Whether it is not trained."""
        return self.ratio == 0

    @property
    def is_anchored(self) -> bool:
        """Whether decay pulls toward something other than zero."""
        return _is_anchor(self.anchor)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All that is needed to build the transformation, or to describe it.

    Attributes:
        groups: Each group by name, with `DEFAULT` last.
        clip: Empty, or the threshold under optax's name for it.
        paths: The dotted path of each of the model's leaves.
        dtype: Of the hyperparameters: real and at least float32, whatever the parameters are.
        non_trainable: The positions of the leaves that must not move, whatever their group.
    """

    groups: Mapping[str, Group]
    clip: Mapping[str, float]
    paths: tuple[str, ...]
    dtype: DTypeLike
    non_trainable: frozenset[int]

    @property
    def active(self) -> dict[str, Group]:
        """The groups that are not frozen."""
        return {name: group for name, group in self.groups.items() if not group.frozen}

    @property
    def trained(self) -> set[int]:
        """The positions of their leaves."""
        return {i for group in self.active.values() for i in group.members}

    def with_field(self, name: str, field: str, value: object) -> "Recipe":
        """The recipe with one argument of the rule of group `name` replaced."""
        group = self.groups[name]
        changed = dataclasses.replace(group, rule=group.rule.with_fields(**{field: value}))
        return dataclasses.replace(self, groups={**self.groups, name: changed})


def _partition(model: PyTree, wrt: set[int], groups: Groups) -> dict[str, set[int]]:
    """The positions of each group's leaves."""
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
        if not taken:
            paths = paths_of(model)
            examples = ", ".join(dotted(paths[i]) for i in sorted(wrt)[:_PATHS_SHOWN])
            raise ValueError(
                f"Parameter group {name!r} is empty: its filter takes no trained parameter. "
                f"Their paths start: {examples}."
            )
        if not members[name]:
            raise ValueError(
                f"Parameter group {name!r} is empty: earlier groups took all of its leaves, so "
                "list it before them."
            )
        left -= taken
    return {**members, DEFAULT: left}


def group_masks(model: PyTree, config: OptimizerConfig | Rule, groups: Groups) -> dict[str, PyTree]:
    """Shows which leaves each group gets.

    Args:
        model: The model to train.
        config: Its `wrt` is read.
        groups: Parameter groups by name, in the order in which they are tried.

    Returns:
        For each group and for `"default"`, the model's shape with `True` or `False` at each trained
        leaf and `None` elsewhere. Each trained leaf is true in exactly one.

    Raises:
        TypeError: A group is not a `ParamGroup`.
        ValueError: A group is empty, or has a name that is not allowed.
    """
    wrt = trainable(config.wrt, model)
    members = _partition(model, wrt, groups)
    return {name: mask_over(model, wrt, taken) for name, taken in members.items()}


def resolve(model: PyTree, config: OptimizerConfig | Rule, groups: Groups) -> Recipe:
    """Applies the filters to the model, and gives each group a complete rule.

    Raises:
        TypeError: `config` is neither an `OptimizerConfig` nor a `Rule`.
        ValueError: Nothing would be trained, or a group asks for what its rule does not have.
    """
    if not isinstance(config, OptimizerConfig | Rule):
        raise TypeError(
            f"Expected an OptimizerConfig or a Rule, not {type(config).__name__}. "
            "Wrap an optax transformation with Optimizer(model, transformation)."
        )
    leaves = leaves_of(model)
    wrt = trainable(config.wrt, model)
    base_decayed = decayed(decay_filter(config), model, wrt)

    resolved: dict[str, Group] = {}
    for name, members in _partition(model, wrt, groups).items():
        asked = (groups or {}).get(name) or ParamGroup(True)
        rule, ratio = _complete_rule(name, asked, config)
        decays = base_decayed
        if isinstance(asked.rule, Rule) and decay_filter(rule) is not None:
            decays = decayed(decay_filter(rule), model, members)
        if rule.mask_argument is None and rule.fields.get("weight_decay") and members - decays:
            raise ValueError(f"Group {name!r}: {rule.name} takes no mask for the decay filter.")
        resolved[name] = Group(
            rule=rule,
            ratio=ratio,
            anchor=_anchor(name, asked.anchor, leaves, members),
            own_decay=asked.weight_decay is not None,
            members=tuple(sorted(members)),
            decayed=frozenset(decays & members),
            size=sum(leaves[i].size for i in members),
            maximize=asked.maximize,
        )

    dtype = jnp.float32
    if all(jnp.finfo(leaves[i].dtype).bits == 64 for i in wrt):
        dtype = jnp.result_type(float)
    recipe = Recipe(
        groups=resolved,
        clip=_clip_of(config),
        paths=tuple(map(dotted, paths_of(model))),
        dtype=dtype,
        non_trainable=frozenset(non_trainable(model)),
    )
    if not recipe.trained:
        raise ValueError("Every parameter is in a frozen group, so there is nothing to train.")
    return recipe


def _clip_of(config: OptimizerConfig | Rule) -> dict[str, float]:
    clip = {}
    for option, field in CLIP_FIELDS.items():
        threshold = getattr(config, option)
        if threshold is not None:
            clip[field] = float(threshold)
    return clip


def _complete_rule(
    name: str, asked: ParamGroup, config: OptimizerConfig | Rule
) -> tuple[Rule, float]:
    """The group's rule, with its rate and decay filled in, and its ratio to that rate."""
    base = _as_rule(config, config)
    rule = base
    if asked.rule is not None:
        rule = _as_rule(asked.rule, config)

    rate, ratio = _rate_and_ratio(name, asked, rule, base.fields.get("learning_rate"))
    if rate is not None:
        rule = rule.with_fields(learning_rate=rate)
    rule = _with_decay(name, asked, rule)

    for field, parameter in parameters_of(rule.factory).items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_supplied = field in rule.fields or field == rule.mask_argument
        if parameter.default is parameter.empty and not (is_variadic or is_supplied):
            raise ValueError(f"Group {name!r}: {rule.name} needs {field}. Pass it to a Rule.")
    return rule, ratio


def _as_rule(given: OptimizerType | OptimizerConfig | Rule, config: OptimizerConfig | Rule) -> Rule:
    """A type that is given by name takes its numbers from `config`."""
    if isinstance(given, Rule):
        return given
    if isinstance(given, OptimizerConfig):
        return rule_of_type(given.optimizer_type, config)
    return rule_of_type(given, config)


def _rate_and_ratio(
    name: str, asked: ParamGroup, rule: Rule, base_rate: Rate | None
) -> tuple[Rate | None, float]:
    """The rate that the group follows, and its ratio to it.

    Where it can, a group follows the base rate, so that one schedule moves all groups. The group's
    own `ratio` or `learning_rate` wins over the rate in its rule.
    """
    followed = None
    if rule.takes("learning_rate"):
        followed = base_rate
    if asked.ratio == 0 or asked.learning_rate == 0:
        return followed, 0.0
    if asked.ratio is not None:
        return _required_rate(name, rule, base_rate), asked.ratio

    wanted = asked.learning_rate
    if wanted is None:
        if rule is not asked.rule or rule.fields.get("learning_rate") is None:
            return followed, 1.0
        own_rate: Rate = rule.fields["learning_rate"]
        if callable(own_rate) or base_rate is None:  # No ratio can express it.
            return own_rate, 1.0
        wanted = own_rate
    followed = _required_rate(name, rule, base_rate)
    if callable(followed):
        raise ValueError(
            f"Group {name!r} sets a learning_rate, but the base rate is a schedule. "
            "Give the group ratio= instead."
        )
    return followed, float(wanted) / float(followed)


def _required_rate(name: str, rule: Rule, base_rate: Rate | None) -> Rate:
    """The base rate, for a group that sets its own as a ratio to it."""
    if base_rate is None:
        raise ValueError(f"Group {name!r} sets a rate, but the base Rule has no learning_rate.")
    if not rule.takes("learning_rate"):
        raise ValueError(f"Group {name!r} sets a rate, but {rule.name} has no learning_rate.")
    return base_rate


def _with_decay(name: str, asked: ParamGroup, rule: Rule) -> Rule:
    """The rule with the group's decay, and with the two numbers that an anchor needs."""
    is_anchored = _is_anchor(asked.anchor)
    if "weight_decay" not in {*parameters_of(rule.factory), *rule.fields}:
        for option, is_set in (("an anchor", is_anchored), ("weight_decay", asked.weight_decay)):
            if is_set:
                raise ValueError(
                    f"Group {name!r} sets {option}, but {rule.name} has no weight_decay. "
                    "Use a rule that has, such as 'adamw'."
                )
        return rule
    if asked.weight_decay is not None:
        rule = rule.with_fields(weight_decay=asked.weight_decay)
    if is_anchored:
        for field in ("learning_rate", "weight_decay"):
            value = rule.argument(field)
            if value is None:
                raise ValueError(f"Group {name!r} sets an anchor, so its rule needs a {field}.")
            rule = rule.with_fields(**{field: value})
    return rule


def _is_anchor(anchor: object) -> bool:
    """Anything but `"zero"`. An array must not be compared with that text."""
    return not (isinstance(anchor, str) and anchor == "zero")


def _anchor(
    name: str, anchor: PyTree, leaves: list[Array], members: set[int]
) -> Literal["zero", "init"] | dict[int, Array]:
    """A named anchor as it is, and a model as its arrays at the group's positions."""
    if isinstance(anchor, str) and anchor in ("zero", "init"):
        return anchor
    targets = leaves_of(anchor)
    fits = len(targets) == len(leaves) and all(
        eqx.is_array(targets[i]) and targets[i].shape == leaves[i].shape for i in members
    )
    if not fits:
        raise ValueError(f"The anchor of group {name!r} must have the model's tree and shapes.")
    return {i: targets[i] for i in members}
