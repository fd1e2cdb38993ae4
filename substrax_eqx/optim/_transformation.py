"""From a recipe to one optax transformation: a global clip, then each group's rule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._core.trees import leaves_of, only, pick, squared_norm, widened
from ._buffers import is_absent, leaving_alone
from ._evaluation import keeping_slow_weights
from ._groups import Group, Groups, Recipe, resolve
from ._rules import OptimizerConfig, Rule, schedulable
from ._state import has_line_search
from ._wrappers import with_strong_state_types


def _clip_by_global_norm(max_norm: Any) -> optax.GradientTransformationExtraArgs:
    """optax's clip as one factor, which XLA fuses into the rule, from a norm that may be known."""

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        squared = extra.get("squared_norm")
        squared = squared_norm(updates) if squared is None else squared
        # The inner `where` keeps the derivative of the unused branch finite.
        is_within = jnp.sqrt(squared) <= max_norm
        factor = jnp.where(is_within, 1, max_norm / jnp.sqrt(jnp.where(is_within, 1, squared)))
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


_CLIPS = {"max_norm": _clip_by_global_norm, "max_delta": optax.clip}


class GroupedState(NamedTuple):
    clip: optax.OptState
    groups: dict[str, optax.OptState]


def _injected(
    factory: Callable[..., optax.GradientTransformation], values: Mapping[str, Any], dtype: Any
) -> optax.GradientTransformationExtraArgs:
    """Injects `values` alone. Left to itself, optax would inject the factory's defaults too."""

    def narrowed(**injected: Any) -> optax.GradientTransformation:
        return factory(**injected)

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in values]
    narrowed.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    values = {name: value if callable(value) else float(value) for name, value in values.items()}
    return optax.inject_hyperparams(narrowed, hyperparam_dtype=dtype)(**values)


def _decay_toward_anchor(group: Group, strength: Any) -> optax.GradientTransformation:
    """Decoupled decay toward an anchor, which lives in the state so that checkpoints keep it."""

    def init(params: PyTree) -> PyTree:
        own = pick(params, group.members)
        anchor = own if isinstance(group.anchor, str) else group.anchor
        return only(params, {i: jnp.array(anchor[i], leaf.dtype) for i, leaf in own.items()})

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        pulled, now, target = pick(updates, group.members), leaves_of(params), leaves_of(state)
        for i in group.decayed:
            pulled[i] -= strength * (now[i] - target[i])
        return only(updates, pulled), state

    return optax.GradientTransformation(init, update)


def _scaled(rate: float | optax.Schedule, ratio: float) -> float | optax.Schedule:
    return (lambda count: ratio * rate(count)) if callable(rate) else ratio * rate


def _group_transformation(group: Group, dtype: Any) -> optax.GradientTransformationExtraArgs:
    rule = group.rule
    fields = dict(rule.fields)
    if group.ratio != 1:
        fields["learning_rate"] = _scaled(fields["learning_rate"], group.ratio)
    if rule.mask_argument is not None:
        # Always a function, so the state's structure does not depend on the filter.
        flags = {i: i in group.decayed for i in group.members}
        fields[rule.mask_argument] = lambda tree: _where_present(tree, flags)

    def factory(**injected: Any) -> optax.GradientTransformation:
        if not group.members:  # An empty `default` keeps its rate. Some rules need a leaf.
            return optax.identity()
        arguments = fields | injected
        if group.anchor == "zero":
            return rule.factory(**arguments)
        strength = arguments["learning_rate"] * arguments["weight_decay"]
        undecayed = rule.factory(**arguments | {"weight_decay": 0.0})
        return optax.chain(undecayed, _decay_toward_anchor(group, strength))

    varying = schedulable(rule)
    _check_traceable(rule, factory, varying)
    return keeping_slow_weights(_injected(factory, {name: fields[name] for name in varying}, dtype))


def _where_present(tree: PyTree, flags: Mapping[int, bool]) -> PyTree:
    """The mask over `tree`. Rules that partition their leaves pass it with some masked out."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_absent)
    return structure.unflatten(
        flags[i] if hasattr(leaf, "shape") else leaf for i, leaf in enumerate(leaves)
    )


def _check_traceable(rule: Rule, factory: Callable[..., Any], varying: list[str]) -> None:
    def build(values: Mapping[str, Any]) -> None:
        factory(**values)

    try:
        jax.eval_shape(build, dict.fromkeys(varying, 0.5))
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            f"{rule.name} needs one of {varying} as a Python number. "
            "Name it in Rule(..., nonschedulable=[...])."
        ) from error


def build(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    dtype = recipe.dtype
    clip = optax.with_extra_args_support(optax.identity())
    for name in recipe.clip:
        clip = _injected(_CLIPS[name], recipe.clip, dtype)
    rules = {name: _group_transformation(group, dtype) for name, group in recipe.active.items()}
    trained = sorted(recipe.trained)

    def part(tree: PyTree, positions: Any) -> PyTree:
        if tree is None:
            return None
        return only(tree, {i: widened(leaf) for i, leaf in pick(tree, positions).items()})

    def init(params: PyTree) -> GroupedState:
        states = {
            name: rule.init(part(params, recipe.groups[name].members))
            for name, rule in rules.items()
        }
        for name, state in states.items():
            if has_line_search(state) and recipe.groups[name].maximize:
                raise ValueError(
                    f"Group {name!r} sets maximize, but its line search looks for a lower loss. "
                    "Negate the loss instead, or use a rule without a line search."
                )
            if has_line_search(state) and len(recipe.groups[name].members) < len(trained):
                raise ValueError(
                    f"Group {name!r} has a line search, which must move every trained parameter. "
                    "Freeze the other groups, or drop them."
                )
        return GroupedState(clip.init(part(params, trained)), states)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GroupedState]:
        known = {"squared_norm": extra.pop("squared_norm", None)}
        clipped, clip_state = clip.update(part(updates, trained), state.clip, **known)
        steps, states = {}, {}
        for name, rule in rules.items():
            members = recipe.groups[name].members
            gradients = part(clipped, members)
            if recipe.groups[name].maximize:
                gradients = jax.tree.map(jnp.negative, gradients)
            step, states[name] = rule.update(
                gradients, state.groups[name], part(params, members), **extra
            )
            steps |= pick(step, members)
        for i, gradient in enumerate(leaves_of(updates)):
            if gradient is not None and i not in steps:
                steps[i] = -jnp.zeros_like(gradient)  # Adding +0.0 would change a -0.0.
            elif gradient is not None:  # A wider update would promote its parameter.
                steps[i] = steps[i].astype(gradient.dtype)
        return only(updates, steps), GroupedState(clip_state, states)

    grouped = optax.GradientTransformationExtraArgs(init, update)
    return with_strong_state_types(leaving_alone(grouped, recipe.non_trainable & recipe.trained))


def create_transformation(
    model: PyTree, config: OptimizerConfig | Rule, groups: Groups = None
) -> optax.GradientTransformationExtraArgs:
    """Clipping, then each group's rule under `optax.inject_hyperparams`.

    Its `init` and `update` take `eqx.filter(model, eqx.is_inexact_array)`. Leaves that are frozen
    or outside `wrt` have no state and get an update of zero.
    """
    return build(resolve(model, config, groups))
