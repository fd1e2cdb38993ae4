"""What the fused loop records of each step: named columns, in one table that crosses at once."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

from .._core.errors import SetupError
from .._experiment.metrics import BatchMean, Metric
from .statistics import Statistics

Table: TypeAlias = Float[Array, "micro_batches columns"]

# The table has a row for each of up to a thousand micro-batches, and is fetched after every call.
_MOST_METRIC_COLUMNS = 1 << 15


class Measured(NamedTuple):
    """One metric on the host. The last axis of each statistic counts micro-batches."""

    kind: type[Metric]
    statistics: Sequence[np.ndarray]


class StepRecord(NamedTuple):
    """The record of some whole steps on the host.

    Attributes:
        series: An entry for each step: the losses, the gradient's norm and the rates, by their
            names in the history.
        streak: For each step, how many in a row were refused, up to and including it.
        losses: The loss and its terms on each micro-batch.
        metrics: The loss's metrics on each micro-batch.
    """

    series: dict[str, np.ndarray]
    streak: np.ndarray
    losses: dict[str, Measured]
    metrics: dict[str, Measured]


class _Span(NamedTuple):
    """The columns of one statistic. An integer takes two, since a float would round it."""

    shape: tuple[int, ...]
    half_bits: int  # Of an integer. 0 for any other number.

    @classmethod
    def of(cls, statistic: Array) -> "_Span":
        if jnp.issubdtype(statistic.dtype, jnp.integer):
            return cls(statistic.shape, half_bits=4 * statistic.dtype.itemsize)
        return cls(statistic.shape, half_bits=0)

    @property
    def width(self) -> int:
        if self.half_bits:
            return 2 * math.prod(self.shape)
        return math.prod(self.shape)

    def packed(self, statistic: Array) -> list[Array]:
        if self.half_bits:
            return [statistic >> self.half_bits, statistic & ((1 << self.half_bits) - 1)]
        return [statistic]

    def unpacked(self, columns: np.ndarray) -> np.ndarray:
        values = columns.astype(np.float64)
        if self.half_bits:
            high, low = np.split(values, 2)
            values = high * (1 << self.half_bits) + low
        return values.reshape(*self.shape, columns.shape[-1])


class _MetricLayout(NamedTuple):
    name: str
    kind: type[Metric]
    spans: tuple[_Span, ...]

    @property
    def width(self) -> int:
        return sum(span.width for span in self.spans)


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    """The table's columns.

    Each micro-batch has a weight, the `losses` and the `metrics`. The last of a step also has the
    streak and the `outcomes`, which are the gradient's norm and the rates.
    """

    losses: tuple[str, ...]
    metrics: tuple[_MetricLayout, ...]
    outcomes: tuple[str, ...]

    @classmethod
    def of(
        cls, losses: Sequence[str], statistics: Statistics, outcomes: Sequence[str]
    ) -> "RecordLayout":
        """`statistics` may hold mere types."""
        pairs = zip(statistics.kinds, statistics.values, strict=True)
        metrics = [_MetricLayout(*named, tuple(map(_Span.of, values))) for named, values in pairs]
        if sum(metric.width for metric in metrics) > _MOST_METRIC_COLUMNS:
            largest = max(metrics, key=lambda metric: metric.width)
            raise SetupError(
                f"The training metric {largest.name!r} has shape {largest.spans[0].shape}, which "
                "is too large to record at each step. Reduce it, or return it from metrics()."
            )
        return cls(tuple(losses), tuple(metrics), tuple(outcomes))

    @property
    def names(self) -> tuple[str, ...]:
        """Those of all that is measured on a micro-batch."""
        return (*self.losses, *(metric.name for metric in self.metrics))

    def empty(self, micro_batches: int) -> Table:
        return jnp.zeros((micro_batches, self._streak_column + 1 + len(self.outcomes)), float)

    def with_losses(
        self,
        table: Table,
        row: Int32[Array, ""],
        weight: Array,
        losses: Mapping[str, Array],
        statistics: Statistics,
    ) -> Table:
        """Traced: notes what one micro-batch measured."""
        values = [weight, *map(losses.__getitem__, self.losses)]
        for metric, own in zip(self.metrics, statistics.values, strict=True):
            for span, statistic in zip(metric.spans, own, strict=True):
                values += span.packed(statistic)
        return _written(table, row, 0, values)

    def with_outcome(
        self, table: Table, row: Int32[Array, ""], streak: ArrayLike, outcomes: Mapping[str, Array]
    ) -> Table:
        """Traced: notes how the step that ends at this row went. `outcomes` may be left empty."""
        values = [outcomes[name] for name in self.outcomes] if outcomes else []
        return _written(table, row, self._streak_column, [streak, *values])

    def unpacked(self, table: np.ndarray, accum: int) -> StepRecord:
        """On the host: from a row for each micro-batch to an entry for each step."""
        weights, *columns = table.T[: 1 + len(self.losses)]
        series = {}
        losses = {}
        for name, values in zip(self.losses, columns, strict=True):
            series[name] = _weighted_mean(values.reshape(-1, accum), weights.reshape(-1, accum))
            losses[name] = Measured(BatchMean, (values, weights))
        streak, *outcomes = table[accum - 1 :: accum, self._streak_column :].T
        series |= dict(zip(self.outcomes, outcomes, strict=True))
        return StepRecord(series, streak, losses, self._metrics_in(table))

    @property
    def _streak_column(self) -> int:
        return 1 + len(self.losses) + sum(metric.width for metric in self.metrics)

    def _metrics_in(self, table: np.ndarray) -> dict[str, Measured]:
        metrics = {}
        column = 1 + len(self.losses)
        for name, kind, spans in self.metrics:
            statistics = []
            for span in spans:
                statistics.append(span.unpacked(table.T[column : column + span.width]))
                column += span.width
            metrics[name] = Measured(kind, statistics)
        return metrics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records:
    """A call's table, with what tracing found out about the step.

    Attributes:
        table: A row for each micro-batch of the block.
        layout: The table's columns.
        is_weighted: Whether a micro-batch's weight is known: given by the loss, or its rows.
        buffers: The paths of the parameters that get no gradient by construction.
    """

    table: Table | np.ndarray
    layout: RecordLayout = dataclasses.field(metadata={"static": True})
    is_weighted: bool = dataclasses.field(metadata={"static": True})
    buffers: tuple[str, ...] = dataclasses.field(metadata={"static": True})


UNTRACED = Records(np.zeros((0, 0)), RecordLayout((), (), ()), is_weighted=False, buffers=())
"""Stands for the records of a step that cannot be traced, of which nothing is known."""


def _written(table: Table, row: Array, column: int, values: Sequence[ArrayLike]) -> Table:
    parts = [jnp.real(jnp.asarray(value)).astype(table.dtype).reshape(1, -1) for value in values]
    start = (row, jnp.int32(column))
    entries = jnp.concatenate(parts, axis=1)
    return lax.dynamic_update_slice(table, entries, start, allow_negative_indices=False)


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over each step's micro-batches, as the gradients are averaged."""
    if values.shape[1] == 1:
        return values[:, 0]
    total = weights.sum(1, dtype=float)
    with np.errstate(all="ignore"):
        means = np.where(weights == 0, 0, values * weights.astype(float)).sum(1) / total
    return np.where(total == 0, values[:, -1], means).astype(values.dtype)
