"""Why a step was refused. It is found by running that step again, so the loop pays nothing."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._compile.debugging import checks_values
from .._compile.program import Program
from .._core.trees import dotted, plain_path
from .._data.batches import Form
from .._loop.observer import NEVER
from .._loop.rounds import StepBatch
from .._loop.step_errors import on_host, per_step
from .._loop.trainee import Refusal
from .._progress.snapshot import Snapshot
from .._step.average import holds, is_layer_state
from .._step.examination import Faults
from .._step.finite import is_inexact
from .._step.inputs import TRAINING_KEYS, Control, keys_from
from .._step.state import TrainState
from .._step.task import Task
from .assembly.loop import SKIP_LIMIT, streak_limit
from .assembly.plan import Plan

_MOST_LEAVES_SHOWN = 5


class _Cause(enum.Enum):
    """Where the trouble began. The value is the advice, with a place for the leaves."""

    DATA = (
        "The batch holds a NaN or an infinity, in {}. Clean the data, or replace those entries "
        "before the loss computes with them. on_nonfinite='skip' leaves out such steps."
    )
    START = "There was a NaN before the step began, in {}. Give it a finite value."
    LOSS = (
        "The batch and the weights are finite, so the loss overflowed or left its domain, as "
        "log(0) does. That reaches {}. If the loss was growing, lower the learning rate or clip "
        "the gradient. Otherwise, jax.debug_nans(True) stops at the line."
    )
    GRADIENT = (
        "That is the gradient of {}. Look for a point without a derivative, such as a norm or a "
        "square root at 0, or for a NaN in the unused branch of a jnp.where. "
        "jax.debug_nans(True) stops at the line."
    )
    STATE = (
        "The step wrote a NaN or an infinity to {}. Look at the code that writes it, for a "
        "division by zero or for the variance of one row or of huge values."
    )
    UPDATE = (
        "It wrote a NaN or an infinity to {}. Lower the learning rate, clip the gradient, or check "
        "the optimizer's settings, such as an eps of 0."
    )
    INNER_UPDATE = (
        "The step wrote a NaN or an infinity to {}. Lower the learning rate or clip the gradient, "
        "or find the line with jax.debug_nans(True)."
    )
    AFTER_UPDATE = "It wrote a NaN or an infinity to {}. jax.debug_nans(True) stops at the line."
    UNKNOWN = (
        "Running the step again showed no cause. Lower the learning rate, clip the gradient, or "
        "pass on_nonfinite='skip'."
    )


_SUBJECTS = {
    _Cause.GRADIENT: "the gradient",
    _Cause.STATE: "the state",
    _Cause.UPDATE: "the update",
    _Cause.AFTER_UPDATE: "the result of after_update()",
}


class _Finding(NamedTuple):
    cause: _Cause
    leaves: Sequence[str]
    micro_batch: int | None = None  # The first of the step at which it showed.


class Diagnosis(NamedTuple):
    """The message and the attributes of a `DivergenceError`."""

    message: str
    attributes: Mapping[str, object]


def diagnose(plan: Plan, last_good: Snapshot, refusal: Refusal) -> Diagnosis:
    """Explains the refusal of the step after `last_good`.

    Raises:
        FloatingPointError: Under `jax.debug_nans`, from the hook's line that made the NaN.
    """
    replay = _Replay(plan, last_good, refusal)
    attributes = {"step": replay.step, "batch": per_step(replay.on_host), "key": replay.keys()}
    if checks_values():
        try:
            with jax.disable_jit():
                replay.faults()
        except FloatingPointError as error:
            vars(error).update(attributes)
            raise
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            finding = replay.finding()
    except Exception:  # It may have run out of memory, say, which must not cost the user the run.
        finding = _Finding(_Cause.UNKNOWN, [])
    message = _message(plan, replay.step, refusal.loss, finding)
    return Diagnosis(message, attributes | {"leaves": list(finding.leaves)})


class _Replay:
    """A refused step, with all its inputs."""

    def __init__(self, plan: Plan, last_good: Snapshot, refusal: Refusal) -> None:
        self.step = last_good.progress.step + 1
        self._plan = plan
        self._state = last_good.state
        self._context = plan.evaluator.context_at(last_good)
        self._refusal = refusal
        self._position = (self.step - 1) * plan.horizon.accum
        self._first_key = self._position + last_good.progress.offset.keys
        self._batches: list[StepBatch] = refusal.round.batches_of(refusal.steps_before)
        self.on_host = [on_host(batch.arrays) for batch in self._batches]

    def keys(self) -> Array | list[Array]:
        """What the hook got, or would have got, as `key`."""
        bits = on_host(self._context.key_bits)
        context = self._context._replace(key_bits=bits)
        return per_step(
            list(keys_from(context, TRAINING_KEYS, self._first_key, len(self._batches)))
        )

    def faults(self) -> list[Faults]:
        """Those after each micro-batch."""
        training = self._plan.training
        round_ = self._refusal.round
        carry = training.carry(self._state, streak=0)
        programs: dict[Form, Program] = {}
        found = []
        for i, (block, batch) in enumerate(self._batches):
            control = Control(
                position=self._position + i,
                first_key=self._first_key + i,
                size=1,
                first_step=self.step - self._refusal.steps_before,
                streak_limit=1,
                reuse_from=NEVER,
            )
            inputs = (carry, self._context, round_.schedules, np.array(control, np.int32), batch)
            if block.form not in programs:
                programs[block.form] = training.examination_of(block, inputs)
            pending, faults = programs[block.form](*inputs)
            carry = carry._replace(pending=jax.tree.map(_placed_like, pending, carry.pending))
            found.append(faults)
        return found

    def finding(self) -> _Finding:
        """The earliest stage of the step at which something was not finite."""
        all_faults: list[Faults] = jax.device_get(self.faults())
        for i, faults in enumerate(all_faults):
            if finding := self._in_hook(faults, i):
                return finding
        if leaves := self._flagged(all_faults[-1].updated):
            return _Finding(_Cause.UPDATE, leaves)
        if leaves := self._flagged(all_faults[-1].applied):
            return _Finding(_Cause.AFTER_UPDATE, leaves)
        return _Finding(_Cause.UNKNOWN, [])

    def _in_hook(self, faults: Faults, i: int) -> _Finding | None:
        """What went wrong in the call of the hook on micro-batch `i`, if anything did."""
        names = self._plan.task.model.names
        pairs = zip(self._plan.training.rule.trained, faults.gradients, strict=False)
        gradients = [names[place] for place, flag in pairs if flag]
        written = self._flagged(faults.proposed)
        state = self._flagged(TrainState.of_model([], faults.proposed.layer_state))
        if not (faults.loss or gradients or written):
            return None
        # An infinity beside a finite loss is more likely a mask than the cause.
        is_bad = _is_not_finite if faults.loss else jnp.isnan
        form = self._batches[i].block.form
        if leaves := _holding(is_bad, form.names, jax.tree.leaves(self.on_host[i])):
            return _Finding(_Cause.DATA, leaves, i)
        if faults.loss and (leaves := self._nans_at_start()):
            return _Finding(_Cause.START, leaves, i)
        if faults.loss:
            return _Finding(_Cause.LOSS, [*state, *gradients] or written, i)
        if gradients:
            return _Finding(_Cause.GRADIENT, [*gradients, *state], i)
        if state:
            return _Finding(_Cause.STATE, state, i)
        return _Finding(_Cause.INNER_UPDATE, written, i)

    def _flagged(self, flags: TrainState) -> list[str]:
        task = self._plan.task
        optimizer = [f"optimizer.{name}" for name in self._plan.optimizers.skeleton.names]
        pairs = [
            *zip(task.model.names, flags.params, strict=False),
            *zip(_state_names(task), flags.layer_state, strict=False),
            *zip(optimizer, flags.optimizer, strict=False),
        ]
        return [name for name, flag in pairs if flag]

    def _nans_at_start(self) -> list[str]:
        task = self._plan.task
        names = [*task.model.names, *_state_names(task), *task.fields.skeleton.names]
        weights = [*self._state.params, *self._context.frozen, *self._state.layer_state]
        return _holding(jnp.isnan, names, [*weights, *self._context.device])


def _placed_like(array: Array, like: Array) -> Array:
    return jax.device_put(array, like.sharding) if like.committed else array


def _is_not_finite(array: Array) -> Array:
    return ~jnp.isfinite(array)


def _holding(
    is_bad: Callable[[Array], Array], names: Sequence[str], arrays: Sequence[Array]
) -> list[str]:
    """The names of the arrays that have such an entry."""
    pairs = zip(names, arrays, strict=True)
    return [name for name, array in pairs if is_inexact(array) and is_bad(array).any()]


def _state_names(task: Task) -> list[str]:
    """A layer's state is named by the path of its `StateIndex`, as its own path tells nothing."""
    names = [f"state.{name}".rstrip(".") for name in task.layer_state.names]
    numbered = task.layer_state.fill(range(len(names)))
    model = task.model.fill(range(len(task.model.holes)))
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, eqx.nn.StateIndex))
    indices = [(path, node) for path, node in nodes if isinstance(node, eqx.nn.StateIndex)]
    for state in filter(is_layer_state, jax.tree.leaves(numbered, is_leaf=is_layer_state)):
        for path, index in indices:
            if holds(state, index):
                for inner, position in jax.tree.leaves_with_path(state.get(index)):
                    names[position] = dotted(("state", *plain_path(path), *plain_path(inner)))
    return names


def _message(plan: Plan, step: int, loss: float, finding: _Finding) -> str:
    what = f"The loss is {loss:.4g}"
    if math.isfinite(loss):
        what += f", but {_SUBJECTS.get(finding.cause, 'the gradient or the update')} is not finite"
    where = f"step {step}"
    if plan.horizon.accum > 1 and finding.micro_batch is not None:
        where += f", on its batch[{finding.micro_batch}]"
    shown = ", ".join(finding.leaves[:_MOST_LEAVES_SHOWN]) or "no other array"
    if (left := len(finding.leaves) - _MOST_LEAVES_SHOWN) > 0:
        shown += f" and {left} more"
    sentences = [f"{what} at {where}.", finding.cause.value.format(shown)]
    if streak_limit(plan) == SKIP_LIMIT:
        sentences.insert(1, f"That makes {SKIP_LIMIT} skipped steps in a row.")
    sentences.append("See `.batch`, `.key` and `.leaves`. The last good run is `.run`.")
    return " ".join(sentences)
