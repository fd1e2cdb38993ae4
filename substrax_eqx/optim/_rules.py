"""What the user asks for: one of the eight optimizer types, or any optax factory."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

import jax.numpy as jnp
import optax

from ._filters import PARAMETERS, FilterLike, check_filter

OptimizerType = Literal["adam", "adamw", "sgd", "rmsprop", "adagrad", "lamb", "radam", "nadam"]
"""The names that `OptimizerConfig` takes, each that of its optax alias."""

CLIP_FIELDS = {"gradient_clip_norm": "max_norm", "gradient_clip_value": "max_delta"}
"""The config's name for each clip, and optax's."""

_FIXED_IN_TYPES = ("b1", "b2", "eps")
_VARYING_IN_TYPES = ("learning_rate", "weight_decay", "momentum")


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def _default(factory: Callable[..., Any], name: str) -> Any:
    default = getattr(parameters_of(factory).get(name), "default", None)
    return None if default is inspect.Parameter.empty else default


def alias(optimizer_type: str) -> Callable[..., optax.GradientTransformation]:
    if optimizer_type not in get_args(OptimizerType):
        raise ValueError(
            f"Unknown optimizer type {optimizer_type!r}. Choose one of "
            f"{', '.join(get_args(OptimizerType))}, or pass any optax factory to Rule."
        )
    return getattr(optax, optimizer_type)


def check_number(name: str, value: Any, *, zero_allowed: bool = False) -> None:
    if isinstance(value, str | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (0 < value < math.inf or (zero_allowed and value == 0)):
        wanted = "zero or positive" if zero_allowed else "positive"
        raise ValueError(f"{name} must be {wanted} and finite, not {value!r}.")


def _check_shared_options(config: "OptimizerConfig | Rule") -> None:
    check_filter(config.wrt, "wrt")
    check_filter(config.weight_decay_filter, "weight_decay_filter")
    clips = [name for name in CLIP_FIELDS if getattr(config, name) is not None]
    if len(clips) == 2:
        raise ValueError("Set gradient_clip_norm or gradient_clip_value, not both.")
    for name in clips:
        check_number(name, getattr(config, name))


@dataclasses.dataclass(frozen=True, init=False)
class Rule:
    """Any optax factory with its arguments, such as `Rule(optax.lion, learning_rate=1e-4)`.

    The floats in `fields` live in the optimizer's state, where they can be scheduled, unless
    `nonschedulable` names them. The other options mean what they do in `OptimizerConfig`.
    """

    factory: Callable[..., optax.GradientTransformation]
    fields: Mapping[str, Any]
    fixed: frozenset[str]
    wrt: FilterLike
    weight_decay_filter: FilterLike | None
    gradient_clip_norm: float | None
    gradient_clip_value: float | None

    def __init__(
        self,
        factory: Callable[..., optax.GradientTransformation],
        *,
        nonschedulable: Iterable[str] = (),
        wrt: FilterLike = PARAMETERS,
        weight_decay_filter: FilterLike | None = None,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        **fields: Any,
    ) -> None:
        if not callable(factory):
            raise TypeError("Rule takes the factory itself: Rule(optax.lion, learning_rate=1e-4).")
        fixed = [nonschedulable] if isinstance(nonschedulable, str) else nonschedulable
        vars(self).update(
            factory=factory,
            fields=fields,
            fixed=frozenset(fixed),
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
        for name, zero_allowed in (("learning_rate", False), ("weight_decay", True)):
            value = self.fields.get(name)
            if value is not None and not callable(value):
                check_number(name, value, zero_allowed=zero_allowed)
        if self.weight_decay_filter is not None and self.mask_argument is None:
            raise ValueError(f"{self.name} takes no decay mask, so no weight_decay_filter.")
        if self.weight_decay_filter is not None and self.own_mask is not None:
            raise ValueError(f"Set weight_decay_filter or {self.mask_argument}, not both.")

    @property
    def name(self) -> str:
        factory = getattr(self.factory, "func", self.factory)
        return getattr(factory, "__name__", type(factory).__name__)

    @property
    def mask_argument(self) -> str | None:
        parameters = parameters_of(self.factory)
        return next((name for name in ("weight_decay_mask", "mask") if name in parameters), None)

    @property
    def own_mask(self) -> Any:
        """The decay mask given to the factory itself, or `None` where that takes every leaf."""
        mask = self.argument(self.mask_argument) if self.mask_argument else None
        return None if mask is True else mask

    def takes(self, name: str) -> bool:
        parameters = parameters_of(self.factory)
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def argument(self, name: str) -> Any:
        """What the factory gets for `name`: the field, else its default, else `None`."""
        return self.fields.get(name, _default(self.factory, name))

    def with_fields(self, **fields: Any) -> "Rule":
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
        momentum: For `sgd` and `rmsprop`.
        weight_decay: Decoupled decay, for `adamw` and `lamb`.
        weight_decay_filter: True where a leaf is decayed. `None` decays all of `wrt`.
        gradient_clip_norm: Clips the global norm of the gradient of all trained leaves.
        gradient_clip_value: Clips each element of the gradient.
        wrt: The leaves to train.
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
    fields: dict[str, Any] = {k: v for k, v in given.items() if k in takes and v is not None}
    return Rule(factory, nonschedulable=takes.keys() - set(_VARYING_IN_TYPES), **fields)


def schedulable(rule: Rule) -> list[str]:
    """The fields that live in the state: the one declaration behind `nonschedulable`."""

    def can_vary(name: str, value: Any) -> bool:
        if name in _VARYING_IN_TYPES:
            return value is not None
        if callable(value):  # A schedule where a float is expected; elsewhere a mask or a dtype.
            return isinstance(_default(rule.factory, name), float)
        dtype = getattr(value, "dtype", float if isinstance(value, float) else bool)
        return jnp.issubdtype(dtype, jnp.floating) and jnp.ndim(value) == 0

    return [k for k, v in rule.fields.items() if k not in rule.fixed and can_vary(k, v)]


def nonschedulable(rule: OptimizerType | OptimizerConfig | Rule) -> frozenset[str]:
    """The fields of an optimizer type or a `Rule` that are fixed at setup."""
    if isinstance(rule, Rule):
        names = {*parameters_of(rule.factory), *rule.fields} - set(schedulable(rule))
    else:
        factory = alias(rule.optimizer_type if isinstance(rule, OptimizerConfig) else rule)
        names = {*parameters_of(factory), *_FIXED_IN_TYPES} - set(_VARYING_IN_TYPES)
    return frozenset({*names, "anchor"})
