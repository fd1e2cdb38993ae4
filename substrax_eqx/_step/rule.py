"""The interface that every kind of step has, and what the kinds share."""

import abc
import dataclasses
from collections.abc import Callable, Collection
from typing import ClassVar, NamedTuple

from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray, PyTree

from .._experiment.hooks import call_hook, keywords_of
from .optimizers import Optimizers
from .outputs import CheckedLoss, checked_loss, new_layer_state
from .state import Context, TrainState
from .task import Task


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
    trains_all_params: ClassVar[bool] = True
    """False where `TrainState.params` also holds what the step merely may change."""
    reuses_gradients: ClassVar[bool] = False
    """Whether a step reads `MicroBatch.objective_changed`."""

    @abc.abstractmethod
    def stages(self, state: TrainState, context: Context, micro_batch: MicroBatch) -> Stages:
        """Traces the hook on inputs of these types, and returns the step for them."""

    @property
    def keywords(self) -> set[str]:
        """Those that the hook declares."""
        return keywords_of(self.task.experiment, self.hook)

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
