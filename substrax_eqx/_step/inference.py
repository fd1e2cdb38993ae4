"""The programs of evaluation and prediction: a hook over a block of batches, in inference mode."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, PyTree

from .._arrays import total_bytes
from .._data.batches import Form, capacity_for, read_batch, row_of
from .._errors import SetupError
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


class Control(NamedTuple):
    start: Any  # Within the block.
    size: Any
    position: Any  # Batches before the block.
    step: Any


def infer(task: Task, state: Weights, context: Context, batch: PyTree, key: Any, step: Any) -> Call:
    model = task.model.fill([*state.params, *context.frozen])
    model = task.for_hooks(eqx.nn.inference_mode(model))
    experiment, batch = task.fields.traced(context.device), task.for_hooks(batch)

    def call(hook: str) -> Any:
        layer_state = task.layer_state.fill(state.layer_state)
        available = {"key": key, "state": layer_state, "step": step, "training": False}
        return call_hook(experiment, hook, model, batch, **available)

    return call


@dataclasses.dataclass(frozen=True, eq=False)
class FusedInference:
    """Returns tables with a row per batch, as many rows as suit the size of the results."""

    task: Task
    of_batch: Callable[[Task, Call, int | None], PyTree]
    form: Form

    def __call__(
        self,
        state: Weights,
        context: Context,
        tables: Sequence[Array],
        packed_control: Int32[Array, " 4"],
    ) -> PyTree:
        control, capacity = Control(*packed_control), len(tables[0])
        hooks = ("forward",) if self.of_batch is predictions else ("loss", "metrics")
        keys = None
        if any("key" in keywords_of(self.task.experiment, hook) for hook in hooks):
            keys = keys_from(context, EVALUATION_KEYS, control.position, capacity)

        @self.task.around_hooks
        def results(*inputs: Any) -> PyTree:
            return self.of_batch(self.task, infer(self.task, *inputs), self.form.rows)

        def inputs(i: Array) -> tuple[Any, ...]:
            key = None if keys is None else row_of(keys, i)
            return state, context, read_batch(self.form, tables, (), i), key, control.step

        def record(i: Array, out: PyTree) -> PyTree:
            def put(table: Array, row: Array) -> Array:
                return lax.dynamic_update_index_in_dim(table, row, i, 0)

            return jax.tree.map(put, out, results(*inputs(control.start + i)))

        shapes = results.eval_shape(*inputs(control.start))
        length = min(capacity, capacity_for(total_bytes(shapes)))
        empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
        return lax.fori_loop(jnp.int32(0), control.size, record, empty)
