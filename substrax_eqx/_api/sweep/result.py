"""What a sweep returns."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from ..._core.errors import SetupError
from ..._core.text import table
from ..._experiment.describe import shown
from ..._experiment.experiment import Model
from ..._experiment.markers import Marker, names_marked
from ..._progress.monitor import Monitor
from ..._progress.snapshot import Snapshot
from ..run import Run, as_html

_SHARE_AVERAGED = 20  # One batch's loss is noise, so the last of this many parts stands for it.


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep(Sequence[Run[Model]]):
    """The runs of a sweep, in `itertools.product` order. Printing it gives a table."""

    _runs: Sequence[Run[Model]]
    points: Sequence[Mapping[str, Any]]
    """Each run's value for each swept key."""
    _monitor: Monitor | None  # Without one, the training loss ranks the members.
    _is_monitor_chosen: bool

    @overload
    def __getitem__(self, index: int) -> Run[Model]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Run[Model]]: ...
    def __getitem__(self, index: int | slice) -> Run[Model] | Sequence[Run[Model]]:
        if isinstance(index, slice):
            return list(map(_on_device, self._runs[index]))
        return _on_device(self._runs[index])

    def __len__(self) -> int:
        return len(self._runs)

    def best(self) -> Run[Model]:
        """The member whose `monitor` ended best, or without `val` and `monitor` its training loss.

        Raises:
            SetupError: Every member diverged, or has no finite score. Or a swept field changes what
                the default `monitor` measures, and that decides which one wins.
        """
        if self._unlike_fields:
            raise SetupError(
                f"The loss depends on {', '.join(self._unlike_fields)}, so the members' losses are "
                "not on one scale. Pass a monitor= that does not depend on it, or monitor='loss' "
                "to rank them by their own losses anyway."
            )
        if (index := self._best_index()) is None:
            raise SetupError(f"No member of this sweep has a finite {self._score_name}.")
        return self[index]

    def table(self) -> str:
        """A row for each member: its values, its result, and why it stopped."""
        best = None if self._unlike_fields else self._best_index()
        rows = []
        for i, (point, run) in enumerate(zip(self.points, self._runs, strict=False)):
            label = f"{i} *" if i == best else str(i)
            values = [shown(value, key, run.experiment) for key, value in point.items()]
            score = f"{self._score(run):.4g}"
            rows.append([label, *values, score, f"{run.step:,}", str(run.stop_reason)])
        return table(["run", *self.points[0], self._score_name, "step", "stopped"], rows)

    __repr__ = table

    def _repr_html_(self) -> str:
        return as_html(self.table())

    @functools.cached_property
    def _score_name(self) -> str:
        if self._monitor is None:
            return "loss"
        return self._monitor.series_in({name for run in self._runs for name in run.history})

    @functools.cached_property
    def _unlike_fields(self) -> list[str]:
        """The swept Device fields, if the winner loses to a member under that member's values."""
        index = self._best_index()
        if index is None or self._monitor is None or self._is_monitor_chosen:
            return []
        plan = self._runs[index]._trainable
        swept = [
            n for n in names_marked(type(plan.experiment), Marker.DEVICE) if n in self.points[0]
        ]
        if not swept or plan.data.validation is None:
            return []
        winner = self[index]._snapshot
        for other in self._runs:
            score = self._score(other)
            if other is self._runs[index] or not math.isfinite(score):
                continue
            own = other._evaluator
            context = own.context._replace(frozen=plan.evaluator.context.frozen)
            at_others_values = Snapshot(winner.state, other._snapshot.progress)
            blocks = plan.data.validation[0].blocks()
            scores = dataclasses.replace(own, context=context).evaluate(at_others_values, blocks)
            if scores["loss"] > score:
                return swept
        return []

    def _score(self, run: Run[Model]) -> float:
        values = run.history.get(self._score_name, np.empty(0))
        if run.stop_reason == "diverged" or not len(values):
            return math.nan
        if self._monitor is None:
            return float(values[-(len(values) // _SHARE_AVERAGED + 1) :].mean())
        return float(values[-1])

    def _best_index(self) -> int | None:
        monitor = self._monitor or Monitor.of(None)
        costs = {i: monitor.cost(self._score(run)) for i, run in enumerate(self._runs)}
        finite = [i for i, cost in costs.items() if math.isfinite(cost)]
        return min(finite, key=costs.__getitem__, default=None)


def on_host(run: Run[Model]) -> Run[Model]:
    """The run with its arrays in host memory. Indexing a `Sweep` brings them back."""

    def offloaded(snapshot: Snapshot) -> Snapshot:
        best = snapshot.progress.best and offloaded(snapshot.progress.best)
        state = run._trainable.placement.offloaded(snapshot.state)
        return Snapshot(state, dataclasses.replace(snapshot.progress, best=best))

    return dataclasses.replace(run, _snapshot=offloaded(run._snapshot))


def _on_device(run: Run[Model]) -> Run[Model]:
    state, progress = run._snapshot
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(state)):
        return run
    plan = run._trainable
    state = plan.placement.restored(state, plan.training.carry_types.state)
    return dataclasses.replace(run, _snapshot=Snapshot(state, progress))
