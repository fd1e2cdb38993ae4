"""From a recipe to one optax transformation: a global clip, then each group's rule."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, PyTree
from optax.contrib import SAMState

from .._core.trees import leaves_of, only, pick, squared_norm, widened
from ._adapter import adapted
from ._buffers import is_absent, leaving_alone
from ._demands import has_opaque_sam, loss_evaluator, with_extra_arguments
from ._groups import Group, Groups, Recipe, resolve
from ._rules import Factory, OptimizerConfig, Rule, schedulable
from ._state import has_line_search, holds
from ._wrappers import with_strong_state_types


class GroupedState(NamedTuple):
    """The state of a transformation built from a recipe: the clip's, and each trained group's."""

    clip: optax.OptState
    groups: dict[str, optax.OptState]


def create_transformation(
    model: PyTree, config: OptimizerConfig | Rule, groups: Groups = None
) -> optax.GradientTransformationExtraArgs:
    """A config and its groups as a bare optax transformation, to chain or to wrap.

    It clips, and then applies each group's rule under `optax.inject_hyperparams`.

    Args:
        model: The model whose leaves the filters choose among.
        config: The base rule, with the clip and the leaves to train.
        groups: Parameter groups by name, in the order in which they are tried.

    Returns:
        A transformation whose `init` and `update` take `eqx.filter(model, eqx.is_inexact_array)`.
        Leaves that are frozen or outside `wrt` have no state and get an update of zero.

    Raises:
        TypeError: `config` is neither an `OptimizerConfig` nor a `Rule`.
        ValueError: A filter takes nothing, or a group asks for what its rule does not have.
    """
    return build(resolve(model, config, groups))


def build(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """The transformation that a recipe describes."""
    clip = _clip(recipe)
    rules = {name: _group_rule(group, recipe.dtype) for name, group in recipe.active.items()}
    trained = sorted(recipe.trained)

    def init(params: PyTree) -> GroupedState:
        states = {}
        for name, rule in rules.items():
            own = _part(params, recipe.groups[name].members)
            states[name] = rule.init(own)
            _check_fits_recipe(name, states[name], recipe)
            if recipe.groups[name].maximize:
                _check_can_ascend(name, rule, states[name], own)
        return GroupedState(clip.init(_part(params, trained)), states)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, GroupedState]:
        known_norm = extra.pop("squared_norm", None)
        clipped, clip_state = clip.update(
            _part(updates, trained), state.clip, squared_norm=known_norm
        )
        steps = {}
        states = {}
        for name, rule in rules.items():
            group = recipe.groups[name]
            gradients = _part(clipped, group.members)
            if group.maximize:
                gradients = jax.tree.map(jnp.negative, gradients)
            step, states[name] = rule.update(
                gradients, state.groups[name], _part(params, group.members), **extra
            )
            steps |= pick(step, group.members)
        return _shaped_like(updates, steps), GroupedState(clip_state, states)

    grouped = optax.GradientTransformationExtraArgs(init, update)
    return with_strong_state_types(leaving_alone(grouped, recipe.non_trainable & recipe.trained))


def _part(tree: PyTree, positions: Iterable[int]) -> PyTree:
    """These leaves alone, at float32 or wider. optax lets a caller pass `None` as parameters."""
    if tree is None:
        return None
    return only(tree, {i: widened(leaf) for i, leaf in pick(tree, positions).items()})


def _shaped_like(gradients: PyTree, steps: Mapping[int, PyTree]) -> PyTree:
    """An update for each gradient: its step, or zero for a leaf that is not trained."""
    updates = {}
    for i, gradient in enumerate(leaves_of(gradients)):
        if gradient is None:
            continue
        if i in steps:
            updates[i] = steps[i].astype(gradient.dtype)  # A wider one would promote the leaf.
        else:
            updates[i] = -jnp.zeros_like(gradient)  # Adding +0.0 would change a -0.0.
    return only(gradients, updates)


def _check_fits_recipe(name: str, state: optax.OptState, recipe: Recipe) -> None:
    """Some rules choose where the next gradient is taken, for the model as a whole."""
    if len(recipe.groups[name].members) < len(recipe.trained):
        for part, is_present in (
            ("a line search", has_line_search(state)),
            ("SAM", holds(state, SAMState)),
        ):
            if is_present:
                raise ValueError(
                    f"Group {name!r} has {part}, which must move every trained parameter. "
                    "Freeze the other groups, or drop them."
                )
    if recipe.clip and has_opaque_sam(state):
        raise ValueError(
            "SAM in opaque mode takes the gradient that it applies by itself, so the clip would "
            "not reach it. Chain optax's clip before the optimizer that SAM wraps instead."
        )


def _check_can_ascend(
    name: str, rule: optax.GradientTransformationExtraArgs, state: optax.OptState, params: PyTree
) -> None:
    """A rule that reads the loss wants it lower, whatever the sign of the gradient it gets."""
    refusal = ValueError(
        f"Group {name!r} sets maximize, but its rule reads the loss, and looks for a lower one. "
        "Negate the loss instead, or use a rule that needs only the gradient."
    )
    if loss_evaluator(state) is not None:
        raise refusal
    try:
        jax.eval_shape(rule.update, params, state, params)
    except TypeError as error:  # A keyword such as `value` is missing.
        raise refusal from error


def _clip(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    if "max_norm" in recipe.clip:
        return _injected(_clip_by_global_norm, recipe.clip, recipe.dtype)
    if "max_delta" in recipe.clip:
        return _injected(optax.clip, recipe.clip, recipe.dtype)
    return optax.with_extra_args_support(optax.identity())


def _clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """optax's clip as one factor, which XLA fuses into the rule, from a norm that may be known."""

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, optax.OptState]:
        squared = extra.get("squared_norm")
        if squared is None:
            squared = squared_norm(updates)
        is_within = jnp.sqrt(squared) <= max_norm
        # This `where` keeps the derivative of the unused branch below finite.
        safe_norm = jnp.sqrt(jnp.where(is_within, 1, squared))
        factor = jnp.where(is_within, 1, max_norm / safe_norm)
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def _injected(
    factory: Factory, values: Mapping[str, float | optax.Schedule], dtype: DTypeLike
) -> optax.GradientTransformationExtraArgs:
    """Injects `values` alone. Left to itself, optax would inject the factory's defaults too."""

    def narrowed(**injected: ArrayLike) -> optax.GradientTransformation:
        return with_extra_arguments(factory(**injected))

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in values]
    narrowed.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    schedules = {name: value for name, value in values.items() if callable(value)}
    numbers = {name: float(value) for name, value in values.items() if not callable(value)}
    injecting = optax.inject_hyperparams(narrowed, hyperparam_dtype=jnp.dtype(dtype))
    return injecting(**numbers, **schedules)


def _group_rule(group: Group, dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
    """The group's rule, at the group's rate, with its decay mask and anchor."""
    rule = group.rule
    fields = dict(rule.fields)
    if group.ratio != 1:
        fields["learning_rate"] = _scaled(fields["learning_rate"], group.ratio)
    if rule.mask_argument is not None:
        # Always a function, so the state's structure does not depend on the filter.
        is_decayed = {i: i in group.decayed for i in group.members}
        fields[rule.mask_argument] = lambda tree: _where_present(tree, is_decayed)

    def factory(**injected: ArrayLike) -> optax.GradientTransformation | optax.MultiSteps:
        if not group.members:  # An empty `default` keeps its rate. Some rules need a leaf.
            return optax.identity()
        arguments = fields | injected
        if not group.is_anchored:
            return rule.factory(**arguments)
        strength = arguments["learning_rate"] * arguments["weight_decay"]
        undecayed = with_extra_arguments(rule.factory(**arguments | {"weight_decay": 0.0}))
        return optax.chain(undecayed, _decay_toward_anchor(group, strength))

    varying = schedulable(rule)
    _check_traceable(rule, factory, varying)
    return adapted(_injected(factory, {name: fields[name] for name in varying}, dtype))


def _scaled(rate: float | optax.Schedule, ratio: float) -> float | optax.Schedule:
    if callable(rate):
        return lambda count: ratio * rate(count)
    return ratio * rate


def _where_present(tree: PyTree, flags: Mapping[int, bool]) -> PyTree:
    """The mask over `tree`. Rules that partition their leaves pass it with some masked out."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_absent)
    for i, leaf in enumerate(leaves):
        if not is_absent(leaf):
            leaves[i] = flags[i]
    return structure.unflatten(leaves)


def _decay_toward_anchor(group: Group, strength: ArrayLike) -> optax.GradientTransformation:
    """Decoupled decay toward an anchor, which lives in the state so that checkpoints keep it."""

    def init(params: PyTree) -> PyTree:
        own = pick(params, group.members)
        anchor = group.anchor
        if isinstance(anchor, str):  # It is "init".
            anchor = own
        return only(params, {i: jnp.array(anchor[i], leaf.dtype) for i, leaf in own.items()})

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        steps = pick(updates, group.members)
        weights = leaves_of(params)
        anchor = leaves_of(state)
        for i in group.decayed:
            steps[i] -= strength * (weights[i] - anchor[i])
        return only(updates, steps), state

    return optax.GradientTransformation(init, update)


def _check_traceable(rule: Rule, factory: Callable[..., object], varying: list[str]) -> None:
    """An injected value reaches the factory as a tracer, on which Python cannot branch."""

    def call_factory(values: Mapping[str, ArrayLike]) -> None:
        factory(**values)

    try:
        jax.eval_shape(call_factory, dict.fromkeys(varying, 0.0))  # Only the type is passed on.
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            f"{rule.name} needs one of {varying} as a Python number. "
            "Name it in Rule(..., nonschedulable=[...])."
        ) from error
