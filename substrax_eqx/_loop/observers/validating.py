"""Validation."""

import functools
import numbers
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..._core.names import VALIDATION
from ..._data.validation import ValidationSet
from ..._progress.horizon import Horizon
from ..._progress.snapshot import Progress, Snapshot
from ..evaluation import Evaluator, not_scalar
from ..live_run import LiveRun
from ..observer import Observer


class Validating(Observer):
    """Evaluates each validation set, and records the results in the history under `val/`.

    Args:
        evaluator: Computes the loss and the metrics.
        sets: The validation sets.
        horizon: The run's length, and that of an epoch.
        every: Steps between validations, or `None` for each epoch.
        check_names: Raises if the names of the results do not include what the run needs.
        at_start: Whether step 0 is validated too.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        sets: Sequence[ValidationSet],
        horizon: Horizon,
        every: int | None,
        check_names: Callable[[Collection[str]], None],
        *,
        at_start: bool,
    ) -> None:
        self._evaluator = evaluator
        self._sets = sets
        self._horizon = horizon
        self._every = every
        self._check_names = check_names
        self._at_start = at_start

    def next_step(self, step: int) -> int:
        return self._horizon.validation_after(step, self._every)

    def is_due(self, progress: Progress) -> bool:
        """Whether this step is to be validated, and has not been yet."""
        step = progress.step
        if progress.validated >= step:
            return False
        if step == 0:
            return self._at_start
        return self.next_step(step - 1) == step

    def observe(self, run: LiveRun) -> None:
        if not self.is_due(run.progress):
            return
        scores = self._scores(run, Snapshot(run.arrays.borrowed_state(), run.progress))
        columns = {name: np.array([value], float) for name, value in scores.items()}
        history = run.progress.history.extended(np.array([run.step]), columns)
        run.update(history=history, validated=run.step)

    def measured(self, run: LiveRun, earlier: Snapshot) -> dict[str, numbers.Real]:
        """The scores of an earlier state, which may be in host memory. They are not recorded."""
        state = self._evaluator.on_device(earlier.state, like=run.arrays.borrowed_state())
        return self._scores(run, earlier._replace(state=state))

    def _scores(self, run: LiveRun, snapshot: Snapshot) -> dict[str, numbers.Real]:
        metrics = {}
        with run.stopwatch.during("validation"):
            for data in self._sets:
                metrics |= self._evaluated(run, snapshot, data)
        self._check_names(metrics)
        return {VALIDATION + name: value for name, value in metrics.items()}

    def depends_on(self, fields: Collection[str]) -> bool:
        """Whether the scores of one state vary with these Device fields, or with the step."""
        return any(self._evaluator.reads(fields, data.first) for data in self._sets)

    def _evaluated(
        self, run: LiveRun, snapshot: Snapshot, data: ValidationSet
    ) -> dict[str, numbers.Real]:
        with run.cluster.together():
            if run.cluster.is_alone:
                blocks = data.blocks(poll=run.signals.obey_if_overdue)
            else:  # A process that left alone would hang the others.
                blocks = data.blocks()
            compiling = functools.partial(run.stopwatch.during, "compile")
            metrics = self._evaluator.evaluate(snapshot, blocks, compiling)
        for name, value in metrics.items():
            if not isinstance(value, numbers.Real):
                raise not_scalar(name)
        return {f"{data.prefix}{name}": value for name, value in metrics.items()}
