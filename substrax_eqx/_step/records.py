"""What the fused loop records of each step: named columns, in one table that crosses at once."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

Table: TypeAlias = Float[Array, "micro_batches columns"]


class StepRecord(NamedTuple):
    """The record of some whole steps on the host, with one entry for each in every array.

    Attributes:
        series: The losses and the rates, by their names in the history.
        streak: How many steps in a row were refused, up to and including this one.
    """

    series: dict[str, np.ndarray]
    streak: np.ndarray


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    """The table's columns. A micro-batch has a weight and losses; a step's last has the rest."""

    losses: tuple[str, ...]
    rates: tuple[str, ...]

    @property
    def _columns(self) -> tuple[str, ...]:
        return ("weight", *self.losses, "streak", *self.rates)

    def empty(self, micro_batches: int) -> Table:
        return jnp.zeros((micro_batches, len(self._columns)), float)

    def with_losses(
        self, table: Table, row: Int32[Array, ""], weight: Array, losses: Mapping[str, Array]
    ) -> Table:
        """Traced: notes what one micro-batch measured."""
        return self._written(table, row, "weight", [weight, *map(losses.__getitem__, self.losses)])

    def with_outcome(
        self, table: Table, row: Int32[Array, ""], streak: ArrayLike, rates: Mapping[str, Array]
    ) -> Table:
        """Traced: notes how the step that ends at this row went. `rates` may be left empty."""
        values = [rates[name] for name in self.rates] if rates else []
        return self._written(table, row, "streak", [streak, *values])

    def unpacked(self, table: np.ndarray, accum: int) -> StepRecord:
        """On the host: from a row for each micro-batch to an entry for each step."""
        steps = table.reshape(-1, accum, len(self._columns))
        columns = dict(zip(self._columns, np.moveaxis(steps, -1, 0), strict=True))
        series = {name: _weighted_mean(columns[name], columns["weight"]) for name in self.losses}
        series |= {name: columns[name][:, -1] for name in self.rates}
        return StepRecord(series, streak=columns["streak"][:, -1])

    def _written(self, table: Table, row: Array, first: str, values: Sequence[ArrayLike]) -> Table:
        entries = jnp.stack([jnp.real(jnp.asarray(value)).astype(table.dtype) for value in values])
        start = (row, jnp.int32(self._columns.index(first)))
        return lax.dynamic_update_slice(table, entries[None], start, allow_negative_indices=False)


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

    table: Table
    layout: RecordLayout = dataclasses.field(metadata={"static": True})
    is_weighted: bool = dataclasses.field(metadata={"static": True})
    buffers: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over each step's micro-batches, as the gradients are averaged."""
    if values.shape[1] == 1:
        return values[:, 0]
    total = weights.sum(1, dtype=float)
    with np.errstate(all="ignore"):
        means = np.where(weights == 0, 0, values * weights.astype(float)).sum(1) / total
    return np.where(total == 0, values[:, -1], means).astype(values.dtype)
