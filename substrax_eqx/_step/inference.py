"""The programs of evaluation and prediction: a hook over a block of batches, in inference mode."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray, PyTree

from .._core.arrays import total_bytes
from .._core.errors import SetupError
from .._data.batches import Form, capacity_for, read_batch, row_of
from .._experiment.hooks import call_hook, defines, keywords_of
from .._experiment.metrics import BatchMean, Mean, Metric
from .inputs import EVALUATION_KEYS, keys_from
from .outputs import checked_loss
from .state import Context, Weights
from .task import Task

Call: TypeAlias = Callable[[str], Any]
"""Calls the hook of that name on the current batch."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """What evaluation measures on a batch.

    Attributes:
        values: The statistics of each metric.
        kinds: Each metric's name, and the class that combines its statistics over batches.
        unweighted: The means whose weight in this batch is unknown.
    """

    values: list[tuple[Array, ...]]
    kinds: tuple[tuple[str, type[Metric]], ...] = dataclasses.field(metadata={"static": True})
    unweighted: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def statistics(task: Task, call: Call, rows: int | None) -> Statistics:
    metrics: dict[str, Metric] = {}
    by_rows = []

    def add_mean(name: str, value: Any, weight: Any = None) -> None:
        if weight is None:
            weight = 1 if rows is None else rows
            by_rows.append(name)
        metrics[name] = BatchMean(value, weight)

    if defines(task.experiment, "loss"):
        loss = checked_loss(call("loss"), "loss")
        for name, value in {"loss": loss.value, **loss.terms}.items():
            add_mean(name, value, loss.weight)
    returned = call("metrics")
    if not isinstance(returned, Mapping):
        raise SetupError(f"metrics() must return a dict, not a {type(returned).__name__}.")
    for name, value in returned.items():
        if not isinstance(name, str) or name in metrics:
            raise SetupError(
                f"metrics() returned the key {name!r}, which is taken or not a string."
            )
        if isinstance(value, Metric):
            metrics[name] = value
        elif not eqx.is_array_like(value):
            raise SetupError(
                f"The metric {name!r} is a {type(value).__name__}. It must be an array, a scalar, "
                "or sx.Mean, sx.Sum, sx.Max, sx.Min or sx.Concat."
            )
        elif jnp.ndim(value):
            metrics[name] = Mean(value, jnp.size(value))
        else:
            add_mean(name, value)
    kinds = tuple((name, type(metric)) for name, metric in metrics.items())
    values = [metric.of_batch() for metric in metrics.values()]
    return Statistics(values, kinds, tuple(by_rows) if rows is None else ())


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

    shapes = jax.eval_shape(results, *inputs(control.start))
    length = min(capacity, capacity_for(total_bytes(shapes)))
    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), control.size, record, empty)
