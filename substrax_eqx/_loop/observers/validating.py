"""Validation."""

import numbers
from collections.abc import Callable, Collection

import numpy as np

from ..._data.validation import ValidationSet
from ..._progress.horizon import Horizon
from ..._progress.snapshot import Progress, Snapshot
from ..evaluation import Evaluator, not_scalar
from ..live_run import LiveRun
from ..observer import Observer


class Validating(Observer):
    """Evaluates the validation set, and records the results in the history under `val/`.

    Args:
        evaluator: Computes the loss and the metrics.
        data: The validation set.
        horizon: The run's length, and that of an epoch.
        every: Steps between validations, or `None` for each epoch.
        check_names: Raises if the names of the results do not include what the run needs.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        data: ValidationSet,
        horizon: Horizon,
        every: int | None,
        check_names: Callable[[Collection[str]], None],
    ) -> None:
        self._evaluator = evaluator
        self._data = data
        self._horizon = horizon
        self._every = every
        self._check_names = check_names

    def next_step(self, step: int) -> int:
        return self._horizon.validation_after(step, self._every)

    def is_due(self, progress: Progress) -> bool:
        """Whether this step is to be validated, and has not been yet."""
        step = progress.step
        return progress.validated < step and self.next_step(step - 1) == step

    def observe(self, run: LiveRun) -> None:
        if not self.is_due(run.progress):
            return
        snapshot = Snapshot(run.arrays.borrowed_state(), run.progress)
        with run.cluster.together():
            if run.cluster.is_alone:
                blocks = self._data.blocks(poll=run.signals.obey_if_overdue)
            else:  # A process that left alone would hang the others.
                blocks = self._data.blocks()
            metrics = self._evaluator.evaluate(snapshot, blocks)
        for name, value in metrics.items():
            if not isinstance(value, numbers.Real):
                raise not_scalar(name)
        self._check_names(metrics)
        columns = {f"val/{name}": np.array([value], float) for name, value in metrics.items()}
        history = run.progress.history.extended(np.array([run.step]), columns)
        run.update(history=history, validated=run.step)
