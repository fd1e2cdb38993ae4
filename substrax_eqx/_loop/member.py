"""The host side of one run: its history, validation, callbacks, logs and checkpoints."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._callbacks import STOP
from .._plan.description import settings_used
from .._plan.plan import Plan
from .._plan.report import report
from .._plan.validation import check_monitor, not_scalar
from .._snapshot import Progress, Snapshot, StopReason
from .._step.fused import Records
from .._store.saver import Due, NoSaver, Saver
from ..loggers import RunInfo
from . import monitor
from .engines import Engine, Round, streak_limit
from .evaluation import Evaluator
from .log import Log
from .scheduler import Scheduler
from .signals import Signals


class Member:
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
        self.progress = dataclasses.replace(progress, stop_reason=None)
        self.result: Snapshot | None = None
        self.refused_loss = 0.0
        self.saver = NoSaver() if plan.settings.run_dir is None else Saver(plan)
        self._engine, self._index, self._as_run = engine, index, as_run
        self._log: Log | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        plan, settings = self.plan, self.plan.settings
        with self.saver.opened(self.progress) as own_loggers:
            if plan.task.placement.writes and (loggers := [*own_loggers, *settings.loggers]):
                # A step whose validation is still to come is logged again, with it.
                done = self.progress.step - self._awaits_validation
                info = RunInfo(done, report(plan), settings_used(plan), plan.directory, plan.run_id)
                self._log = Log(loggers, settings.log_every, info)
            outcome = "failed"
            try:
                yield
                if self.progress.stop_reason != "diverged":
                    outcome = "interrupted" if self._signals.received else "finished"
            except (KeyboardInterrupt, SystemExit):
                outcome = "interrupted"
                raise
            finally:
                if self._log is not None:
                    self._log.close(outcome)

    def log(self) -> None:
        if self._log is not None:
            self._log.catch_up(self.progress)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._engine.keep(self._index), self.progress)

    def _stashed(self) -> Snapshot:
        if self.progress.step == self.plan.horizon.total:
            return self.snapshot()  # No launch follows, so nothing is copied.
        return Snapshot(self._engine.stash(self._index), self.progress)

    def stop(self, reason: StopReason) -> None:
        if self.result is None:
            self._update(stop_reason=reason)
            self.result = self.snapshot()
            self.log()

    def save(self, what: Due = Due.LATEST) -> None:
        if what and self.plan.directory is not None:
            self.log()  # A resume logs only what follows its checkpoint.
            self.saver.save((self.result or self._to_save()) if what is Due.LATEST else None)

    def _to_save(self) -> Snapshot:
        state = self.saver.buffered(self._engine.view(self._index))
        return self._stashed() if state is None else Snapshot(state, self.progress)

    def absorb(self, round_: Round, records: Records) -> None:
        """Takes a finished round into the history, up to the step where it diverged, if it did."""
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
        self._update(
            step=progress.step + good,
            streak=streak,
            skipped=progress.skipped + skipped,
            history=progress.history.extended(steps, columns),
            device_values=device_values,
            bookmark=round_.bookmark if good == round_.steps else progress.bookmark,
        )
        if good < round_.steps:
            self.refused_loss = float(losses[good, 0])
            self.stop("diverged")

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
        # A step whose validation was abandoned has not had its callbacks either.
        if is_unfinished := self._awaits_validation:
            self._validate()
        is_stopped = (has_stepped or is_unfinished) and self._call_back()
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
        now = Snapshot(self._engine.view(self._index), progress)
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
        self._update(history=history, standing=standing, validated=progress.step)
        if standing.best_step == progress.step:
            self._update(best=None)  # So that the best does not hold on to the one before.
            best = self._stashed()
            self._update(best=best)
            self.saver.note_best(best)

    def _call_back(self) -> bool:
        """Whether a callback, in any process, asked to stop."""
        due = [c for c in self.plan.settings.callbacks if self.progress.step % c.period == 0]
        if not due:
            return False
        placement, run = self.plan.task.placement, self._as_run(self.plan, self.snapshot())
        with placement.together():
            answers = [callback.function(run) for callback in due]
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
