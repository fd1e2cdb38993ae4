"""Metrics that combine exactly across batches, whatever their sizes."""

import abc
import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..optim._leaves import widened

Axis: TypeAlias = int | tuple[int, ...] | None
Parts: TypeAlias = list[np.ndarray]
"""One statistic of many batches: arrays whose first axis counts batches."""


class Metric(abc.ABC):
    @abc.abstractmethod
    def of_batch(self) -> tuple[Array, ...]:
        """Traced: the statistics of one batch."""

    @staticmethod
    @abc.abstractmethod
    def of_all(*statistics: Parts) -> Any:
        """On the host: the metric, from each statistic of every batch."""


def _summed(x: ArrayLike, axis: Axis) -> Array:
    return widened(jnp.asarray(x)).sum(axis)


def _total(parts: Parts) -> Any:
    values = np.concatenate(parts)
    return values.sum(0, dtype=np.float64 if values.dtype.kind == "f" else None)


def _ratio(total: Any, count: Any) -> Any:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(total, count)


@dataclasses.dataclass(frozen=True)
class Mean(Metric):
    """The sum of `total` over the sum of `count`. `axis` is as in `Sum`."""

    total: ArrayLike
    count: ArrayLike
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def of_batch(self) -> tuple[Array, ...]:
        count_axis = self.axis if jnp.ndim(self.count) else None
        return _summed(self.total, self.axis), _summed(self.count, count_axis)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return _ratio(*map(_total, statistics))


@dataclasses.dataclass(frozen=True)
class BatchMean(Metric):
    """A mean that is already taken, and its weight. At weight 0 it may be NaN."""

    value: ArrayLike
    weight: ArrayLike

    def of_batch(self) -> tuple[Array, ...]:
        return widened(jnp.asarray(self.value)), jnp.asarray(self.weight)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        values, weights = map(np.concatenate, statistics)
        weights, counted = weights.astype(np.float64), weights != 0
        with np.errstate(invalid="ignore"):
            return _ratio((values[counted] * weights[counted]).sum(), weights.sum())


@dataclasses.dataclass(frozen=True)
class _Reduction(Metric):
    x: ArrayLike
    axis: Axis = dataclasses.field(default=None, kw_only=True)


class Sum(_Reduction):
    """The sum of `x` over all batches.

    Within a batch `axis` is summed: all axes by default, `0` for one sum per class, and `()` for
    an array that is a total already, such as a confusion matrix.
    """

    def of_batch(self) -> tuple[Array, ...]:
        return (_summed(self.x, self.axis),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return _total(statistics[0])


class Max(_Reduction):
    """The largest value of `x` in any batch. `axis` is as in `Sum`."""

    def of_batch(self) -> tuple[Array, ...]:
        return (jnp.max(self.x, self.axis),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return np.concatenate(statistics[0]).max(0)


class Min(_Reduction):
    """The smallest value of `x` in any batch. `axis` is as in `Sum`."""

    def of_batch(self) -> tuple[Array, ...]:
        return (jnp.min(self.x, self.axis),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return np.concatenate(statistics[0]).min(0)


@dataclasses.dataclass(frozen=True)
class Concat(Metric):
    """Every batch's `x`, joined along the first axis, for `finalize_metrics` to reduce."""

    x: ArrayLike

    def of_batch(self) -> tuple[Array, ...]:
        return (jnp.atleast_1d(self.x),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        rows = [p.reshape(p.shape[0] * p.shape[1], *p.shape[2:]) for p in statistics[0]]
        if len(shapes := {part.shape[1:] for part in rows}) > 1:
            raise ValueError(
                f"rows of shapes {sorted(shapes)} cannot be joined. Pad them to one shape."
            )
        return np.concatenate(rows)
