"""The programs of evaluation and prediction: a hook over a block of batches, in inference mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray, PyTree

from .._compile.debugging import is_eager
from .._core.arrays import total_bytes
from .._core.errors import SetupError
from .._data.batches import Form, capacity_for, read_batch, row_of
from .._experiment.hooks import call_hook, defines, keywords_of
from .inputs import EVALUATION_KEYS, keys_from
from .outputs import checked_loss
from .state import Context, Weights
from .statistics import Measurements, Statistics
from .task import Task

Call: TypeAlias = Callable[[str], Any]
"""Calls the hook of that name on the current batch."""


def statistics(task: Task, call: Call, rows: int | None) -> Statistics:
    measurements = Measurements(rows)
    if defines(task.experiment, "loss"):
        loss = checked_loss(call("loss"), "loss")
        for name, value in {"loss": loss.value, **loss.terms}.items():
            measurements.add_mean(name, value, loss.weight)
        measurements.add_all(loss.metrics, "loss")
    returned = call("metrics")
    if not isinstance(returned, Mapping):
        raise SetupError(f"metrics() must return a dict, not a {type(returned).__name__}.")
    measurements.add_all(returned, "metrics")
    return measurements.statistics()


def predictions(task: Task, call: Call, rows: int | None) -> PyTree:
    outputs = call("forward")
    for leaf in jax.tree.leaves(outputs, is_leaf=lambda x: isinstance(x, eqx.nn.State)):
        if not eqx.is_array_like(leaf):
            raise SetupError(f"forward() must return arrays alone, not a {type(leaf).__name__}.")
    return outputs


class Purpose(NamedTuple):
    """What an inference program is for.

    Attributes:
        name: As a user is told of it.
        hooks: Those that it may call.
        of_batch: Its results for one batch, given that batch's rows if it has such a number.
    """

    name: str
    hooks: tuple[str, ...]
    of_batch: Callable[[Task, Call, int | None], PyTree]


EVALUATION = Purpose("evaluation", ("loss", "metrics"), statistics)
PREDICTION = Purpose("prediction", ("forward",), predictions)


class Control(NamedTuple):
    """The integers that steer one call. They cross to the device as one array."""

    start: ArrayLike  # Within the block.
    size: ArrayLike
    position: ArrayLike  # Batches before the block.
    step: ArrayLike


def infer(
    task: Task,
    weights: Weights,
    context: Context,
    batch: PyTree,
    key: PRNGKeyArray | None,
    step: ArrayLike,
) -> Call:
    """Traced: a way to call the hooks on this batch, with the model in inference mode."""
    model = task.model.fill([*weights.params, *context.frozen])
    model = task.for_hooks(eqx.nn.inference_mode(model))
    experiment = task.fields.traced(context.device)
    batch = task.for_hooks(batch)

    def call(hook: str) -> Any:
        layer_state = task.layer_state.fill(weights.layer_state)
        available = {"key": key, "state": layer_state, "step": step, "training": False}
        return call_hook(experiment, hook, model, batch, **available)

    return call


def fused_inference(
    task: Task,
    purpose: Purpose,
    form: Form,
    weights: Weights,
    context: Context,
    tables: Sequence[Array],
    packed_control: Int32[Array, " fields"],
) -> PyTree:
    """Traced: tables with a row for each batch, as many rows as suit the size of the results."""
    control = Control(*packed_control)
    capacity = len(tables[0])
    keys = None
    if any("key" in keywords_of(task.experiment, hook) for hook in purpose.hooks):
        keys = keys_from(context, EVALUATION_KEYS, control.position, capacity)

    @task.around_hooks
    def results(*inputs: PyTree) -> PyTree:
        return purpose.of_batch(task, infer(task, *inputs), form.rows)

    def inputs(i: ArrayLike) -> tuple[PyTree, ...]:
        key = None if keys is None else row_of(keys, i)
        return weights, context, read_batch(form, tables, (), i), key, control.step

    def record(i: Array, recorded: PyTree) -> PyTree:
        def put(table: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(table, row, i, 0)

        return jax.tree.map(put, recorded, results(*inputs(control.start + i)))

    if is_eager():  # Finding the tables' types first would call the hooks on tracers.
        rows = [results(*inputs(control.start + i)) for i in range(int(control.size))]  # pyright: ignore[reportArgumentType]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *rows)
    shapes = jax.eval_shape(results, *inputs(control.start))
    length = min(capacity, capacity_for(total_bytes(shapes)))
    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), control.size, record, empty)
