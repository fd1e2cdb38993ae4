"""The one training loop. While the device runs a round of steps, the host stages the next.

An exception may come from any line. So the engine and the trainee move on by single assignments,
and each task of `_wind_up` reads where they stand, does what is missing, and can be run again.
"""

import collections
import contextlib
import dataclasses
import time
import zlib
from typing import NamedTuple

from .._core.cluster import Cluster, failed_elsewhere
from .._core.errors import SetupError
from .._progress.timing import Stopwatch
from .ending import Ending
from .engine import Engine
from .pace import Pace, was_still_running
from .rounds import Round
from .signals import COLLECTIVE, PATIENCE_SECONDS, PROTECTED, USER_CODE, Signals
from .trainee import Trainee

# How often a task of winding up is tried. A full disk fails each time, and a stray exception once.
_ATTEMPTS = 2


class _Ballot(NamedTuple):
    """What one process knows before a round, and the others must hear of."""

    steps: int  # That it has staged, and is willing to run.
    next_steps: int  # That it would like in the round after.
    signal: int
    has_failed: bool
    shapes: int  # A checksum of its batches' shapes.
    polls: list[int]  # The observers' answers.


class Driver:
    """Trains until the trainee is over, and leaves it with a result however that comes about."""

    def __init__(
        self,
        engine: Engine,
        trainee: Trainee,
        pace: Pace,
        cluster: Cluster,
        signals: Signals,
        stopwatch: Stopwatch,
    ) -> None:
        self._engine = engine
        self._trainee = trainee
        self._pace = pace
        self._cluster = cluster
        self._signals = signals
        self._stopwatch = stopwatch
        self._round_steps = pace.steps()
        self._ending = Ending(signals, trainee.failure)
        self._has_left_together = False  # Whether the loop ran out, as it then has everywhere.
        self._resources = contextlib.ExitStack()
        self._last_tasks = collections.deque(_LAST_TASKS)

    def train(self) -> None:
        """Trains, and winds up.

        Raises:
            KeyboardInterrupt: After Ctrl-C.
            SystemExit: After SIGTERM.
            BaseException: Whatever the user's code, a step or a save raised.
        """
        try:
            self._train()
        except BaseException as error:
            if error is self._ending.chosen:
                raise
            # It came while an earlier one was being handled.
            raise self._wind_up_after(error)  # noqa: B904

    def _train(self) -> None:
        try:
            self._signals.install()
            self._trainee.open(self._resources)
            with self._stopwatch.during("steps"):  # But for what has a phase of its own.
                self._loop()
            self._wind_up()
            self._ending.raise_unless_finished()
        except BaseException as error:
            raise self._wind_up_after(error)  # noqa: B904

    def _loop(self) -> None:
        self._pause()
        ahead = None
        while not self._trainee.is_over:
            round_, signal = self._agreed(ahead or self._stage(previous=None))
            if round_.steps:
                ahead = self._run(round_, may_go_on=not signal and round_.error is None)
                if ahead is None:  # Nothing is staged across a pause.
                    self._pause()
            if signal:
                self._signals.received = self._signals.received or signal
                raise KeyboardInterrupt
            if round_.error is not None and not self._trainee.is_over:
                raise round_.error
        self._has_left_together = True

    def _pause(self) -> None:
        """Lets the observers do what falls on this step, which runs the user's code."""
        policy = COLLECTIVE
        if self._cluster.is_alone:
            policy = USER_CODE
            if self._signals.errors and not self._signals.received:
                raise self._signals.errors[0]  # An alarm must not wait for a stalled callback.
        with self._signals.under(policy):
            if not self._trainee.is_over:
                self._trainee.pause()

    def _stage(self, previous: Round | None) -> Round:
        """The next round, up to the next pause. `previous` is the round that is running, if any."""
        started = time.perf_counter()
        done = self._engine.step + (previous.steps if previous else 0)
        steps = min(self._round_steps, self._trainee.next_step(done) - done)
        if self._signals.pending():
            steps = 0
        round_ = self._trainee.stage(steps, previous)
        self._pace.note_staging(round_.steps, time.perf_counter() - started)
        return round_

    def _agreed(self, round_: Round) -> tuple[Round, int]:
        """The round as every process will run it, and the signal to obey after it, or 0."""
        errors = [round_.error, *self._signals.errors, self._trainee.failure()]
        error = next((error for error in errors if error is not None), None)
        ballots = self._cluster.agree(
            _Ballot(
                steps=self._steps_to_run(round_),
                next_steps=self._pace.steps(),
                signal=self._signals.received,
                has_failed=error is not None,
                shapes=0 if self._cluster.is_alone else _checksum_of_shapes(round_),
                polls=self._trainee.poll(),
            )
        )
        signal = max(ballot.signal for ballot in ballots)
        failures = [bool(ballot.has_failed) for ballot in ballots]
        if any(failures):
            error = error or failed_elsewhere(failures)
        elif len({ballot.shapes for ballot in ballots}) > 1 and not signal:
            raise SetupError("The processes' loaders must yield batches of the same shapes.")
        self._round_steps = min(ballot.next_steps for ballot in ballots)
        self._trainee.respond([ballot.polls for ballot in ballots])
        round_ = round_.shortened(min(ballot.steps for ballot in ballots))
        if error is not round_.error:
            round_ = dataclasses.replace(round_, error=error)
        return round_, signal

    def _steps_to_run(self, round_: Round) -> int:
        """A signal does not wait for a long round, unless its batches would be lost."""
        is_long = round_.steps * self._pace.step_seconds > PATIENCE_SECONDS
        if self._signals.pending() and is_long and self._pace.can_drop_rounds:
            return 0
        return round_.steps

    def _run(self, round_: Round, *, may_go_on: bool) -> Round | None:
        """Runs a round, and returns the next one if it could be staged meanwhile."""
        engine = self._engine
        ends_at_pause = engine.step + round_.steps >= self._trainee.next_step(engine.step)
        with self._stopwatch.during("compile"):
            programs = engine.prepare(round_)
        if programs[0].donates:
            self._signals.cover_new_handlers()
        launched = time.perf_counter()
        engine.launch(round_, programs)
        self._trainee.meanwhile()
        data_seconds = self._stopwatch.seconds["data"]
        ahead = None
        if may_go_on and not ends_at_pause:
            ahead = self._stage(previous=round_)
        waiting = time.perf_counter()
        self._land()
        now = time.perf_counter()
        self._pace.note_round(round_.steps, now - launched, waited=now - waiting)
        if was_still_running(now - launched, waited=now - waiting):
            self._stopwatch.hide_data_since(data_seconds)
        examples = sum(block.size * (block.form.rows or 0) for block in round_.blocks)
        self._stopwatch.count(round_.steps, examples)
        return ahead

    def _land(self) -> None:
        """Waits for the round in flight, if there is one, and brings the trainee up to it."""
        if (landed := self._engine.land()) is not None:
            self._trainee.absorb(landed)
        # The device goes on past a divergence, but what it meets there is no part of the run.
        if self._engine.error is not None and not self._trainee.is_over:
            raise self._engine.error

    def _wind_up_after(self, error: BaseException) -> BaseException:
        """Winds up, and returns the exception that the caller gets."""
        self._ending.add(error)
        self._wind_up()
        return self._ending.exception()

    def _wind_up(self) -> None:
        """Does the last tasks that are left. One that fails keeps none of the others from it."""
        self._signals.policy = PROTECTED
        while self._last_tasks:
            for _ in range(_ATTEMPTS):
                try:
                    self._last_tasks[0](self)
                    break
                except BaseException as error:
                    self._ending.add(error)
            self._last_tasks.popleft()

    def _stop(self) -> None:
        if self._engine.is_intact:
            self._trainee.stop_at(self._engine.step, self._ending.stop_reason())

    def _finish(self) -> None:
        self._trainee.finish()

    def _share_signal(self) -> None:
        """A signal may have come during the last round or the last save, to one process alone."""
        if self._has_left_together and not self._trainee.failure():
            self._has_left_together = False
            signal = max(self._cluster.agree(self._signals.received))
            if signal > self._signals.received:
                self._signals.received = signal

    def _close(self) -> None:
        self._trainee.close(self._ending.outcome)

    def _free_resources(self) -> None:
        self._resources.close()

    def _restore_handlers(self) -> None:
        self._signals.restore()


_LAST_TASKS = (
    Driver._land,
    Driver._stop,
    Driver._finish,
    Driver._share_signal,
    Driver._close,
    Driver._free_resources,
    Driver._restore_handlers,
)


def _checksum_of_shapes(round_: Round) -> int:
    shapes = [(block.size, block.form.leaves) for block in round_.blocks]
    return zlib.crc32(repr(shapes).encode()) >> 1  # It must fit a signed 32-bit integer.
