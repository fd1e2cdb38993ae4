"""What lives on the device, as flat lists of arrays."""

from typing import NamedTuple

import jax
from jaxtyping import Array, UInt32


class TrainState(NamedTuple):
    """All that a step changes."""

    params: list[Array]
    layer_state: list[Array]
    optimizer: list[Array]
    ema: list[Array]  # This and the next two are the moving average, and are empty without one.
    ema_layer_state: list[Array]
    ema_weight: list[Array]

    @classmethod
    def of_model(cls, params: list[Array], layer_state: list[Array]) -> "TrainState":
        """A state that has no optimizer and no average yet."""
        return cls(params, layer_state, optimizer=[], ema=[], ema_layer_state=[], ema_weight=[])


class Weights(NamedTuple):
    """The arrays of a state that evaluation uses: averaged, where there is an average."""

    params: list[Array]
    layer_state: list[Array]


class Context(NamedTuple):
    """What a program reads and never changes."""

    frozen: list[Array]
    device: list[Array]
    key_bits: UInt32[Array, " words"]


class Slot(NamedTuple):
    """A leaf of the optimizer, or of the Device fields, that a schedule can write."""

    in_optimizer: bool
    position: int
    type: jax.ShapeDtypeStruct
