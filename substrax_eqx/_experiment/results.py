"""What `build_model`, `loss` and `train_step` return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import ArrayLike, PyTree

from .metrics import Metric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss with more to say than its value.

    Attributes:
        value: A mean.
        weight: What it is a mean over, such as a count of tokens. By default the batch's rows.
        terms: Scalars, logged as `loss/<name>`.
        metrics: What `metrics()` may return, `Concat` aside. In training they are combined over the
            steps between two validations, into `train/<name>`. In evaluation they join the others.
        state: The new `eqx.nn.State` of a stateful model, or the new tree of an `sx.State`.
    """

    value: ArrayLike
    _: dataclasses.KW_ONLY
    weight: ArrayLike | None = None
    terms: Mapping[str, ArrayLike] | None = None
    metrics: Mapping[str, ArrayLike | Metric] | None = None
    state: PyTree = None


@dataclasses.dataclass(frozen=True)
class Step:
    """The result of a hand-written `train_step`. Its keywords are as in `Loss`."""

    model: PyTree
    optimizers: Mapping[str, Any]
    loss: ArrayLike
    _: dataclasses.KW_ONLY
    terms: Mapping[str, ArrayLike] | None = None
    metrics: Mapping[str, ArrayLike | Metric] | None = None
    state: PyTree = None


@dataclasses.dataclass(frozen=True)
class State:
    """Marks the second result of `build_model` as state: arrays that steps change without training.

    Hooks get and return the bare tree as `state`, and so does `Run.state`.

    Attributes:
        tree: Any pytree of arrays, such as an environment or a replay buffer. Python numbers in it
            become arrays. A Module in it keeps its functions and flags.
    """

    tree: PyTree
