"""The optimizer as one pytree that updates a whole model."""

import dataclasses
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int32, PyTree

from .._core.trees import (
    Structure,
    dotted,
    is_narrow,
    is_none,
    leaves_of,
    only,
    paths_of,
    pick,
    replaced,
    strongly_typed,
    widened,
)
from ._adapter import adapted
from ._buffers import leaving_alone, non_trainable
from ._demands import check_takes_mean_gradient, steepest
from ._evaluation import check_sees_the_model, prescribed_weights
from ._filters import PARAMETERS, FilterLike, trainable
from ._groups import DEFAULT, Groups, Recipe, resolve
from ._rules import OptimizerConfig, Rule
from ._state import applied_rates
from ._transformation import build

Model = TypeVar("Model")

UPDATE_SCOPE = "optimizer_update"
"""Names the update's operations in a traced program."""


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """An optimizer's static part. It is compared by identity, so `jit` hashes it at no cost.

    Attributes:
        transformation: What an update calls, with all of the adapter's wrappers.
        given: What the optimizer was built from.
        wrt: The filter that chose the leaves to train.
        trained: Their positions among the model's leaves.
        structure: That of the model, with `None` as a leaf.
        size: How many numbers the trained leaves hold.
        recipe: The resolved config and groups. `None` for a raw transformation.
        leaf_ids: The `id` of each trained leaf as it was given. While that model lives, these tell
            which of its parts the optimizer was built on.
    """

    transformation: optax.GradientTransformationExtraArgs
    given: optax.GradientTransformation | optax.MultiSteps | Recipe
    wrt: FilterLike
    trained: tuple[int, ...]
    structure: Structure
    size: int
    recipe: Recipe | None
    leaf_ids: tuple[int, ...]


class Optimizer(eqx.Module):
    """An optax transformation with its state. It passes through `jit`, `vmap` and `scan`.

    Attributes:
        opt_state: The transformation's state.
        step: The number of updates made.
        master: Float32 copies of the trained leaves that are narrower than that, by position.
        blueprint: All that stays the same from step to step.

    Example:
        ```python
        optimizer = Optimizer(model, optax.adam(1e-3))
        model, optimizer = optimizer.update(model, eqx.filter_grad(loss)(model))
        ```
    """

    opt_state: optax.OptState
    step: Int32[Array, ""]
    master: dict[int, Array]
    blueprint: Blueprint = eqx.field(static=True, repr=False)

    def __init__(
        self,
        model: PyTree,
        transformation: optax.GradientTransformation | optax.MultiSteps | Recipe,
        wrt: FilterLike = PARAMETERS,
    ) -> None:
        """Starts the transformation's state on the model's trained leaves.

        Args:
            model: Any pytree with floating-point arrays.
            transformation: Any optax transformation. For a config, call `create_optimizer`.
            wrt: A filter that takes the leaves to train.

        Raises:
            TypeError: `transformation` is not an optax transformation.
            ValueError: `wrt` takes nothing, or the transformation cannot train a model from the
                gradient of a batch. The message says how to get the same.
        """
        if isinstance(transformation, Recipe):
            recipe = transformation
            trained = recipe.trained
            wrapped = build(recipe)
        elif isinstance(transformation, optax.GradientTransformation | optax.MultiSteps):
            recipe = None
            trained = trainable(wrt, model)
            wrapped = leaving_alone(adapted(transformation), non_trainable(model) & trained)
        else:
            raise TypeError(
                f"Optimizer wraps an optax transformation, not {type(transformation).__name__}. "
                "For a config or a Rule, call create_optimizer(model, config)."
            )
        given = pick(model, sorted(trained))
        leaves = {i: jnp.asarray(leaf) for i, leaf in given.items()}
        self.blueprint = Blueprint(
            transformation=wrapped,
            given=transformation,
            wrt=wrt,
            trained=tuple(leaves),
            structure=jax.tree.structure(model, is_leaf=is_none),
            size=sum(leaf.size for leaf in leaves.values()),
            recipe=recipe,
            leaf_ids=tuple(map(id, given.values())),
        )
        self.master = {i: widened(leaf) for i, leaf in leaves.items() if is_narrow(leaf)}
        params = only(model, strongly_typed(leaves | self.master))
        self.opt_state = _unshared(wrapped.init(params), params)
        check_takes_mean_gradient(self.opt_state)
        check_sees_the_model(self.opt_state, params)
        self.step = jnp.asarray(0, jnp.int32)

    @property
    def wrt(self) -> FilterLike:
        """The filter that the optimizer was built with."""
        return self.blueprint.wrt

    def partition(self, model: Model) -> tuple[Model, Model]:
        """Splits a model as `eqx.partition` does.

        Args:
            model: One with the structure that the optimizer was built on.

        Returns:
            The trained leaves, and the rest. Differentiating the first alone spends nothing on
            frozen leaves.
        """
        trained = self._trained_leaves(model, "model")
        return only(model, trained), replaced(model, dict.fromkeys(trained))

    def params(self, model: PyTree) -> PyTree:
        """What optax sees as the parameters.

        Args:
            model: One with the structure that the optimizer was built on.

        Returns:
            Its trained leaves at float32 or wider, with `None` for all others.
        """
        leaves = self._trained_leaves(model, "model")
        for i, master in self.master.items():
            # Where the leaf was changed outside the optimizer, its master copy is stale.
            is_current = _bits(master.astype(leaves[i].dtype)) == _bits(leaves[i])
            leaves[i] = jnp.where(is_current, master, widened(leaves[i]))
        return only(model, leaves)

    def eval_model(self, model: Model) -> Model:
        """The model with the weights that this optimizer prescribes for evaluation.

        Those are the average of a schedule-free optimizer, the slow weights of `optax.lookahead`,
        and SAM's weights from before its adversarial steps. Any other optimizer prescribes the
        weights that it trains.

        Args:
            model: The one that the latest `update` returned.

        Returns:
            A model to evaluate or export. Training goes on from the one that was passed.
        """
        trained = self._trained_leaves(model, "model")
        params = pick(self.params(model), trained)
        weights = prescribed_weights(self.opt_state, params, self.blueprint.structure)
        return replaced(model, {i: weights[i].astype(leaf.dtype) for i, leaf in trained.items()})

    def update(self, model: Model, grads: PyTree, **extra: object) -> tuple[Model, "Optimizer"]:
        """Makes one step.

        Args:
            model: One with the structure that the optimizer was built on.
            grads: Its gradient, as `eqx.filter_grad` returns it.
            **extra: Passed to the transformation, such as the `value` that `polyak_sgd` reads.

        Returns:
            The new model and the new optimizer.

        Raises:
            ValueError: A trained leaf has no gradient or one of another shape, or the model has
                another structure.
        """
        params = self.params(model)
        gradients = self._trained_leaves(grads, "gradient")
        _check_shapes(gradients, params)
        descent = only(model, {i: steepest(widened(g)) for i, g in gradients.items()})
        with jax.named_scope(UPDATE_SCOPE):
            updates, opt_state = self.blueprint.transformation.update(
                descent, self.opt_state, params, **extra
            )
        moved = pick(optax.apply_updates(params, updates), self.blueprint.trained)
        master = {i: moved[i] for i in self.master}
        narrow = {i: moved[i].astype(leaf.dtype) for i, leaf in pick(model, master).items()}
        stepped = self.replace(opt_state=opt_state, step=self.step + 1, master=master)
        return replaced(model, strongly_typed(moved | narrow)), stepped

    def replace(self, **fields: object) -> "Optimizer":
        """A copy with some attributes replaced.

        Args:
            **fields: The new values, such as a restored `opt_state`. They are not checked.
        """
        copy = object.__new__(Optimizer)
        vars(copy).update(vars(self), **fields)
        return copy

    def _trained_leaves(self, tree: PyTree, role: str) -> dict[int, Array]:
        """The leaves of a model or a gradient that are trained. `role` names the tree in errors."""
        leaves = leaves_of(tree)
        if len(leaves) != self.blueprint.structure.num_leaves:
            raise ValueError(
                f"This {role} does not have the structure of the model that the optimizer was "
                f"built on: it has {len(leaves)} leaves, not "
                f"{self.blueprint.structure.num_leaves}."
            )
        for i in self.blueprint.trained:
            if leaves[i] is None:
                raise ValueError(
                    f"The {role} is None at {dotted(paths_of(tree)[i])}, which this optimizer "
                    "trains. Leave that leaf out with wrt=, or freeze its group."
                )
        return {i: leaves[i] for i in self.blueprint.trained}


def _check_shapes(gradients: dict[int, Array], params: PyTree) -> None:
    """A gradient of another shape would broadcast, and so reshape the model."""
    for i, leaf in pick(params, gradients).items():
        if gradients[i].shape != leaf.shape:
            raise ValueError(
                f"The gradient of {dotted(paths_of(params)[i])} has shape {gradients[i].shape}, "
                f"not {leaf.shape}. Average per-example gradients before the update."
            )


def _bits(leaf: Array) -> Array:
    """XLA may skip a rounding that only feeds arithmetic, but not one whose bits are read."""
    return jax.lax.bitcast_convert_type(leaf, f"uint{jnp.finfo(leaf.dtype).bits}")


def _unshared(state: optax.OptState, params: PyTree) -> optax.OptState:
    """Some states start as the parameters' own buffers, and one buffer cannot be donated twice."""
    seen = set(map(id, jax.tree.leaves(params)))

    def own(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and id(leaf) in seen:
            return jnp.copy(leaf)
        seen.add(id(leaf))
        return leaf

    return jax.tree.map(own, state)


def create_optimizer(
    model: PyTree, config: OptimizerConfig | Rule, groups: Groups = None
) -> Optimizer:
    """An `Optimizer` for a config or a `Rule`, and its parameter groups.

    Args:
        model: The model to train.
        config: The base rule, with the clip and the leaves to train.
        groups: Parameter groups by name, in the order in which they are tried.

    Returns:
        An optimizer over `create_transformation(model, config, groups)`.

    Raises:
        TypeError: `config` is neither an `OptimizerConfig` nor a `Rule`.
        ValueError: A filter takes nothing, or a group asks for what its rule does not have.

    Example:
        ```python
        config = OptimizerConfig(optimizer_type="adamw", learning_rate=1e-3, weight_decay=0.1)
        groups = {"encoder": ParamGroup(PathContains("encoder"), ratio=0.1)}
        optimizer = create_optimizer(model, config, groups)
        ```
    """
    return Optimizer(model, resolve(model, config, groups), config.wrt)


def current_learning_rate(optimizer: Optimizer, group: str = DEFAULT) -> Float[Array, ""]:
    """The rate that the last update applied; before any update, the schedule at 0.

    Args:
        optimizer: One whose rate `optax.inject_hyperparams` holds, as `create_optimizer` arranges.
        group: The name of a parameter group.

    Returns:
        The rate. In a `switch_at`, a branch with no injected rate gives its line search's step
        size, or NaN.

    Raises:
        ValueError: The state holds no rate, or the group is unknown or frozen.
    """
    rates = applied_rates(optimizer.opt_state)
    if not rates:
        raise ValueError(
            "This optimizer's state holds no injected learning rate. Build it with "
            "create_optimizer, or wrap its factory in optax.inject_hyperparams."
        )
    if group == DEFAULT and len(rates) == 1:
        return next(iter(rates.values()))
    if group not in rates:
        raise ValueError(
            f"Group {group!r} is unknown or frozen. These have a rate: {', '.join(rates)}."
        )
    return rates[group]
