"""The optimizer as one pytree that updates a whole model."""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int32, PyTree

from .._core.trees import (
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
from ._buffers import leaving_alone, non_trainable
from ._evaluation import keeping_slow_weights, prescribed_weights
from ._filters import PARAMETERS, FilterLike, trainable
from ._groups import DEFAULT, Groups, Recipe, resolve
from ._rules import OptimizerConfig, Rule
from ._state import applied_rates
from ._transformation import build

Model = TypeVar("Model")


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """An optimizer's static part. It is compared by identity, so `jit` hashes it at no cost."""

    transformation: optax.GradientTransformationExtraArgs
    given: optax.GradientTransformation | Recipe
    wrt: FilterLike
    trained: tuple[int, ...]
    structure: Any  # Of the model, with `None` as a leaf.
    size: int  # Of the trained leaves, in elements.
    recipe: Recipe | None
    # The `id` of each trained leaf as it was given. While that model lives, these tell which of its
    # parts the optimizer was built on.
    leaf_ids: tuple[int, ...]


class Optimizer(eqx.Module):
    """An optax transformation with its state. It passes through `jit`, `vmap` and `scan`.

    Attributes:
        opt_state: The transformation's state.
        step: The number of updates made.
        master: Float32 copies of the trained leaves that are narrower than that.
    """

    opt_state: optax.OptState
    step: Int32[Array, ""]
    master: dict[int, Array]
    blueprint: Blueprint = eqx.field(static=True, repr=False)

    def __init__(
        self,
        model: PyTree,
        transformation: optax.GradientTransformation | Recipe,
        wrt: FilterLike = PARAMETERS,
    ) -> None:
        if isinstance(transformation, Recipe):
            recipe, trained, update = transformation, transformation.trained, build(transformation)
        elif isinstance(transformation, optax.GradientTransformation):
            recipe, trained = None, trainable(wrt, model)
            update = keeping_slow_weights(transformation)
            update = leaving_alone(update, non_trainable(model) & trained)
        else:
            raise TypeError(
                f"Optimizer wraps an optax transformation, not {type(transformation).__name__}. "
                "For a config or a Rule, call create_optimizer(model, config)."
            )
        given = pick(model, sorted(trained))
        leaves = {i: jnp.asarray(leaf) for i, leaf in given.items()}
        self.blueprint = Blueprint(
            transformation=update,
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
        self.opt_state = _unshared(update.init(params), params)
        self.step = jnp.asarray(0, jnp.int32)

    @property
    def wrt(self) -> FilterLike:
        """The filter that the optimizer was built with."""
        return self.blueprint.wrt

    def partition(self, model: Model) -> tuple[Model, Model]:
        """The trained leaves and the rest, as `eqx.partition` gives them.

        Differentiating the first alone spends nothing on frozen leaves.
        """
        trained = self._trained_leaves(model, "model")
        return only(model, trained), replaced(model, dict.fromkeys(trained))

    def params(self, model: PyTree) -> PyTree:
        """What optax sees as the parameters: the trained leaves, at float32 or wider."""
        leaves = self._trained_leaves(model, "model")
        for i, master in self.master.items():
            # Where the leaf was changed outside the optimizer, its master copy is stale.
            current = _bits(master.astype(leaves[i].dtype)) == _bits(leaves[i])
            leaves[i] = jnp.where(current, master, widened(leaves[i]))
        return only(model, leaves)

    def eval_model(self, model: Model) -> Model:
        """The model with the weights that this optimizer prescribes for evaluation.

        Those are the average of a schedule-free optimizer and the slow weights of
        `optax.lookahead`. Any other optimizer prescribes the weights that it trains.
        """
        trained = self._trained_leaves(model, "model")
        weights = prescribed_weights(self.opt_state, pick(self.params(model), trained))
        return replaced(model, {i: weights[i].astype(leaf.dtype) for i, leaf in trained.items()})

    def update(self, model: Model, grads: PyTree, **extra: Any) -> tuple[Model, "Optimizer"]:
        """One step, from gradients as `eqx.filter_grad` returns them. `extra` goes to optax."""
        params = self.params(model)
        gradients = self._trained_leaves(grads, "gradient")
        for i, leaf in pick(params, gradients).items():
            if gradients[i].shape != leaf.shape:  # It would broadcast, and reshape the model.
                raise ValueError(
                    f"The gradient of {dotted(paths_of(model)[i])} has shape {gradients[i].shape}, "
                    f"not {leaf.shape}. Average per-example gradients before the update."
                )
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

    def replace(self, **fields: Any) -> "Optimizer":
        """A copy with some attributes replaced, such as a restored `opt_state`."""
        copy = object.__new__(Optimizer)
        vars(copy).update(vars(self), **fields)
        return copy

    def _trained_leaves(self, tree: PyTree, role: str) -> dict[int, Any]:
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


UPDATE_SCOPE = "optimizer_update"
"""Names the update's operations in a traced program."""


def steepest(gradient: Array) -> Array:
    """JAX's gradient of a complex parameter is the conjugate of the direction of ascent."""
    return gradient.conj() if jnp.iscomplexobj(gradient) else gradient


def _bits(leaf: Array) -> Array:
    """XLA may skip a rounding that only feeds arithmetic, but not one whose bits are read."""
    return jax.lax.bitcast_convert_type(leaf, f"uint{jnp.finfo(leaf.dtype).bits}")


def _unshared(state: optax.OptState, params: PyTree) -> optax.OptState:
    """Some states start as the parameters' own buffers, and one buffer cannot be donated twice."""
    seen = set(map(id, jax.tree.leaves(params)))

    def own(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and id(leaf) in seen:
            return jnp.copy(leaf)
        seen.add(id(leaf))
        return leaf

    return jax.tree.map(own, state)


def create_optimizer(
    model: PyTree, config: OptimizerConfig | Rule, groups: Groups = None
) -> Optimizer:
    """An `Optimizer` over `create_transformation(model, config, groups)`."""
    return Optimizer(model, resolve(model, config, groups), config.wrt)


def current_learning_rate(optimizer: Optimizer, group: str = DEFAULT) -> Float[Array, ""]:
    """The rate that the last update applied; before any update, the schedule at 0.

    In a `switch_at`, a branch with no injected rate gives its line search's step size, or NaN.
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
