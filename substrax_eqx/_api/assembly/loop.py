"""Putting the training loop together for one call of `train`."""

import dataclasses
import functools
import time
from collections.abc import Callable

from ..._compile.debugging import checks_values, is_eager
from ..._core.arrays import total_bytes
from ..._loop.driver import Driver
from ..._loop.engine import Engine
from ..._loop.live_run import LiveRun, StateOwner
from ..._loop.observer import NEVER, Observer
from ..._loop.observers.bar import Bar
from ..._loop.observers.calling import Calling
from ..._loop.observers.expecting import Expecting
from ..._loop.observers.limits import StepLimit
from ..._loop.observers.logging import Logging
from ..._loop.observers.ranking import Patience, Ranking
from ..._loop.observers.saving import Saving
from ..._loop.observers.tallying import Tallying
from ..._loop.observers.time_limit import TimeLimit
from ..._loop.observers.timekeeping import Timekeeping
from ..._loop.observers.validating import Validating
from ..._loop.pace import Pace
from ..._loop.signals import Signals
from ..._loop.staging import Stager
from ..._loop.trainee import SingleRun, Trainee
from ..._progress.snapshot import Progress, Snapshot
from ..._progress.timing import Stopwatch
from ..._schedules.scheduler import Scheduler
from ..._step.inputs import Carry
from ..._step.state import Context
from ..._store.directory import RunDirectory
from ..._store.saver import Saver
from ...loggers import RunInfo
from .description import array_layout, provenance, run_description
from .plan import Plan
from .report import report

SKIP_LIMIT = 100


@dataclasses.dataclass(frozen=True)
class Session:
    """What the runs of one call of `train` share.

    Attributes:
        signals: They stop all of them.
        bar: One progress bar for all.
        last_step: Where this call ends.
        stopwatch: Times them together.
        started: When the user made it, by `time.monotonic`.
    """

    signals: Signals
    bar: Bar
    last_step: int
    started: float
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)

    @classmethod
    def of(
        cls, plan: Plan, *, until: int | None = None, title: str = "", started: float | None = None
    ) -> "Session":
        is_shown = plan.placement.cluster.is_leader and plan.settings["progress"]
        return cls(
            signals=Signals(takes_sigterm=plan.directory is not None),
            bar=Bar(title or type(plan.experiment).__name__, is_shown),
            last_step=plan.horizon.total if until is None else until,
            started=started or time.monotonic(),
        )


def streak_limit(plan: Plan) -> int:
    """The number of refused steps in a row at which a run has diverged."""
    if checks_values():  # `jax.debug_nans` stops at the first.
        return 1
    return SKIP_LIMIT if plan.settings["on_nonfinite"] == "skip" else 1


def first_carry(plan: Plan, start: Snapshot) -> Carry:
    # A run that diverged by skipping may try one more step.
    return plan.training.carry(start.state, min(start.progress.streak, streak_limit(plan) - 1))


def engine_for(
    plan: Plan, carry: Carry, context: Context, start: Progress, members: int | None = None
) -> Engine:
    """With `members`, the carry and the context are those of that many runs, stacked."""
    return Engine(
        functools.partial(plan.training.for_blocks, members=members),
        carry,
        context,
        plan.placement,
        step=start.step,
        key_offset=start.offset.keys,
        accum=plan.horizon.accum,
        streak_limit=streak_limit(plan),
    )


def driver_for(plan: Plan, engine: Engine, trainee: Trainee, session: Session) -> Driver:
    pace = Pace(
        plan.data.source,
        accum=plan.horizon.accum,
        interval=trainee.next_step(0),
        most_steps=plan.schedules.rows,
        fixed_steps=1 if is_eager() else plan.settings["steps_per_call"],
    )
    return Driver(engine, trainee, pace, plan.placement.cluster, session.signals, session.stopwatch)


def trainee_for(
    plan: Plan,
    start: Progress,
    arrays: StateOwner,
    session: Session,
    callback_argument: Callable[[Snapshot], object],
) -> SingleRun:
    """The host's side of a run that goes on from `start`."""
    run = LiveRun(
        progress=dataclasses.replace(start, stop_reason=None, callbacks_owed=0),
        arrays=arrays,
        total_steps=plan.horizon.total,
        cluster=plan.placement.cluster,
        signals=session.signals,
        stopwatch=session.stopwatch,
    )
    stager = Stager(
        source=plan.data.source.shifted(start.offset.rows),
        scheduler=Scheduler(plan.schedules, plan.horizon.total, plan.placement),
        accum=plan.horizon.accum,
        signals=session.signals,
        stopwatch=session.stopwatch,
        steady_from=_steady_from(plan, start),
    )
    tallying = Tallying(plan.horizon, plan.settings["val_every"], plan.monitor.series)
    observers = [tallying, *_observers(plan, start, session, callback_argument)]
    return SingleRun(run, stager, observers, tallying, streak_limit(plan))


def _observers(
    plan: Plan, start: Progress, session: Session, callback_argument: Callable[[Snapshot], object]
) -> list[Observer]:
    """In the order in which they look at a step."""
    settings = plan.settings
    observers: list[Observer] = [StepLimit(session.last_step)]
    awaits_validation = False
    first_validation = 0
    validating = None
    if plan.data.validation is not None:
        validating = Validating(
            plan.evaluator,
            plan.data.validation,
            plan.horizon,
            settings["val_every"],
            plan.check_validation_names,
            at_start=settings["val_at_start"],
        )
        awaits_validation = validating.is_due(start)
        first_validation = validating.next_step(start.step)
        observers.append(validating)
    ranking = Ranking(plan.monitor, settings["min_delta"], plan.schedules, validating)
    if plan.is_monitored:
        observers.append(ranking)  # Before the callbacks, which may ask for the best.
    is_unfinished = awaits_validation
    if callbacks := settings["callbacks"]:
        calling = Calling(callbacks, callback_argument, start, is_fresh=awaits_validation)
        is_unfinished |= calling.is_due(start)
        observers.append(calling)
    if plan.may_monitor_a_callback:
        observers += [Expecting(plan.monitor, callbacks, start.step, first_validation), ranking]
    if settings["patience"]:
        observers.append(Patience(settings["patience"]))
    if (limit := settings["time_limit"]) is not None:
        saved_bytes = total_bytes(plan.training.carry_types.state) if plan.directory else None
        observers.append(TimeLimit(limit, session.started, saved_bytes))
    # A step whose validation or callbacks are still to come is logged again, with their values.
    observers += _recorders(plan, start, start.step - is_unfinished, session.signals)
    return [*observers, session.bar, Timekeeping()]


def _recorders(plan: Plan, start: Progress, logged: int, signals: Signals) -> list[Observer]:
    """The observers that write checkpoints and logs. `logged` is the last step logged so far."""
    settings = plan.settings
    loggers = list(settings["loggers"])
    if plan.directory is None and not loggers and plan.placement.cluster.is_alone:
        return []
    description = run_description(plan)
    text = report(plan)
    info = RunInfo(logged, text, description.settings, plan.directory, plan.run_id)
    if plan.directory is None:
        return [Logging(loggers, settings["log_every"], info, signals)]
    saver = Saver(
        RunDirectory(plan.directory),
        description,
        provenance(plan.task, plan.run_id, text),
        array_layout(plan.task, plan.optimizers),
        frozen=plan.evaluator.context.frozen,
        types=plan.training.carry_types.state,
        keep=settings["keep"],
        log_every=settings["log_every"],
    )
    logging = Logging(
        [saver.logger, *loggers], settings["log_every"], info, signals, exact=saver.logger
    )
    saving = Saving(saver, settings["checkpoint_every"], logging.meanwhile, start.callbacks_owed)
    return [saving, logging]


def _steady_from(plan: Plan, start: Progress) -> int:
    """The first step at which a line search may trust the gradient that it stored."""
    rule = plan.training.rule
    has_batches = bool(plan.data.source.first.form.leaves)
    varies = has_batches or plan.task.is_stateful or rule.keywords & {"key", "step"}
    if not rule.reuses_gradients or varies:
        return NEVER
    if start.changed_at == start.step:  # The first step after a change takes its own gradient.
        return start.step + 2
    return 0
