"""What `loss` and `train_step` return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import ArrayLike, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss with more to say than its value.

    Attributes:
        value: A mean.
        weight: What it is a mean over, such as a count of tokens. By default the batch's rows.
        terms: Scalars, logged as `loss/<name>`.
        state: The new layer state of a stateful model.
    """

    value: ArrayLike
    _: dataclasses.KW_ONLY
    weight: ArrayLike | None = None
    terms: Mapping[str, ArrayLike] | None = None
    state: eqx.nn.State | None = None


@dataclasses.dataclass(frozen=True)
class Step:
    """The result of a hand-written `train_step`. `terms` and `state` are as in `Loss`."""

    model: PyTree
    optimizers: Mapping[str, Any]
    loss: ArrayLike
    _: dataclasses.KW_ONLY
    terms: Mapping[str, ArrayLike] | None = None
    state: eqx.nn.State | None = None
