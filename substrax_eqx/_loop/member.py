"""The host side of one run: its history, validation, callbacks, logs and checkpoints."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._callbacks import STOP, Callback
from .._plan.description import settings_used
from .._plan.plan import Plan
from .._plan.report import report
from .._plan.validation import check_monitor, not_scalar
from .._snapshot import Progress, Snapshot, StopReason
from .._step.inputs import Records
from .._step.state import TrainState
from .._store.saver import Due, NoSaver, Saver
from ..loggers import RunInfo
from . import monitor
from .engines import Engine, Round, streak_limit
from .evaluation import Evaluator
from .log import Log, Outcome
from .scheduler import Scheduler
from .signals import PROTECTED, Abandoned, Signals


class _Owed(NamedTuple):
    """The callbacks of a step that have not been called yet."""

    step: int
    callbacks: list[Callback]


class Member:
    """One of the runs that a driver trains.

    Each of its jobs takes effect in one assignment, so an exception leaves the job done or not
    begun. `progress` tells which, and the next `pause`, even of a later `train`, does what is left.

    Attributes:
        progress: Where the run stands.
        result: The run as it stopped, or `None` while it trains.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        engine: Engine,
        index: int,
        as_run: Callable[[Plan, Snapshot], Any],
        signals: Signals,
    ) -> None:
        self._signals = signals
        self.plan, self.scheduler = plan, Scheduler(plan)
        self.progress = dataclasses.replace(progress, stop_reason=None, callbacks_owed=0)
        self.result: Snapshot | None = None
        self.refused_loss = 0.0
        self.saver = NoSaver()
        self._engine, self._index, self._as_run = engine, index, as_run
        self._log: Log | None = None
        owed = self._callbacks_at(progress.step)
        if not self._awaits_validation:  # Callbacks come after it.
            owed = owed[max(0, len(owed) - progress.callbacks_owed) :]
        self._owed = _Owed(progress.step, owed)

    def open(self, resources: contextlib.ExitStack) -> None:
        """Takes the run directory, until `resources` is closed, and starts the loggers."""
        plan, settings = self.plan, self.plan.settings
        if settings.run_dir is not None:
            self.saver = Saver(plan, self._progress_to_resume(), resources)
        loggers = [*self.saver.loggers, *settings.loggers]
        if plan.task.placement.writes and loggers:
            # A step whose validation is still to come is logged again, with it.
            done = self.progress.step - self._awaits_validation
            info = RunInfo(done, report(plan), settings_used(plan), plan.directory, plan.run_id)
            self._log = Log(loggers, settings.log_every, info, self._signals)
            self._log.start()

    def log(self) -> None:
        if self._log is not None:
            with self._signals.under(PROTECTED):
                self._log.catch_up(self.progress)

    def close_log(self, outcome: Outcome) -> None:
        if self._log is not None:
            self.log()
            self._log.close(outcome)

    def run(self) -> Any:
        """The `Run` of a member that has stopped."""
        assert self.result is not None
        return self._as_run(self.plan, self.result)

    def stop(self, reason: StopReason) -> None:
        """Makes this step the result. A stop that an exception cut short keeps its reason."""
        if self.result is None:
            self._update(stop_reason=self.progress.stop_reason or reason)
            state = self._engine.lasting_state(self._index)
            self.result = Snapshot(state, self._progress_to_resume())

    def save(self, what: Due = Due.LATEST) -> None:
        if what and self.plan.directory is not None:
            with self._signals.under(PROTECTED):
                self.log()  # A resume logs only what follows its checkpoint.
                self.saver.save((self.result or self._to_save()) if what is Due.LATEST else None)

    def _progress_to_resume(self) -> Progress:
        owed = len(self._owed_callbacks())
        if self.plan.task.placement.spans_processes:
            owed = 0  # After an error the processes may differ in it, and would then hang.
        return dataclasses.replace(self.progress, callbacks_owed=owed)

    def _to_save(self) -> Snapshot:
        state = self.saver.buffered(self._engine.borrowed_state(self._index))
        return Snapshot(state or self._state_to_store(), self.progress)

    def _state_to_store(self) -> TrainState:
        if self.progress.step == self.plan.horizon.total:
            # No launch follows, so nothing is copied.
            return self._engine.lasting_state(self._index)
        return self._engine.offloaded_state(self._index)

    def absorb(self, start: int, round_: Round, records: Records) -> None:
        """Takes the round after step `start` into the history, unless it is there already."""
        if self.progress.step == start and self.progress.stop_reason is None:
            self._absorb(round_, records)
        if self.progress.stop_reason == "diverged":
            self.stop("diverged")

    def _absorb(self, round_: Round, records: Records) -> None:
        """Up to the step where the run diverged, if it did."""
        rows = np.reshape(records.table, (round_.steps, self.plan.horizon.accum, -1))
        ends = 1 + len(records.losses)
        losses = _weighted_means(rows[:, :, 1:ends], rows[:, :, :1])
        good, streak, skipped = self._refusals(rows[:, -1, ends] == 0)
        columns = dict(zip(records.losses, losses[:good].T, strict=True))
        columns |= dict(zip(records.rates, rows[:good, -1, ends + 1 :].T, strict=True))

        progress, device_values = self.progress, dict(self.progress.device_values)
        for binding in self.plan.bindings:
            if binding.writes and not binding.is_rate and good:
                values = round_.values[binding][:good] if binding.varies else binding.constant
                values = np.broadcast_to(values, (good, *binding.type.shape)).astype(
                    binding.type.dtype
                )
                columns[binding.target.series] = values
                if binding.target.sites is None:
                    device_values[binding.key.name] = values[-1]
        steps = np.arange(progress.step + 1, progress.step + good + 1)
        bookmark = round_.bookmark or progress.bookmark
        stop_reason = None
        if good < round_.steps:
            self.refused_loss = float(losses[good, 0])
            bookmark = progress.bookmark
            stop_reason = "diverged"
        self._update(
            step=progress.step + good,
            streak=streak,
            skipped=progress.skipped + skipped,
            history=progress.history.extended(steps, columns),
            device_values=device_values,
            bookmark=bookmark,
            stop_reason=stop_reason,
        )

    def _refusals(self, refused: np.ndarray) -> tuple[int, int, int]:
        """The steps before the run diverged, the streak of skips there, and the skips in all."""
        if not refused.any():
            return len(refused), 0, 0
        streak, good = self.progress.streak, len(refused)
        for i, is_refused in enumerate(refused.tolist()):
            if is_refused and streak + 1 >= streak_limit(self.plan):
                good = i
                break
            streak = streak + 1 if is_refused else 0
        return good, streak, int(refused[:good].sum())

    def pause(self, end: int, *, has_stepped: bool) -> None:
        """Does whatever falls on this step, and stops if the run is over."""
        settings, step = self.plan.settings, self.progress.step
        if self._awaits_validation:
            self._validate()
        is_stopped = self._call_back()
        if step >= self.plan.horizon.total:
            self.stop("horizon")
        elif settings.patience and self.progress.standing.stale >= settings.patience:
            self.stop("patience")
        elif is_stopped or step >= end:
            self.stop("callback" if is_stopped else "until")
        elif has_stepped and settings.checkpoint_every and step % settings.checkpoint_every == 0:
            self.save()

    @property
    def _awaits_validation(self) -> bool:
        step = self.progress.step
        return self.plan.horizon.validates_at(step) and self.progress.validated < step

    def _validate(self) -> None:
        plan, progress = self.plan, self.progress
        assert plan.validation is not None
        now = Snapshot(self._engine.borrowed_state(self._index), progress)
        with plan.task.placement.together():
            blocks = plan.validation.blocks(self._signals.obey_if_overdue)
            metrics = Evaluator(plan.task, plan.inference, now).evaluate(blocks)
        for name, value in metrics.items():
            if not isinstance(value, numbers.Real):
                raise not_scalar(name)
        check_monitor(metrics, plan.settings, plan.has_plateau)
        columns = {f"val/{name}": np.array([value], float) for name, value in metrics.items()}
        standing = monitor.updated(progress.standing, plan, progress.step, metrics)
        history = progress.history.extended(np.array([progress.step]), columns)
        progress = dataclasses.replace(
            progress, history=history, standing=standing, validated=progress.step
        )
        if standing.best_step == progress.step:
            # The best must not hold on to the one before.
            best = Snapshot(self._state_to_store(), dataclasses.replace(progress, best=None))
            progress = dataclasses.replace(progress, best=best)
            self.saver.note_best(best)
        self.progress = progress

    def _callbacks_at(self, step: int) -> list[Callback]:
        return [c for c in self.plan.settings.callbacks if step and step % c.period == 0]

    def _owed_callbacks(self) -> list[Callback]:
        step = self.progress.step
        if self._owed.step != step:
            self._owed = _Owed(step, self._callbacks_at(step))
        return self._owed.callbacks

    def _call_back(self) -> bool:
        """Whether a callback, in any process, asked to stop."""
        if not self.plan.settings.callbacks or not (owed := self._owed_callbacks()):
            return False
        placement = self.plan.task.placement
        now = Snapshot(self._engine.lasting_state(self._index), self.progress)
        run = self._as_run(self.plan, now)
        answers = []
        with placement.together():
            while owed:
                before = list(owed)
                try:
                    # One line calls it and strikes it off, so one that raises is not called again.
                    answers.append(owed.pop(0).function(run))
                except Abandoned:
                    owed[:] = before
                    raise
        return bool(placement.gather([any(answer is STOP for answer in answers)]).any())

    def _update(self, **changes: Any) -> None:
        self.progress = dataclasses.replace(self.progress, **changes)


def _weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over each step's micro-batches, as the gradients are averaged."""
    if values.shape[1] == 1:
        return values[:, 0]
    total = weights.sum(1, dtype=float)
    with np.errstate(all="ignore"):
        means = np.where(weights == 0, 0, values * weights.astype(float)).sum(1) / total
    return np.where(total == 0, values[:, -1], means).astype(values.dtype)
