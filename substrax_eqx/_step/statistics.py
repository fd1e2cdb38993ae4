"""From the metrics that a hook returns to the arrays that measure one batch."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._core.errors import SetupError
from .._experiment.metrics import BatchMean, Mean, Metric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """What was measured on a batch.

    Attributes:
        values: The statistics of each metric.
        kinds: Each metric's name, and the class that combines its statistics over batches.
        unweighted: The means whose weight in this batch is unknown.
    """

    values: list[tuple[Array, ...]]
    kinds: tuple[tuple[str, type[Metric]], ...] = dataclasses.field(metadata={"static": True})
    unweighted: tuple[str, ...] = dataclasses.field(metadata={"static": True})


NO_STATISTICS = Statistics([], (), ())


class _Entry(NamedTuple):
    metric: Metric
    is_weighted: bool


class Measurements:
    """Collects the metrics of one batch, which has that many `rows`, if it has such a number."""

    def __init__(self, rows: ArrayLike | None) -> None:
        self._rows = rows
        self._entries: dict[str, _Entry] = {}

    def add_mean(self, name: str, value: ArrayLike, weight: ArrayLike | None = None) -> None:
        """A mean over the batch. By default its weight is the batch's rows."""
        if weight is None:
            weight = self._rows
        if weight is None:
            self._entries[name] = _Entry(BatchMean(value, 1), is_weighted=False)
        else:
            self._entries[name] = _Entry(BatchMean(value, weight), is_weighted=True)

    def add_all(self, metrics: Mapping[object, object], hook: str) -> None:
        """The metrics as that hook returned them."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name in self._entries:
                raise SetupError(
                    f"{hook}() returned the key {name!r}, which is taken or not a string. Each "
                    "metric needs a name of its own, whether sx.Loss or metrics() gives it."
                )
            if isinstance(value, Metric):
                self._entries[name] = _Entry(value, is_weighted=True)
            elif eqx.is_array_like(value):
                self._add_array(name, value)  # pyright: ignore[reportArgumentType]
            else:
                raise SetupError(
                    f"The metric {name!r} is a {type(value).__name__}. It must be an array, a "
                    "scalar, or sx.Mean, sx.Sum, sx.Max, sx.Min or sx.Concat."
                )

    def statistics(self) -> Statistics:
        entries = self._entries.items()
        return Statistics(
            values=[entry.metric.of_batch() for _, entry in entries],
            kinds=tuple((name, type(entry.metric)) for name, entry in entries),
            unweighted=tuple(name for name, entry in entries if not entry.is_weighted),
        )

    def _add_array(self, name: str, array: ArrayLike) -> None:
        if jnp.ndim(array):
            self._entries[name] = _Entry(Mean(array, jnp.size(array)), is_weighted=True)
        else:
            self.add_mean(name, array)
