"""The moving average of the weights and the layer state."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Skeleton
from .._core.trees import widened
from .finite import is_inexact
from .state import TrainState


class _Statistic(NamedTuple):
    """A running mean or variance of a `BatchNorm(mode="batch")`.

    Equinox stores it with a share of `momentum ** counter` still at its starting value, and
    corrects for that by the counter. Stored values of different steps therefore cannot be mixed.
    The average is over the statistics themselves, and is put back into the stored form for use.
    """

    position: int  # Among the leaves of the layer state, as is the next.
    counter: int
    momentum: float
    start: float


@dataclasses.dataclass(frozen=True)
class MovingAverage:
    """A weighted mean of the floating-point arrays over the steps taken.

    Each step scales the weight of all earlier ones by the decay. `TrainState.ema_weight` is the
    sum of the weights, which starts at 0, so the initial arrays have no share.

    Of the state, only that of layers is averaged: a mean of environments or of replay buffers
    would mean nothing.
    """

    statistics: Sequence[_Statistic]
    of_layers: Sequence[int]  # Positions in `TrainState.layer_state`.

    @classmethod
    def of(cls, model: Skeleton, layer_state: Skeleton) -> "MovingAverage":
        def is_norm(node: object) -> bool:
            return isinstance(node, eqx.nn.BatchNorm)

        numbered = layer_state.fill(range(len(layer_state.holes)))
        states = list(filter(is_layer_state, jax.tree.leaves(numbered, is_leaf=is_layer_state)))
        layers = jax.tree.leaves(model.fill(range(len(model.holes))), is_leaf=is_norm)
        statistics = {}
        for layer, positions in itertools.product(filter(is_norm, layers), states):
            if layer.mode == "batch" and holds(positions, layer.batch_counter):
                counter = positions.get(layer.batch_counter)
                mean, variance = positions.get(layer.batch_state_index)
                statistics[mean] = _Statistic(mean, counter, layer.momentum, start=0.0)
                statistics[variance] = _Statistic(variance, counter, layer.momentum, start=1.0)
        return cls(tuple(statistics.values()), of_layers=jax.tree.leaves(states))

    def started(self, state: TrainState, weight: Float[Array, ""]) -> TrainState:
        """The state with an average that holds its present arrays, at this total weight."""
        layer_state = state.layer_state
        if not any(isinstance(array, jax.ShapeDtypeStruct) for array in layer_state):
            layer_state = self._converted(layer_state, to_stored=False)
        return state._replace(
            ema=_floats(state.params),
            ema_layer_state=_floats(self._own(layer_state)),
            ema_weight=[weight],
        )

    def updated(
        self, state: TrainState, params: Sequence[Array], rate: Float[Array, ""]
    ) -> TrainState:
        """Traced: takes in `params` and the state's layer state. `rate` is 1 less the decay."""
        (before,) = state.ema_weight
        weight = before + rate.astype(before.dtype) * (1 - before)
        share = rate.astype(before.dtype) / weight

        def mixed(average: Array, new: Array) -> Array:
            moved = average + share.astype(average.dtype) * (new - average)
            # An infinite entry, as in a mask, has no mean, so the average follows it.
            return jnp.where((before > 0) & jnp.isfinite(moved), moved, new)

        layer_state = self._own(self._converted(state.layer_state, to_stored=False))
        return state._replace(
            ema=list(map(mixed, state.ema, _floats(params))),
            ema_layer_state=list(map(mixed, state.ema_layer_state, _floats(layer_state))),
            ema_weight=[weight],
        )

    def params(self, state: TrainState) -> list[Array]:
        """The averaged parameters, each in its own dtype."""
        return _in_dtypes(_put_in(state.ema, state.params), state.params)

    def layer_state(self, state: TrainState) -> list[Array]:
        """The layer state that goes with those parameters."""
        averaged = list(state.layer_state)
        own = _put_in(state.ema_layer_state, self._own(state.layer_state))
        for position, array in zip(self.of_layers, own, strict=True):
            averaged[position] = array
        return _in_dtypes(self._converted(averaged, to_stored=True), state.layer_state)

    def _own(self, layer_state: Sequence[Array]) -> list[Array]:
        return [layer_state[i] for i in self.of_layers]

    def _converted(self, layer_state: Sequence[Array], *, to_stored: bool) -> list[Array]:
        convert = _stored_form if to_stored else _plain_form
        converted = list(layer_state)
        for position, counter, momentum, start in self.statistics:
            value = widened(layer_state[position])
            converted[position] = convert(value, layer_state[counter], momentum, start)
        return converted


def is_layer_state(node: object) -> bool:
    return isinstance(node, eqx.nn.State)


def holds(state: eqx.nn.State, index: eqx.nn.StateIndex) -> bool:
    """Whether that layer's entry is in this state, of which an `sx.State` may have several."""
    try:
        state.get(index)
    except KeyError:
        return False
    return True


def _share_of_start(value: Array, counter: Array, momentum: float) -> Array:
    """Stacked layers have one counter each. At a count of 0, Equinox corrects nothing."""
    counts = counter[..., np.newaxis].astype(value.real.dtype)
    share = jnp.where(counts == 0, 0, momentum**counts)
    return share.astype(value.dtype)


@jax.jit(static_argnums=(2, 3))
def _plain_form(stored: Array, counter: Array, momentum: float, start: float) -> Array:
    share = _share_of_start(stored, counter, momentum)
    return (stored - share * start) / (1 - share)


@jax.jit(static_argnums=(2, 3))
def _stored_form(statistic: Array, counter: Array, momentum: float, start: float) -> Array:
    share = _share_of_start(statistic, counter, momentum)
    return statistic * (1 - share) + share * start


def _floats(arrays: Sequence[Array]) -> list[Array]:
    return [widened(array) for array in arrays if is_inexact(array)]


def _put_in(averages: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    remaining = iter(averages)
    return [next(remaining) if is_inexact(array) else array for array in arrays]


def _in_dtypes(arrays: Sequence[Array], like: Sequence[Array]) -> list[Array]:
    pairs = zip(arrays, like, strict=True)
    return [a if a.dtype == b.dtype else a.astype(b.dtype) for a, b in pairs]
