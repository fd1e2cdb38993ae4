"""The interface that every kind of step has, and what the kinds share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import optax
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray, PyTree

from .._arrays import Skeleton
from .._experiment.hooks import call_hook, keywords_of
from ..optim import Optimizer
from ..optim._buffers import leaving_alone
from ..optim._evaluation import prescribed_weights, prescribes_weights
from ..optim._groups import DEFAULT
from ..optim._leaves import widened
from ..optim._state import applied_rates
from .outputs import CheckedLoss, checked_loss, new_layer_state
from .state import Context, TrainState
from .task import Task

Owner: TypeAlias = tuple[str, ...]
"""An optimizer's path in the dict of manual mode. The one optimizer of other modes has `()`."""


class MicroBatch(NamedTuple):
    """What differs from one call of the hook to the next."""

    batch: PyTree
    key: PRNGKeyArray | None
    step: Int32[Array, ""]
    objective_changed: Bool[Array, ""]  # Since the step before, whose gradient is then of no use.


class Proposal(NamedTuple):
    """What a rule makes of one micro-batch. The guard decides whether it counts."""

    state: TrainState  # With all that the hook changed.
    gradients: list[Array]  # Still to be applied. Empty for a rule that updates in the hook.
    loss: Float[Array, ""]
    weight: Float[Array, ""] | None
    terms: dict[str, Array]


class Stages(NamedTuple):
    """A rule's two traced functions, for one form of batch.

    Attributes:
        propose: From the state, the context and a micro-batch to a `Proposal`.
        apply: From a proposal and its gradients' squared norm to the state after the step.
        buffers: The positions in `TrainState.params` that get no gradient by construction.
    """

    propose: Callable[[TrainState, Context, MicroBatch], Proposal]
    apply: Callable[[Proposal, Float[Array, ""]], TrainState]
    buffers: Collection[int]


def named_optimizers(tree: PyTree) -> dict[Owner, Optimizer]:
    """Each optimizer by its path, in the order of the tree's leaves."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not isinstance(node, dict))
    return {tuple(entry.key for entry in path): optimizer for path, optimizer in found}


def already_applied(proposal: Proposal, squared_norm: Float[Array, ""]) -> TrainState:
    """The `apply` of a rule whose `propose` makes the whole update."""
    return proposal.state


@dataclasses.dataclass(frozen=True, eq=False)
class StepRule(abc.ABC):
    """One kind of step: how a micro-batch becomes a new state.

    Attributes:
        task: The experiment and the model.
        optimizers: The `Optimizer`, or the dict of them, without its arrays.
        trained: For each optimizer, where each leaf that it trains is in `TrainState.params`.
    """

    task: Task
    optimizers: Skeleton
    trained: Mapping[Owner, Mapping[int, int]]

    hook: ClassVar[str] = "loss"
    """The hook that a step calls."""
    has_gradients: ClassVar[bool] = False
    """Whether `propose` leaves the update to `apply`, so that gradients can be accumulated."""
    reuses_gradients: ClassVar[bool] = False
    """Whether a step reads `MicroBatch.objective_changed`."""

    @abc.abstractmethod
    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        """Traces the hook on inputs of these types, and returns the step for them."""

    @property
    def keywords(self) -> set[str]:
        """Those that the hook declares."""
        return keywords_of(self.task.experiment, self.hook)

    def named(self, optimizer_leaves: list[Array]) -> dict[Owner, Optimizer]:
        return named_optimizers(self.optimizers.fill(optimizer_leaves))

    def rates(self, optimizer_leaves: list[Array]) -> dict[str, Array]:
        """The learning rates that the last update applied, by their names in the history."""
        named = {}
        for owner, optimizer in self.named(optimizer_leaves).items():
            rates = applied_rates(optimizer.opt_state)
            has_no_groups = len(rates) == 1 and not optimizer.blueprint.recipe
            for group, rate in rates.items():
                path = owner if has_no_groups or group == DEFAULT else (*owner, group)
                named["/".join(("learning_rate", *path))] = rate
        return named

    @functools.cached_property
    def prescribes_weights(self) -> bool:
        """Whether an optimizer is to be evaluated at other weights than it trains."""
        return prescribes_weights(self.optimizers.fill(range(len(self.optimizers.holes))))

    def prescribed_params(self, state: TrainState) -> list[Array]:
        """The parameters to evaluate, such as the average of a schedule-free optimizer."""
        params = list(state.params)
        if not self.prescribes_weights:
            return params
        for owner, optimizer in self.named(state.optimizer).items():
            if not prescribes_weights(optimizer.opt_state):
                continue
            places = self.trained[owner]
            own = {i: widened(params[place]) for i, place in places.items()} | optimizer.master
            for i, weight in prescribed_weights(optimizer.opt_state, own).items():
                params[places[i]] = weight.astype(params[places[i]].dtype)
        return params

    def _wrapped(
        self,
        wrap: Callable[
            [Owner, optax.GradientTransformationExtraArgs], optax.GradientTransformationExtraArgs
        ],
    ) -> Skeleton:
        """The optimizers, each with a wrapper around its transformation."""

        def rewrapped(path: jax.tree_util.KeyPath, optimizer: Optimizer) -> Optimizer:
            owner = tuple(entry.key for entry in path)
            transformation = wrap(owner, optimizer.blueprint.transformation)
            blueprint = dataclasses.replace(optimizer.blueprint, transformation=transformation)
            return optimizer.replace(blueprint=blueprint)

        numbered = self.optimizers.fill(range(len(self.optimizers.holes)))
        is_optimizer = lambda node: isinstance(node, Optimizer)  # noqa: E731
        return Skeleton.of(jax.tree.map_with_path(rewrapped, numbered, is_leaf=is_optimizer))[0]

    def _sparing(self, buffers: Collection[int]) -> Skeleton:
        """The optimizers, made to leave these parameters alone where they have no gradient."""

        def wrap(
            owner: Owner, transformation: optax.GradientTransformationExtraArgs
        ) -> optax.GradientTransformationExtraArgs:
            positions = [i for i, place in self.trained[owner].items() if place in buffers]
            return leaving_alone(transformation, positions, unless_reached=True)

        return self._wrapped(wrap)

    def _call_hook(
        self, state: TrainState, context: Context, micro_batch: MicroBatch, *leading: PyTree
    ) -> object:
        return call_hook(
            self.task.fields.traced(context.device),
            self.hook,
            *leading,
            self.task.for_hooks(micro_batch.batch),
            key=micro_batch.key,
            state=self.task.layer_state.fill(state.layer_state),
            step=micro_batch.step,
            training=True,
        )

    def _loss(
        self, params: list[Array], state: TrainState, context: Context, micro_batch: MicroBatch
    ) -> tuple[Float[Array, ""], Proposal]:
        """The loss at these parameters, in the form that `jax.grad(has_aux=True)` takes."""
        if self.task.is_stateful and "state" not in self.keywords:
            new_layer_state(self.task, None, [], self.hook)  # Raises, before the hook fails worse.
        model = self.task.for_hooks(self.task.model.fill([*params, *context.frozen]))
        loss = checked_loss(self._call_hook(state, context, micro_batch, model), self.hook)
        return loss.value, self._proposal(loss, state)

    def _proposal(self, loss: CheckedLoss, state: TrainState) -> Proposal:
        layer_state = new_layer_state(self.task, loss.state, state.layer_state, self.hook)
        state = state._replace(layer_state=layer_state)
        return Proposal(state, [], loss.value, loss.weight, loss.terms)
