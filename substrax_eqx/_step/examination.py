"""Running a refused step again, to see which arrays were the first not to be finite."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, PyTree

from .accumulation import Pending
from .finite import stays_finite
from .guard import Leaves
from .inputs import Carry, Control, Schedules
from .state import Context, TrainState
from .stepper import Stepper, StepShape


class Faults(NamedTuple):
    """What was not finite at each stage of a step, as far as it has come.

    Attributes:
        loss: Whether the loss was not.
        gradients: A flag for each trained leaf.
        proposed: A flag for each leaf of the state, after the loss or `train_step`.
        updated: The same after the optimizer.
        applied: The same after `after_update`.
    """

    loss: Bool[Array, ""]
    gradients: Sequence[Bool[Array, ""]]
    proposed: TrainState
    updated: TrainState
    applied: TrainState


def examine(
    shape: StepShape,
    carry: Carry,
    context: Context,
    schedules: Schedules,
    control: Int32[Array | np.ndarray, " fields"],
    batch: PyTree,
) -> tuple[Pending | None, Faults]:
    """Traced: takes in one micro-batch, and looks at the step as if it ended there."""
    stepper = Stepper(shape, carry.state, context, schedules, Control(*control), lambda i: batch)
    leaves = Leaves.of(stepper, carry.state)
    guarded = {*leaves.checked, *leaves.journaled}
    before, structure = jax.tree.flatten(carry.state)

    def flags(state: TrainState) -> TrainState:
        pairs = enumerate(zip(jax.tree.leaves(state), before, strict=True))
        return structure.unflatten(~stays_finite(*pair) & (i in guarded) for i, pair in pairs)

    attempt = stepper.attempt(carry, stepper.empty_table(), jnp.int32(0))
    faults = Faults(
        loss=~jnp.isfinite(attempt.proposal.loss),
        gradients=[~jnp.isfinite(gradient).all() for gradient in attempt.proposal.gradients],
        proposed=flags(attempt.proposal.state),
        updated=flags(stepper.updated(attempt)),
        applied=flags(stepper.applied(attempt)),
    )
    return attempt.pending, faults
