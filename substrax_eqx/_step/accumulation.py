"""The weighted mean of a step's micro-batches."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .rule import Proposal
from .state import TrainState


class Pending(NamedTuple):
    """The micro-batches so far of a step that is not complete. It can outlast a program call."""

    gradients: list[Array]
    loss: Float[Array, ""]
    weight: Float[Array, ""]
    layer_state: list[Array]

    def restarted(self, state: TrainState, when: Bool[Array, ""]) -> "Pending":
        """Empty, and with the layer state of `state`, if `when`."""
        pairs = zip(state.layer_state, self.layer_state, strict=True)
        layer_state = [lax.select(when, settled, passing) for settled, passing in pairs]
        return self._replace(weight=jnp.where(when, 0, self.weight), layer_state=layer_state)

    def merged(self, proposal: Proposal, weight: Float[Array, ""]) -> "Pending":
        """With one more micro-batch. One of weight 0 may be NaN, so it is selected away."""
        total = self.weight + weight
        share = weight / total

        def mean(old: Array, new: Array) -> Array:
            new = new.astype(old.dtype)
            mixed = old + share.astype(old.dtype) * (new - old)
            return jnp.where(self.weight == 0, new, jnp.where(weight == 0, old, mixed))

        pairs = zip(self.layer_state, proposal.state.layer_state, strict=True)
        return Pending(
            gradients=list(map(mean, self.gradients, proposal.gradients)),
            loss=mean(self.loss, proposal.loss),
            weight=total,
            layer_state=[lax.select(weight == 0, old, new) for old, new in pairs],
        )

    def as_proposal(self, state: TrainState) -> Proposal:
        state = state._replace(layer_state=self.layer_state)
        return Proposal(state, self.gradients, self.loss, self.weight, {})
