"""Metrics that combine exactly across batches, whatever their sizes."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._core.trees import widened

Axis: TypeAlias = int | tuple[int, ...] | None
Parts: TypeAlias = list[np.ndarray]
"""One statistic of many batches: arrays whose first axis counts batches."""


_WORD_BITS = 32
_WORD = 1 << _WORD_BITS


class Metric(abc.ABC):
    """A quantity that is measured on each batch, and combined over all of them.

    Evaluation has all batches at once, and calls `of_all`. Training keeps running totals: from
    `start`, it applies `combine` to each batch's `terms`, and then calls `of_totals`. There, the
    last axis of every array counts batches or totals.
    """

    combine: ClassVar[np.ufunc] = np.add
    start: ClassVar[float] = 0.0

    @abc.abstractmethod
    def of_batch(self) -> tuple[Array, ...]:
        """Traced: the statistics of one batch."""

    @staticmethod
    @abc.abstractmethod
    def of_all(*statistics: Parts) -> Any:
        """On the host: the metric, from each statistic of every batch."""

    @staticmethod
    def terms(*statistics: np.ndarray) -> tuple[np.ndarray, ...]:
        """On the host: what each batch contributes to the totals."""
        return statistics

    @staticmethod
    def of_totals(*totals: np.ndarray) -> np.ndarray:
        """On the host: the metric, from the total of each term."""
        (total,) = totals
        return total


class _WideSum(NamedTuple):
    """The sum `low + high * 2**32`, since a sum of integers may not fit JAX's 32 bits."""

    low: Array
    high: Array


def _summed(x: ArrayLike, axis: Axis) -> _WideSum:
    no_carry = jnp.zeros((), jnp.int32)
    if isinstance(x, int | np.ndarray | np.integer) and np.asarray(x).dtype.kind in "iu":
        total = np.sum(x, axis, dtype=np.int64)  # On the host, before JAX narrows a constant.
        return _WideSum(jnp.asarray(np.uint32(total % _WORD)), jnp.asarray(total // _WORD))
    array = jnp.asarray(x)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return _WideSum(widened(array).sum(axis), no_carry)
    if array.dtype.itemsize * 8 > _WORD_BITS:
        return _WideSum((array & (_WORD - 1)).sum(axis), (array >> _WORD_BITS).sum(axis))
    if array.dtype != jnp.uint32:
        array = array.astype(jnp.int32)
    terms = array.size // max(1, math.prod(jax.eval_shape(lambda: array.sum(axis)).shape))
    if terms <= 1:
        return _WideSum(array.sum(axis), no_carry)
    return _WideSum(array.astype(jnp.uint32).sum(axis, jnp.uint32), _carry(array, axis, terms))


def _carry(array: Array, axis: Axis, terms: int) -> Array:
    """`array.sum(axis) // 2**32` by long addition, in digits whose `terms` cannot overflow."""
    digit_bits = max(1, _WORD_BITS - 1 - terms.bit_length())
    carry = jnp.zeros((), jnp.int32)
    for shift in range(0, _WORD_BITS, digit_bits):
        bits = min(digit_bits, _WORD_BITS - shift)
        digits = array >> shift
        if shift + bits < _WORD_BITS:  # The leading digit keeps its sign.
            digits &= (1 << bits) - 1
        carry = (carry + digits.astype(jnp.int32).sum(axis, jnp.int32)) >> bits
    return carry


def _total(lows: Parts, highs: Parts) -> Any:
    """The sum of many `_WideSum`s. Of integers it is exact, or a float if 64 bits are too few."""
    values = np.concatenate(lows)
    high = sum(part.sum(0, dtype=np.int64) for part in highs)
    if values.dtype.kind not in "iu":
        return values.sum(0, dtype=np.result_type(values, np.float64)) + high * float(_WORD)
    estimate = values.sum(0, dtype=np.float64) + high * float(_WORD)
    if np.any(np.abs(estimate) >= np.iinfo(np.int64).max):
        return estimate
    return values.sum(0, dtype=np.int64) + high * _WORD


def _ratio(total: Any, count: Any) -> Any:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(total, count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mean(Metric):
    """The sum of `total` over the sum of `count`. `axis` is as in `Sum`."""

    total: ArrayLike
    count: ArrayLike
    axis: Axis = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def of_batch(self) -> tuple[Array, ...]:
        count_axis = self.axis if jnp.ndim(self.count) else None
        return (*_summed(self.total, self.axis), *_summed(self.count, count_axis))

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        total_lows, total_highs, count_lows, count_highs = statistics
        return _ratio(_total(total_lows, total_highs), _total(count_lows, count_highs))

    @staticmethod
    def terms(*statistics: np.ndarray) -> tuple[np.ndarray, ...]:
        return (*Sum.terms(*statistics[:2]), *Sum.terms(*statistics[2:]))

    @staticmethod
    def of_totals(*totals: np.ndarray) -> np.ndarray:
        return _ratio(*totals)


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
        weights = weights.astype(np.float64)
        counted = weights != 0
        with np.errstate(invalid="ignore"):
            return _ratio((values[counted] * weights[counted]).sum(), weights.sum())

    @staticmethod
    def terms(*statistics: np.ndarray) -> tuple[np.ndarray, ...]:
        values, weights = (statistic.astype(np.float64) for statistic in statistics)
        return np.where(weights == 0, 0, values) * weights, weights

    @staticmethod
    def of_totals(*totals: np.ndarray) -> np.ndarray:
        return _ratio(*totals)


@dataclasses.dataclass(frozen=True)
class _Reduction(Metric):
    """A metric that reduces `x` along `axis` within a batch, and then across batches."""

    x: ArrayLike
    axis: Axis = dataclasses.field(default=None, kw_only=True, metadata={"static": True})


@jax.tree_util.register_dataclass
class Sum(_Reduction):
    """The sum of `x` over all batches.

    Within a batch `axis` is summed: all axes by default, `0` for one sum per class, and `()` for
    an array that is a total already, such as a confusion matrix.
    """

    def of_batch(self) -> tuple[Array, ...]:
        return tuple(_summed(self.x, self.axis))

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return _total(*statistics)

    @staticmethod
    def terms(*statistics: np.ndarray) -> tuple[np.ndarray, ...]:
        low, high = statistics
        return (low + high * float(_WORD),)


@jax.tree_util.register_dataclass
class Max(_Reduction):
    """The largest value of `x` in any batch. `axis` is as in `Sum`."""

    combine = np.maximum
    start = -math.inf

    def of_batch(self) -> tuple[Array, ...]:
        return (jnp.max(self.x, self.axis),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return np.concatenate(statistics[0]).max(0)


@jax.tree_util.register_dataclass
class Min(_Reduction):
    """The smallest value of `x` in any batch. `axis` is as in `Sum`."""

    combine = np.minimum
    start = math.inf

    def of_batch(self) -> tuple[Array, ...]:
        return (jnp.min(self.x, self.axis),)

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        return np.concatenate(statistics[0]).min(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Concat(Metric):
    """Every batch's `x`, joined along the first axis, for `finalize_metrics` to reduce."""

    x: ArrayLike

    def of_batch(self) -> tuple[Array, ...]:
        return (widened(jnp.atleast_1d(self.x)),)  # NumPy would sum bf16 in bf16.

    @staticmethod
    def of_all(*statistics: Parts) -> Any:
        rows = [p.reshape(p.shape[0] * p.shape[1], *p.shape[2:]) for p in statistics[0]]
        if len(shapes := {part.shape[1:] for part in rows}) > 1:
            raise ValueError(
                f"rows of shapes {sorted(shapes)} cannot be joined. Pad them to one shape."
            )
        return np.concatenate(rows)
