"""The three kinds of step. Each proposes a change from a batch; the fused loop may apply it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray, PyTree

from .._arrays import Skeleton
from .._errors import SetupError
from .._experiment.hooks import call_hook, defines, keywords_of
from .._experiment.results import Loss, Step
from ..optim import update_with_line_search
from ..optim._groups import DEFAULT
from ..optim._leaves import only, widened
from ..optim._state import applied_rates, has_line_search, nodes
from .outputs import CheckedLoss, checked_loss, new_layer_state, same_leaves
from .state import Context, TrainState
from .task import Task


class Example(NamedTuple):
    """What differs from one micro-batch to the next."""

    batch: PyTree
    key: PRNGKeyArray | None
    step: Int32[Array, ""]
    objective_changed: Bool[Array, ""]


class Proposal(NamedTuple):
    change: list[Array]  # What must be finite: a gradient, or the parameters that moved.
    optimizer: list[Array]  # The new optimizer, of a step that updates itself.
    layer_state: list[Array]
    loss: Float[Array, ""]
    weight: Float[Array, ""] | None
    terms: dict[str, Array]
    params: Sequence[Array] = ()  # The new parameters, of a step that updates itself.


def named_optimizers(tree: Any) -> dict[tuple[str, ...], Any]:
    """Each optimizer by its path, in the order of the tree's leaves."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not isinstance(node, dict))
    return {tuple(entry.key for entry in path): optimizer for path, optimizer in found}


@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    task: Task
    optimizers: Skeleton

    hook = "loss"

    @property
    def keywords(self) -> set[str]:
        return keywords_of(self.task.experiment, self.hook)

    def propose(self, state: TrainState, context: Context, example: Example) -> Proposal:
        raise NotImplementedError

    def apply(
        self, state: TrainState, proposal: Proposal, squared_norm: Array
    ) -> tuple[list[Array], list[Array]]:
        """The new parameters and optimizer."""
        return list(proposal.params), proposal.optimizer

    def rates(self, optimizer_leaves: list[Array]) -> dict[str, Array]:
        named = {}
        for path, optimizer in named_optimizers(self.optimizers.fill(optimizer_leaves)).items():
            rates = applied_rates(optimizer.opt_state)
            for group, rate in rates.items():
                is_whole = group == DEFAULT or (len(rates) == 1 and not optimizer.blueprint.recipe)
                named["/".join(("learning_rate", *path, *([] if is_whole else [group])))] = rate
        return named

    def _call(self, state: TrainState, context: Context, example: Example, *leading: Any) -> Any:
        return call_hook(
            self.task.fields.traced(context.device),
            self.hook,
            *leading,
            self.task.for_hooks(example.batch),
            key=example.key,
            state=self.task.layer_state.fill(state.layer_state),
            step=example.step,
            training=True,
        )

    def _loss(
        self, model: PyTree, state: TrainState, context: Context, example: Example
    ) -> tuple[Array, Proposal]:
        if self.task.is_stateful and "state" not in self.keywords:
            new_layer_state(self.task, None, [], self.hook)
        result = self._call(state, context, example, self.task.for_hooks(model))
        loss = checked_loss(result, self.hook)
        return loss.value, self._proposal(loss, state)

    def _proposal(self, loss: CheckedLoss, state: TrainState) -> Proposal:
        layer_state = new_layer_state(self.task, loss.state, state.layer_state, self.hook)
        return Proposal([], [], layer_state, loss.value, loss.weight, loss.terms)


class Automatic(Mode):
    def propose(self, state: TrainState, context: Context, example: Example) -> Proposal:
        def objective(params: list[Array]) -> tuple[Array, Proposal]:
            model = self.task.model.fill([*params, *context.frozen])
            return self._loss(model, state, context, example)

        grads, proposal = jax.grad(objective, has_aux=True)(state.params)
        return proposal._replace(change=list(map(widened, grads)))

    def apply(
        self, state: TrainState, proposal: Proposal, squared_norm: Array
    ) -> tuple[list[Array], list[Array]]:
        optimizer = self.optimizers.fill(state.optimizer)
        shape = self.task.model.fill([None] * len(self.task.model.holes))
        trained = optimizer.blueprint.trained
        params, grads = (
            only(shape, dict(zip(trained, leaves, strict=True)))
            for leaves in (state.params, proposal.change)
        )
        known = {"squared_norm": squared_norm} if optimizer.blueprint.recipe else {}
        params, optimizer = optimizer.update(params, grads, value=proposal.loss, **known)
        return jax.tree.leaves(params), jax.tree.leaves(optimizer)


class LineSearch(Mode):
    def propose(self, state: TrainState, context: Context, example: Example) -> Proposal:
        @jax.jit
        def evaluate(params: list[Array]) -> tuple[Array, Proposal]:
            model = self.task.model.fill([*params, *context.frozen])
            return self._loss(model, state, context, example)

        def params_of(model: PyTree) -> list[Array]:
            return self.task.model.take(model)[: len(state.params)]

        optimizer = self.optimizers.fill(state.optimizer)
        model, optimizer, loss = update_with_line_search(
            self.task.model.fill([*state.params, *context.frozen]),
            optimizer,
            lambda model: evaluate(params_of(model))[0],
            objective_changed=example.objective_changed | _moves_after_search(optimizer.opt_state),
        )
        params = params_of(model)
        # XLA drops this evaluation where the loss has neither terms nor layer state.
        return evaluate(state.params)[1]._replace(
            change=params,
            params=params,
            optimizer=jax.tree.leaves(optimizer),
            loss=loss,
            weight=None,
        )


def _moves_after_search(state: Any) -> bool:
    """Whether a chain goes on after a line search, which makes its stored gradient stale."""
    for _, node in nodes(state, tuple):
        leading = node[:-1]  # A chain's state is a plain tuple, and any other a named one.
        if (type(node) is tuple and has_line_search(leading)) or _moves_after_search(list(node)):
            return True
    return False


class Manual(Mode):
    hook = "train_step"

    def propose(self, state: TrainState, context: Context, example: Example) -> Proposal:
        model = self.task.model.fill(state.params)
        step = self._call(state, context, example, model, self.optimizers.fill(state.optimizer))
        if not isinstance(step, Step):
            raise SetupError(
                "train_step() must return sx.Step(model, optimizers, loss), not a "
                f"{type(step).__name__}."
            )
        loss = checked_loss(Loss(step.loss, terms=step.terms, state=step.state), self.hook)
        returned = "that train_step() returned"
        params = same_leaves(self.task.model, step.model, state.params, f"The model {returned}")
        optimizer = same_leaves(
            self.optimizers, step.optimizers, state.optimizer, f"The dict {returned}"
        )
        moved = _replaced(self.task.model.take(step.model), state.params)
        stepped = _replaced(self.optimizers.take(step.optimizers), state.optimizer)
        if optimizer and bool(moved) != bool(stepped):
            raise SetupError(
                f"train_step() returned the {'optimizers' if moved else 'model'} that it was "
                "given. Optimizer.update changes nothing in place: return both of its results."
            )
        # What passed through is not checked, as it may be a mask that holds -inf.
        change = [loss.value, *map(jnp.asarray, moved)]
        return self._proposal(loss, state)._replace(
            change=change, params=params, optimizer=optimizer
        )


def _replaced(new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [after for after, before in zip(new, old, strict=True) if after is not before]


def mode_for(task: Task, optimizers: PyTree) -> Mode:
    skeleton, _ = Skeleton.of(optimizers)
    if defines(task.experiment, "train_step"):
        return Manual(task, skeleton)
    return (LineSearch if has_line_search(optimizers.opt_state) else Automatic)(task, skeleton)
