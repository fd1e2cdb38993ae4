"""What the user asks for: one of the eight optimizer types, or any optax factory."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import jax.numpy as jnp
import optax

from ._filters import PARAMETERS, FilterLike, check_filter

OptimizerType = Literal["adam", "adamw", "sgd", "rmsprop", "adagrad", "lamb", "radam", "nadam"]
"""The names that `OptimizerConfig` takes, each that of its optax alias."""

CLIP_FIELDS = {"gradient_clip_norm": "max_norm", "gradient_clip_value": "max_delta"}
"""The config's name for each clip, and optax's."""

Factory: TypeAlias = Callable[..., optax.GradientTransformation | optax.MultiSteps]
"""A function that makes a transformation, such as `optax.adam`."""

# Of the arguments of the eight types: those built into the program, and those kept in the state.
_FIXED_IN_TYPES = ("b1", "b2", "eps")
_VARYING_IN_TYPES = ("learning_rate", "weight_decay", "momentum")


def parameters_of(factory: Factory) -> Mapping[str, inspect.Parameter]:
    """The factory's arguments by name."""
    return inspect.signature(factory).parameters


def _default(factory: Factory, name: str) -> object:
    """The default of one of the factory's arguments, or `None` where there is none."""
    parameter = parameters_of(factory).get(name)
    if parameter is None or parameter.default is parameter.empty:
        return None
    return parameter.default


def alias(optimizer_type: str) -> Factory:
    """The optax factory behind one of the eight types.

    Raises:
        ValueError: It is none of them.
    """
    if optimizer_type not in get_args(OptimizerType):
        raise ValueError(
            f"Unknown optimizer type {optimizer_type!r}. Choose one of "
            f"{', '.join(get_args(OptimizerType))}, or pass any optax factory to Rule."
        )
    return getattr(optax, optimizer_type)


def check_number(name: str, value: Any, *, zero_allowed: bool = False) -> None:
    """Checks that the option `name` is a finite number above zero, or at zero if that is allowed.

    Raises:
        TypeError: It is not a number.
        ValueError: It is out of range.
    """
    if isinstance(value, str | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if zero_allowed and not 0 <= value < math.inf:
        raise ValueError(f"{name} must be zero or positive and finite, not {value!r}.")
    if not zero_allowed and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")


def _check_shared_options(config: "OptimizerConfig | Rule") -> None:
    check_filter(config.wrt, "wrt")
    check_filter(config.weight_decay_filter, "weight_decay_filter")
    clips = [name for name in CLIP_FIELDS if getattr(config, name) is not None]
    if len(clips) > 1:
        raise ValueError("Set gradient_clip_norm or gradient_clip_value, not both.")
    for name in clips:
        check_number(name, getattr(config, name))


@dataclasses.dataclass(frozen=True, init=False)
class Rule:
    """Any optax factory with its arguments. It stands in for an `OptimizerConfig`.

    The floats among the arguments live in the optimizer's state, where they can be scheduled.

    Attributes:
        factory: The function that makes the transformation.
        fields: Its arguments.
        fixed: The names of the floats that are built into the program instead.
        wrt: The leaves to train.
        weight_decay_filter: True where a leaf is decayed. `None` decays all of `wrt`.
        gradient_clip_norm: Clips the global norm of the gradient of all trained leaves.
        gradient_clip_value: Clips each element of the gradient.

    Example:
        ```python
        Rule(optax.lion, learning_rate=1e-4, b1=0.9, gradient_clip_norm=1.0)
        ```
    """

    factory: Factory
    fields: Mapping[str, Any]
    fixed: frozenset[str]
    wrt: FilterLike
    weight_decay_filter: FilterLike | None
    gradient_clip_norm: float | None
    gradient_clip_value: float | None

    def __init__(
        self,
        factory: Factory,
        *,
        nonschedulable: Iterable[str] = (),
        wrt: FilterLike = PARAMETERS,
        weight_decay_filter: FilterLike | None = None,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        **fields: object,
    ) -> None:
        """Checks the arguments against the factory, without calling it.

        Args:
            factory: Such as `optax.lion`, not `optax.lion(1e-4)`.
            nonschedulable: The floats that the factory needs as Python numbers.
            wrt: The leaves to train.
            weight_decay_filter: The leaves to decay, for a factory that takes a mask.
            gradient_clip_norm: The threshold of a clip by global norm.
            gradient_clip_value: The threshold of a clip of each element.
            **fields: The factory's own arguments.

        Raises:
            TypeError: `factory` is not callable, or an option has the wrong type.
            ValueError: The factory has no such argument, or a number is out of range.
        """
        if not callable(factory):
            raise TypeError("Rule takes the factory itself: Rule(optax.lion, learning_rate=1e-4).")
        if isinstance(nonschedulable, str):
            nonschedulable = [nonschedulable]
        vars(self).update(  # The class is frozen, so plain assignment is closed.
            factory=factory,
            fields=fields,
            fixed=frozenset(nonschedulable),
            wrt=wrt,
            weight_decay_filter=weight_decay_filter,
            gradient_clip_norm=gradient_clip_norm,
            gradient_clip_value=gradient_clip_value,
        )
        self._check()

    def _check(self) -> None:
        _check_shared_options(self)
        for name in sorted(self.fields.keys() | self.fixed):
            if not self.takes(name):
                known = ", ".join(parameters_of(self.factory))
                raise ValueError(f"{self.name} has no argument {name!r}. It takes {known}.")
        for name in ("learning_rate", "weight_decay"):
            value = self.fields.get(name)
            if value is not None and not callable(value):
                check_number(name, value, zero_allowed=name == "weight_decay")
        if self.weight_decay_filter is not None and self.mask_argument is None:
            raise ValueError(f"{self.name} takes no decay mask, so no weight_decay_filter.")
        if self.weight_decay_filter is not None and self.own_mask is not None:
            raise ValueError(f"Set weight_decay_filter or {self.mask_argument}, not both.")

    @property
    def name(self) -> str:
        """The name of the factory, seen through a `functools.partial`."""
        factory = getattr(self.factory, "func", self.factory)
        return getattr(factory, "__name__", type(factory).__name__)

    @property
    def mask_argument(self) -> str | None:
        """The name under which the factory takes a decay mask, if it takes one."""
        for name in ("weight_decay_mask", "mask"):
            if name in parameters_of(self.factory):
                return name
        return None

    @property
    def own_mask(self) -> object:
        """The decay mask given to the factory itself, or `None` where that takes every leaf."""
        if self.mask_argument is None:
            return None
        mask = self.argument(self.mask_argument)
        if mask is True:
            return None
        return mask

    def takes(self, name: str) -> bool:
        """Whether the factory accepts an argument of this name."""
        parameters = parameters_of(self.factory)
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def argument(self, name: str) -> object:
        """What the factory gets for `name`: the field, else its default, else `None`."""
        return self.fields.get(name, _default(self.factory, name))

    def with_fields(self, **fields: object) -> "Rule":
        """This rule with some of the factory's arguments replaced."""
        rule = object.__new__(Rule)
        vars(rule).update(vars(self), fields={**self.fields, **fields})
        return rule

    def __hash__(self) -> int:
        return hash(self.factory)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """One of eight optax aliases, with clipping, a decay filter and the leaves to train.

    Attributes:
        optimizer_type: The alias. It gets whichever of `b1`, `b2` and `eps` it takes.
        learning_rate: A positive number, or an optax schedule on optax's count from 0.
        b1: The decay of the mean of the gradient.
        b2: The decay of the mean of its square.
        eps: Keeps a denominator from zero.
        momentum: For `sgd` and `rmsprop`.
        weight_decay: Decoupled decay, for `adamw` and `lamb`.
        weight_decay_filter: True where a leaf is decayed. `None` decays all of `wrt`.
        gradient_clip_norm: Clips the global norm of the gradient of all trained leaves.
        gradient_clip_value: Clips each element of the gradient.
        wrt: The leaves to train.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: A number is out of range, or the alias has no such option.

    Example:
        ```python
        OptimizerConfig(
            optimizer_type="adamw",
            learning_rate=1e-3,
            weight_decay=0.1,
            weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE,
        )
        ```
    """

    optimizer_type: OptimizerType = "adam"
    learning_rate: float | optax.Schedule
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    momentum: float | None = None
    weight_decay: float = 0.0
    weight_decay_filter: FilterLike | None = None
    gradient_clip_norm: float | None = None
    gradient_clip_value: float | None = None
    wrt: FilterLike = PARAMETERS

    def __post_init__(self) -> None:
        takes = parameters_of(alias(self.optimizer_type))
        _check_shared_options(self)
        if not callable(self.learning_rate):
            check_number("learning_rate", self.learning_rate)
        for name in ("weight_decay", "momentum", *_FIXED_IN_TYPES):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, zero_allowed=True)
        if max(self.b1, self.b2) >= 1:
            raise ValueError(f"b1 and b2 must be below 1, not {self.b1} and {self.b2}.")
        if self.weight_decay and "weight_decay" not in takes:
            raise ValueError(f"{self.optimizer_type!r} has no weight_decay. Use 'adamw' or 'lamb'.")
        if self.momentum is not None and "momentum" not in takes:
            raise ValueError(
                f"{self.optimizer_type!r} has no momentum. Use 'sgd' or 'rmsprop', or set b1."
            )


def rule_of_type(optimizer_type: str, config: OptimizerConfig | Rule) -> Rule:
    """One of the eight types, with those of the config's values that it takes."""
    factory = alias(optimizer_type)
    takes = parameters_of(factory)
    if isinstance(config, Rule):  # Another factory's b1 or eps need not mean the same.
        given = {"weight_decay": config.fields.get("weight_decay", 0.0)}
    else:
        given = {name: getattr(config, name) for name in _VARYING_IN_TYPES + _FIXED_IN_TYPES}
    fields = {name: value for name, value in given.items() if name in takes and value is not None}
    fixed = takes.keys() - set(_VARYING_IN_TYPES)
    return Rule(factory, nonschedulable=fixed, **fields)


def schedulable(rule: Rule) -> list[str]:
    """The fields that live in the optimizer's state. All others are `nonschedulable`."""
    return [name for name in rule.fields if name not in rule.fixed and _can_vary(rule, name)]


def _can_vary(rule: Rule, name: str) -> bool:
    value = rule.fields[name]
    if name in _VARYING_IN_TYPES:
        return value is not None
    if callable(value):  # A schedule where a float is expected; elsewhere a mask or a dtype.
        return isinstance(_default(rule.factory, name), float)
    if hasattr(value, "dtype"):
        return jnp.issubdtype(value.dtype, jnp.floating) and jnp.ndim(value) == 0
    return isinstance(value, float)


def nonschedulable(rule: OptimizerType | OptimizerConfig | Rule) -> frozenset[str]:
    """The fields that are fixed at setup, and so cannot change from step to step.

    Args:
        rule: The name of one of the eight types, a config or a `Rule`.

    Returns:
        Names of the factory's arguments, and `"anchor"`.

    Raises:
        ValueError: The name is not one of the eight.
    """
    if isinstance(rule, OptimizerConfig):
        rule = rule.optimizer_type
    if isinstance(rule, Rule):
        names = {*parameters_of(rule.factory), *rule.fields} - set(schedulable(rule))
    else:
        names = {*parameters_of(alias(rule)), *_FIXED_IN_TYPES} - set(_VARYING_IN_TYPES)
    return frozenset({*names, "anchor"})
