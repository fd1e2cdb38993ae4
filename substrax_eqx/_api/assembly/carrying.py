"""Bringing a run's arrays, and its best's, into the structure of a new plan."""

import dataclasses
import functools
from collections.abc import Mapping

import jax

from ..._progress.snapshot import Snapshot
from ..._step.state import TrainState
from ..._store.description import ArrayLayout
from .description import array_layout, identity
from .plan import (
    Plan,
    with_average,
)
from .source import Source


@dataclasses.dataclass(frozen=True)
class Carrier:
    """Decides which of a run's arrays go on, and takes the others from the new plan's step 0.

    Attributes:
        source: The run.
        plan: The new plan.
        fresh: Its state at step 0, which holds the model to go on with.
        has_new_weights: Whether that model's weights were given by the user.
    """

    source: Source
    plan: Plan
    fresh: TrainState
    has_new_weights: bool

    @functools.cached_property
    def keeps_optimizer(self) -> bool:
        """One that averages the weights itself cannot go on from others."""
        plan = self.plan
        if self.has_new_weights and plan.optimizers.prescribe_weights:
            return False
        before, snapshot = self.source.past
        old = _types(self.source.layout, snapshot.state)
        new = _types(array_layout(plan.task, plan.optimizers), self.fresh)
        return old == new and _kinds(before.identity) == _kinds(identity(plan))

    @functools.cached_property
    def keeps_weights(self) -> bool:
        """False too if others are now trained, as they then lie elsewhere in the state."""
        old = self.source.layout.model[: len(self.source.past.snapshot.state.params)]
        new = self.plan.task.model.names[: len(self.fresh.params)]
        return old == new and not self.has_new_weights

    @property
    def keeps_best(self) -> bool:
        """A fresh optimizer that prescribes the weights would not give the best's."""
        prescribes = self.plan.optimizers.prescribe_weights
        return self.keeps_weights and (self.keeps_optimizer or not prescribes)

    def carried(self, old: TrainState) -> TrainState:
        """A state of the run, in the new structure and on the new devices or in host memory."""
        state = self._restructured(old)
        placement = self.plan.placement
        if placement == self.source.evaluator.task.placement:
            return state
        return jax.tree.map(lambda x, like: placement.put(x, like.sharding), state, self.fresh)

    def _restructured(self, old: TrainState) -> TrainState:
        state = old if self.keeps_weights else self.fresh
        state = state._replace(optimizer=(old if self.keeps_optimizer else self.fresh).optimizer)
        if not self.fresh.ema_weight:
            return state._replace(ema=[], ema_layer_state=[], ema_weight=[])
        if not state.ema_weight:
            return with_average(self.plan.task, state, weight=0)
        return state


def at_prescribed_weights(source: Source) -> Source:
    """The run with the weights of `run.model`, for when the optimizer that gives them is gone."""
    prescribed = source.layout.prescribed
    assert prescribed is not None

    def moved(snapshot: Snapshot) -> Snapshot:
        best = snapshot.progress.best and moved(snapshot.progress.best)
        state = snapshot.state._replace(params=prescribed(snapshot.state))
        return Snapshot(state, dataclasses.replace(snapshot.progress, best=best))

    past = source.past._replace(snapshot=moved(source.past.snapshot))
    return source._replace(past=past, layout=dataclasses.replace(source.layout, prescribed=None))


def _kinds(described: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in described.items() if k.startswith(("the rule", "the optimizer"))}


def _types(layout: ArrayLayout, state: TrainState) -> list[object]:
    return [(name, array.shape, array.dtype) for name, array in layout.sections(state)["optimizer"]]
