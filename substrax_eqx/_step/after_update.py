"""The hook `after_update`: calling it in a step, and finding out what it changes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray, PyTree

from .._compile.control_flow import opened
from .._compile.debugging import NEEDS_VALUES, is_eager, tracing_unseen
from .._compile.freshness import afresh
from .._compile.lineage import Change, Lineage
from .._core.arrays import Skeleton, abstract
from .._core.errors import SetupError
from .._experiment.device_fields import DeviceFields
from .._experiment.experiment import Experiment
from .._experiment.hooks import call_hook, keywords_of
from .outputs import same_leaves
from .state import Context, TrainState, Weights
from .task import Task, split_arrays

HOOK = "after_update"


def after_update_of(task: Task) -> Callable[..., TrainState]:
    """The hook as a function from a state, a context, a key and a step to the next state."""

    def after_update(
        state: TrainState, context: Context, key: PRNGKeyArray | None, step: Int32[Array, ""]
    ) -> TrainState:
        before = Weights([*state.params, *context.frozen], state.layer_state)
        after = _called(
            task.fields, task.model, task.layer_state, before, context.device, key, step
        )
        params = after.params[: len(state.params)]  # `leaves_changed` has put all others there.
        return state._replace(params=params, layer_state=after.layer_state)

    # It writes the weights themselves, as an optimizer does, so it keeps their precision.
    exact = dataclasses.replace(task.numerics, autocasts=False)
    return dataclasses.replace(task, numerics=exact).around_hooks(after_update)


def leaves_changed(experiment: Experiment, model: PyTree, layer_state: PyTree) -> set[int]:
    """The positions of the model's leaves that the hook may change. The arrays may be types."""
    fields, _ = DeviceFields.of(experiment)
    skeleton, arrays = split_arrays(model)
    state_skeleton, state_arrays = split_arrays(layer_state)
    call = afresh(functools.partial(_called, fields, skeleton, state_skeleton))
    key = jax.eval_shape(jax.random.key, 0)
    step = jax.ShapeDtypeStruct((), jnp.int32)
    try:
        with tracing_unseen():
            weights = abstract(Weights(arrays, state_arrays))
            program = opened(jax.make_jaxpr(call)(weights, fields.types, key, step))
    except NEEDS_VALUES:
        if not is_eager():
            raise
        return set(skeleton.holes)
    lineage = Lineage()
    places = enumerate(skeleton.holes)
    return {hole for i, hole in places if lineage.change(program, i) is not Change.NONE}


def _called(
    fields: DeviceFields,
    model: Skeleton,
    layer_state: Skeleton,
    before: Weights,
    device: list[Array],
    key: PRNGKeyArray | None,
    step: Int32[Array, ""],
) -> Weights:
    """All the arrays of the model and of the state, after the hook."""
    returned = call_hook(
        fields.traced(device),
        HOOK,
        model.fill(before.params),
        key=key,
        state=layer_state.fill(before.layer_state),
        step=step,
        training=True,
    )
    state_arrays = before.layer_state
    if "state" in keywords_of(fields.experiment, HOOK):
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise SetupError(
                "after_update() takes `state`, so it must return (model, state), not a "
                f"{type(returned).__name__}."
            )
        returned, state = returned
        subject = "The state that after_update() returned"
        state_arrays = same_leaves(layer_state, state, state_arrays, subject)
    if returned is None:
        raise SetupError("after_update() must return the model. Nothing changes in place.")
    subject = "The model that after_update() returned"
    return Weights(same_leaves(model, returned, before.params, subject), state_arrays)
