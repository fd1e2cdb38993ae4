"""All that the trainer knows of an `Optimizer`. It imports no other private part of `optim`."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Literal, TypeAlias

import jax
import optax
from jaxtyping import Array, ArrayLike, PyTree

from .._core.trees import widened
from ._buffers import is_absent, leaving_alone
from ._demands import handles_nonfinite_gradients, loss_evaluator
from ._evaluation import prescribed_weights, prescribes_weights
from ._groups import DEFAULT, Group
from ._optimizer import UPDATE_SCOPE, Optimizer
from ._rules import CLIP_FIELDS, Rule, nonschedulable, schedulable
from ._state import applied_rates, hyperparameters, line_search_notes, moves_after_search
from ._transformation import build

__all__ = ["CLIP_FIELDS", "DEFAULT", "UPDATE_SCOPE", "OptimizerDescription", "RuleDescription"]

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


@dataclasses.dataclass(frozen=True, eq=False)
class RuleDescription:
    """One rule that an optimizer applies, or its clip.

    Attributes:
        group: The name of its group, or `None` for the clip.
        positions: For each injected field, where its values are among the optimizer's leaves.
        initial: The value at each of those positions.
        scheduled: The fields that follow an optax schedule inside the optimizer.
        size: How many numbers it trains. Unknown for one part of a raw transformation.
        rule: What the user asked for. `None` for a clip, and in a raw transformation.
        ratio: The group's ratio to the base rate. At 0 it is frozen.
        anchor: What decay pulls toward.
        has_own_decay: Whether the group sets its `weight_decay` itself.
        decayed: How many of its leaves are decayed.
        kept_from_decay: The paths of the others, for a rule that decays.
        maximize: Whether the group ascends the loss.
    """

    group: str | None
    positions: Mapping[str, list[int]]
    initial: Mapping[int, PyTree]
    scheduled: frozenset[str]
    size: int | None = None
    rule: Rule | None = None
    ratio: float = 1.0
    anchor: Literal["zero", "init", "model"] = "zero"
    has_own_decay: bool = False
    decayed: int = 0
    kept_from_decay: tuple[str, ...] = ()
    maximize: bool = False

    @property
    def name(self) -> str:
        """What to call it in a message."""
        if self.rule is None:
            return "the optax transformation"
        return self.rule.name

    @property
    def is_frozen(self) -> bool:
        """Whether its group is not trained."""
        return self.ratio == 0

    @property
    def fixed(self) -> frozenset[str]:
        """The fields that are built into the program."""
        if self.rule is None:
            return frozenset()
        # Momentum that was left out is absent, not fixed: it would need state of its own.
        return nonschedulable(self.rule) - ({"momentum"} - self.rule.fields.keys())


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerDescription:
    """Answers the trainer's questions about one optimizer, whose leaves may be of any kind."""

    optimizer: Optimizer

    @property
    def is_raw(self) -> bool:
        """Whether it wraps a transformation as given, whose numbers are hidden in closures."""
        return self.optimizer.blueprint.recipe is None

    @property
    def given_transformation(self) -> object:
        """What a raw optimizer was built on, without the adapter's wrappers."""
        return self.optimizer.blueprint.given

    @property
    def trained(self) -> tuple[int, ...]:
        """The positions of the leaves that it trains, in the model that it was built on."""
        return self.optimizer.blueprint.trained

    @property
    def leaf_ids(self) -> tuple[int, ...]:
        """The `id` of each of those leaves, as it was given."""
        return self.optimizer.blueprint.leaf_ids

    @property
    def clip(self) -> Mapping[str, float]:
        """The config's threshold, under optax's name for it."""
        recipe = self.optimizer.blueprint.recipe
        if recipe is None:
            return {}
        return recipe.clip

    @property
    def state_types(self) -> list[str]:
        """The names of the states in its transformation, which tell its kind."""
        return re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(self.optimizer)))

    @property
    def loss_evaluator(self) -> str | None:
        """The name of its part that calls the loss, as the subject of a sentence, or `None`."""
        return loss_evaluator(self.optimizer.opt_state)

    @property
    def handles_nonfinite_gradients(self) -> bool:
        """Whether it mends or skips such gradients itself, as `optax.zero_nans` does."""
        return handles_nonfinite_gradients(self.optimizer.opt_state)

    @property
    def moves_after_search(self) -> bool:
        """Whether a chain goes on after a line search, which makes its stored gradient stale."""
        return moves_after_search(self.optimizer.opt_state)

    @property
    def line_search_notes(self) -> list[PyTree]:
        """The leaves in which line searches report on their trials. No update reads them."""
        return line_search_notes(self.optimizer.opt_state)

    @property
    def prescribes_weights(self) -> bool:
        """Whether it is to be evaluated at other weights than it trains."""
        return prescribes_weights(self.optimizer.opt_state)

    @property
    def statics(self) -> object:
        """What a trace reads from it beside its leaves. Equal for two that trace alike."""
        blueprint = self.optimizer.blueprint
        recipe = blueprint.recipe
        if recipe is None:
            return blueprint.given, blueprint.trained
        groups = [(name, _statics_of(group)) for name, group in recipe.groups.items()]
        return list(recipe.clip), recipe.dtype, sorted(recipe.non_trainable), groups

    def rules(self) -> list[RuleDescription]:
        """Each group's rule, then the clip if it was built from a config."""
        recipe = self.optimizer.blueprint.recipe
        injected = hyperparameters(self.optimizer)
        leaves = jax.tree.leaves(self.optimizer)

        def described(group: str | None) -> RuleDescription:
            if group is None:
                own = [value for value in injected if value.field in self.clip]
            else:
                of_rules = [value for value in injected if value.field not in self.clip]
                own = [value for value in of_rules if value.group == group]
            positions: dict[str, list[int]] = {}
            for value in own:
                positions.setdefault(value.field, []).append(value.position)
            initial = {value.position: leaves[value.position] for value in own}
            scheduled = frozenset(value.field for value in own if value.scheduled)
            return RuleDescription(group, positions, initial, scheduled)

        if recipe is not None:
            rules = [
                _with_facts(described(name), group, recipe.paths)
                for name, group in recipe.groups.items()
            ]
            return [*rules, described(None)]
        names = list(dict.fromkeys(value.group for value in injected)) or [DEFAULT]
        if len(names) > 1:
            return [described(name) for name in names]
        return [dataclasses.replace(described(names[0]), size=self.optimizer.blueprint.size)]

    def rates(self) -> dict[tuple[str, ...], Array]:
        """The rates that the last update applied: under `()`, or under their group's name."""
        applied = applied_rates(self.optimizer.opt_state)
        has_one_rate = self.is_raw and len(applied) == 1
        rates: dict[tuple[str, ...], Array] = {}
        for group, rate in applied.items():
            if group == DEFAULT or has_one_rate:
                rates[()] = rate
            else:
                rates[(group,)] = rate
        return rates

    def prescribed_weights(self, params: Mapping[int, Array]) -> dict[int, Array]:
        """The weights to evaluate, given the trained leaves by position. Dtypes are kept."""
        wide = {i: widened(leaf) for i, leaf in params.items()} | self.optimizer.master
        structure = self.optimizer.blueprint.structure
        weights = prescribed_weights(self.optimizer.opt_state, wide, structure)
        return {i: weights[i].astype(leaf.dtype) for i, leaf in params.items()}

    def companions(self) -> list[tuple[PyTree, int]]:
        """The leaves that go with one parameter, such as its moments, each with its position."""
        structure = self.optimizer.blueprint.structure

        def mirrors_model(node: object) -> bool:
            return jax.tree.structure(node, is_leaf=is_absent) == structure

        found = [(leaf, i) for i, leaf in self.optimizer.master.items()]
        trees = jax.tree.leaves(self.optimizer.opt_state, is_leaf=mirrors_model)
        for tree in filter(mirrors_model, trees):
            leaves = jax.tree.leaves(tree, is_leaf=is_absent)
            found += [(leaves[i], i) for i in self.trained if not is_absent(leaves[i])]
        return found

    def update(
        self, params: PyTree, gradients: PyTree, loss: ArrayLike, squared_norm: ArrayLike
    ) -> tuple[PyTree, Optimizer]:
        """`Optimizer.update`, with what the step already knows."""
        if self.is_raw:
            return self.optimizer.update(params, gradients, value=loss)
        return self.optimizer.update(params, gradients, value=loss, squared_norm=squared_norm)

    def wrapped(self, wrap: Callable[[Transformation], Transformation]) -> Optimizer:
        """The optimizer with a wrapper around its transformation, which must keep the state."""
        blueprint = self.optimizer.blueprint
        changed = dataclasses.replace(blueprint, transformation=wrap(blueprint.transformation))
        return self.optimizer.replace(blueprint=changed)

    def sparing(self, positions: Collection[int]) -> Optimizer:
        """The optimizer, made to leave these leaves alone in a step that gives them no gradient."""
        return self.wrapped(lambda inner: leaving_alone(inner, positions, unless_reached=True))

    def with_field(self, group: str, field: str, value: object, model: PyTree = None) -> Optimizer:
        """With one argument of one rule replaced. Given the model, its state is built anew."""
        blueprint = self.optimizer.blueprint
        assert blueprint.recipe is not None
        recipe = blueprint.recipe.with_field(group, field, value)
        if model is not None:
            return Optimizer(model, recipe, blueprint.wrt)
        changed = dataclasses.replace(blueprint, transformation=build(recipe), recipe=recipe)
        return self.optimizer.replace(blueprint=changed)


def _with_facts(rule: RuleDescription, group: Group, paths: tuple[str, ...]) -> RuleDescription:
    """With what only a recipe knows."""
    kept = []
    if group.rule.mask_argument is not None and not group.frozen:
        kept = [paths[i] for i in group.members if i not in group.decayed]
    anchor = "model"
    if isinstance(group.anchor, str):
        anchor = group.anchor
    return dataclasses.replace(
        rule,
        size=group.size,
        rule=group.rule,
        ratio=group.ratio,
        anchor=anchor,
        has_own_decay=group.own_decay,
        decayed=len(group.decayed),
        kept_from_decay=tuple(kept),
        maximize=group.maximize,
    )


def _statics_of(group: Group) -> object:
    """An injected number lives in the state, and so does an anchor, so neither counts here."""
    rule = group.rule
    injected = [name for name in schedulable(rule) if not callable(rule.fields[name])]
    fields = {**rule.fields, **dict.fromkeys(injected)}
    ratio = group.ratio
    if "learning_rate" in injected:  # It holds the ratio, unless the group is frozen.
        ratio = group.frozen
    leaves = (group.members, sorted(group.decayed))
    return rule.factory, fields, injected, ratio, group.is_anchored, group.maximize, leaves
