"""The interface that every kind of step has, and what the kinds share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Int32, PRNGKeyArray, PyTree

from .._experiment.hooks import call_hook, keywords_of
from .optimizers import Optimizers
from .outputs import CheckedLoss, checked_loss, new_layer_state
from .state import Context, TrainState
from .statistics import NO_STATISTICS, Measurements, Statistics
from .task import Task


class MicroBatch(NamedTuple):
    """What differs from one call of the hook to the next."""

    batch: PyTree
    key: PRNGKeyArray | None
    step: Int32[Array, ""]
    objective_changed: Bool[Array, ""]  # Since the step before, whose gradient is then of no use.
    rows: ArrayLike = 1  # The weight of a mean over the batch that states none.


class Proposal(NamedTuple):
    """What a rule makes of one micro-batch. The guard decides whether it counts."""

    state: TrainState  # With all that the hook changed.
    gradients: list[Array]  # Still to be applied. Empty for a rule that updates in the hook.
    loss: Float[Array, ""]
    weight: Float[Array, ""] | None
    terms: dict[str, Array]
    statistics: Statistics = NO_STATISTICS  # Of the loss's metrics.
    gradient_norm: Float[Array, ""] | None = None  # Of one that `propose` has applied already.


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


def already_applied(proposal: Proposal, squared_norm: Float[Array, ""]) -> TrainState:
    """The `apply` of a rule whose `propose` makes the whole update."""
    return proposal.state


@dataclasses.dataclass(frozen=True, eq=False)
class StepRule(abc.ABC):
    """One kind of step: how a micro-batch becomes a new state.

    Attributes:
        task: The experiment and the model.
        optimizers: The structure of the optimizers.
    """

    task: Task
    optimizers: Optimizers

    hook: ClassVar[str] = "loss"
    """The hook that a step calls."""
    has_gradients: ClassVar[bool] = False
    """Whether `propose` leaves the update to `apply`, so that gradients can be accumulated."""
    takes_gradient: ClassVar[bool] = True
    """Whether the trainer sees the gradient, and so can record its norm."""
    trains_all_params: ClassVar[bool] = True
    """False where `TrainState.params` also holds what the hook merely may change."""
    reuses_gradients: ClassVar[bool] = False
    """Whether a step reads `MicroBatch.objective_changed`."""

    @abc.abstractmethod
    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        """Traces the hook on inputs of these types, and returns the step for them."""

    @abc.abstractmethod
    def stages_sparing(self, buffers: Collection[int]) -> Stages:
        """The step with these as its buffers. It traces nothing."""

    @functools.cached_property
    def trained(self) -> Sequence[int]:
        """The places in `TrainState.params` of what is trained. `after_update` changes the rest."""
        return sorted({i for places in self.optimizers.places.values() for i in places.values()})

    def with_trained(self, state: TrainState, trained: Sequence[Array]) -> list[Array]:
        """The state's parameters, with these arrays in the places of the trained ones."""
        given = dict(zip(self.trained, trained, strict=True))
        return [given.get(i, array) for i, array in enumerate(state.params)]

    @property
    def keywords(self) -> set[str]:
        """Those that the hook declares."""
        return keywords_of(self.task.experiment, self.hook)

    def _call_hook(
        self, state: TrainState, context: Context, micro_batch: MicroBatch, *leading: PyTree
    ) -> object:
        if self.task.has_stateful_layers and "state" not in self.keywords:
            new_layer_state(self.task, None, [], self.hook)  # Raises, before the hook fails worse.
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
        self, trained: list[Array], state: TrainState, context: Context, micro_batch: MicroBatch
    ) -> tuple[Float[Array, ""], Proposal]:
        """The loss at these trained leaves, in the form that `jax.grad(has_aux=True)` takes."""
        params = self.with_trained(state, trained)
        model = self.task.for_hooks(self.task.model.fill([*params, *context.frozen]))
        loss = checked_loss(self._call_hook(state, context, micro_batch, model), self.hook)
        return loss.value, self._proposal(loss, state, micro_batch)

    def _proposal(self, loss: CheckedLoss, state: TrainState, micro_batch: MicroBatch) -> Proposal:
        layer_state = new_layer_state(self.task, loss.state, state.layer_state, self.hook)
        state = state._replace(layer_state=layer_state)
        measurements = Measurements(micro_batch.rows)
        measurements.add_all(loss.metrics, self.hook)
        return Proposal(state, [], loss.value, loss.weight, loss.terms, measurements.statistics())
