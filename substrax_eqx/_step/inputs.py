"""What a call of the fused step takes and gives, beside the state and the batches."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32, PRNGKeyArray

from .accumulation import Pending
from .state import Context, TrainState

TRAINING_KEYS = 0
EVALUATION_KEYS = 1
AFTER_UPDATE_KEYS = 2


class Carry(NamedTuple):
    """What one call hands to the next."""

    state: TrainState
    streak: Int32[Array, ""]  # Refused steps in a row.
    pending: Pending | None  # `None` without accumulation.


class Schedules(NamedTuple):
    """For each slot a table with one row per step, and whether it is in use."""

    tables: list[Array | np.ndarray]
    varies: Bool[Array, " slots"]
    ema_rates: Float[Array | np.ndarray, " steps"]  # 1 less the decay of the moving average.


class Control(NamedTuple):
    """The integers that steer one call. They cross to the device as one array."""

    position: ArrayLike  # Micro-batches before this block, had each step had today's `accum`.
    first_key: ArrayLike  # The same, but with the `accum` that each earlier step had.
    size: ArrayLike  # Micro-batches in this block.
    first_step: ArrayLike  # The step of the schedules' first row.
    streak_limit: ArrayLike  # At this streak, no further step is applied.
    reuse_from: ArrayLike  # From this step on, nothing but the schedules changes the objective.


def keys_from(context: Context, purpose: int, first: ArrayLike, count: int) -> PRNGKeyArray:
    """A key for each position. Made all at once, they cost far less than one per iteration."""
    root = jax.random.fold_in(jax.random.wrap_key_data(context.key_bits), purpose)
    return jax.vmap(functools.partial(jax.random.fold_in, root))(first + jnp.arange(count))
