"""The weighted mean of a step's micro-batches."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .rule import Proposal
from .state import TrainState


class Pending(NamedTuple):
    """The micro-batches so far of a step that is not complete. It can outlast a program call.

    Its methods take `written`, the positions in the layer state that the loss changes. The others
    are never touched here, so a large array that the loss only reads costs no time.
    """

    gradients: list[Array]
    loss: Float[Array, ""]
    weight: Float[Array, ""]
    layer_state: list[Array]

    def restarted(
        self, state: TrainState, when: Bool[Array, ""], written: Collection[int]
    ) -> "Pending":
        """Empty, and with the layer state of `state`, if `when`."""
        layer_state = _selected(when, state.layer_state, self.layer_state, written)
        return self._replace(weight=jnp.where(when, 0, self.weight), layer_state=layer_state)

    def merged(
        self, proposal: Proposal, weight: Float[Array, ""], written: Collection[int]
    ) -> "Pending":
        """With one more micro-batch. One of weight 0 may be NaN, so it is selected away."""
        total = self.weight + weight
        share = weight / total

        def mean(old: Array, new: Array) -> Array:
            new = new.astype(old.dtype)
            mixed = old + share.astype(old.dtype) * (new - old)
            return jnp.where(self.weight == 0, new, jnp.where(weight == 0, old, mixed))

        return Pending(
            gradients=list(map(mean, self.gradients, proposal.gradients)),
            loss=mean(self.loss, proposal.loss),
            weight=total,
            layer_state=_selected(
                weight != 0, proposal.state.layer_state, self.layer_state, written
            ),
        )

    def laid_over(self, state: TrainState, written: Collection[int]) -> TrainState:
        """The state, with what the micro-batches so far have written."""
        pairs = enumerate(zip(self.layer_state, state.layer_state, strict=True))
        return state._replace(layer_state=[own if i in written else old for i, (own, old) in pairs])

    def as_proposal(self, state: TrainState, written: Collection[int]) -> Proposal:
        return Proposal(self.laid_over(state, written), self.gradients, self.loss, self.weight, {})


def _selected(
    condition: Bool[Array, ""], new: Sequence[Array], old: Sequence[Array], among: Collection[int]
) -> list[Array]:
    """`old`, in which the positions `among` are taken from `new` if the condition holds."""
    return [lax.select(condition, new[i], x) if i in among else x for i, x in enumerate(old)]
