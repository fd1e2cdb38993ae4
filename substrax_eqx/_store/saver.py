"""When checkpoints are written, and which are kept. The writing happens on another thread."""

import collections
import concurrent.futures
import contextlib
import enum
import importlib.metadata
import math
import platform
import time
from collections.abc import Sequence

import jax
import numpy as np

from .._arrays import is_key, total_bytes
from .._errors import SetupError
from .._plan.description import choices, identity, settings_used
from .._plan.plan import Plan
from .._plan.report import report
from .._snapshot import Progress, Snapshot
from .._step.programs import DONATED_BYTES
from .._step.state import TrainState
from ..loggers import JSONLines, Logger, RunInfo
from . import sealed
from .checkpoint import CheckpointWriter
from .directory import FORMAT, RunDirectory
from .history_files import HistoryWriter

_PERIOD_SECONDS = 300
_REST_FACTOR = 50  # New bests are saved for at most one part in this many of the time.
_WAITING_BYTES = 256 << 20
_PACKAGES = ("substrax-eqx", "jax", "jaxlib", "equinox", "optax", "orbax-checkpoint", "numpy")


class Due(enum.IntEnum):
    """What should be saved now. `LATEST` includes the bests that are waiting."""

    NOTHING = 0
    BEST = 1
    LATEST = 2


class NoSaver:
    """Without a `run_dir`."""

    loggers: Sequence[Logger] = ()

    def due(self) -> Due:
        return Due.NOTHING

    def note_best(self, snapshot: Snapshot) -> None:
        pass

    def buffered(self, state: TrainState) -> TrainState | None:
        return None

    def save(self, latest: Snapshot | None) -> None:
        pass

    def failure(self) -> BaseException | None:
        return None

    def wait(self) -> None:
        pass


class _Metrics(JSONLines):
    """The directory's own log. The directory has its report, and guards against other runs."""

    def start(self, info: RunInfo) -> None:
        self.open_after(info.step)


class Saver(NoSaver):
    """Writes a run's checkpoints. It holds the directory's lock until `resources` is closed."""

    def __init__(self, plan: Plan, progress: Progress, resources: contextlib.ExitStack) -> None:
        assert plan.directory is not None
        self._plan, self._directory = plan, RunDirectory(plan.directory)
        self._placement = plan.task.placement
        # A small model can improve faster than it can be saved, so its bests wait here.
        self._bests: collections.deque[Snapshot] = collections.deque(maxlen=plan.settings.keep)
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "substrax-checkpoint")
        self._job: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._job.set_result(None)
        self._saved_at = self._rested_at = time.monotonic()
        is_large = total_bytes(plan.training.carry_types.state) > DONATED_BYTES
        self._needs_buffer = is_large and not self._placement.spans_processes
        self._buffer: TrainState | None = None
        self.loggers = (_Metrics(self._directory.metrics),)
        self._open(progress, resources)

    def _open(self, progress: Progress, resources: contextlib.ExitStack) -> None:
        plan, directory = self._plan, self._directory
        with self._placement.together():
            if self._placement.writes:
                resources.enter_context(directory.locked())
                self._claim(progress.step)
        resources.enter_context(self._worker)
        saved_step = max(directory.steps(), default=0)
        self._saved = min(_moment(progress), (saved_step, saved_step, 0))
        description = {
            "run_id": plan.run_id,
            "total_steps": plan.horizon.total,
            "monitor": plan.settings.monitored,
            "identity": identity(plan),
            "choices": choices(plan),
            "hyperparameters": {str(i): repr(v) for i, v in plan.hyperparameters.items()},
        }
        history = HistoryWriter(directory.history, progress.history, saved_step)
        rule = plan.training.mode
        self._writer = CheckpointWriter(directory, plan.task, rule, description, history)
        if progress.best is not None:
            self.note_best(progress.best)

    def _claim(self, step: int) -> None:
        plan, directory = self._plan, self._directory
        if directory.run_id() not in (None, plan.run_id):
            raise SetupError(f"{directory.path} now holds another run. Choose another run_dir.")
        if (latest := max(directory.steps(), default=0)) > step:
            raise SetupError(
                f"{directory.path} holds this run up to step {latest}, which training again from "
                f"step {step} would overwrite. To branch, pass model=run.model and a new run_dir."
            )
        info = {
            "format": FORMAT,
            "run_id": plan.run_id,
            "experiment": type(plan.task.experiment).__qualname__,
            "settings": settings_used(plan),
            "versions": _versions(),
        }
        with sealed.explaining(f"write to {directory.path}"):
            if not latest:  # An attempt that saved no step may have frozen other weights.
                sealed.remove(directory.frozen)
                if directory.frozen.exists():
                    directory.set_aside(directory.frozen)
            sealed.write_json(directory.info, info)
            sealed.write_text(directory.report, report(plan) + "\n")

    def due(self) -> Due:
        now = time.monotonic()
        if not self._job.done() or self.failure():
            return Due.NOTHING
        every = self._plan.settings.checkpoint_every
        is_time = not every and now > self._saved_at + _PERIOD_SECONDS
        if (every or is_time) and self._needs_buffer and self._buffer is None:
            self._job = self._worker.submit(self._make_buffer)
            return Due.NOTHING
        if is_time:
            return Due.LATEST
        return Due.BEST if self._bests and now > self._rested_at else Due.NOTHING

    def _make_buffer(self) -> None:
        """The first write to fresh memory costs several times a copy, so the loop is spared it."""
        self._buffer = jax.tree.map(
            lambda like: like if is_key(like) else np.ones(like.shape, like.dtype),
            self._plan.training.carry_types.state,
        )

    def buffered(self, state: TrainState) -> TrainState | None:
        """A copy for the next `save` alone, if there is a buffer for one."""
        self.wait()
        return self._buffer and self._placement.offloaded(state, into=self._buffer)

    def note_best(self, snapshot: Snapshot) -> None:
        if total_bytes(snapshot.state) * len(self._bests) > _WAITING_BYTES:
            self._bests.popleft()
        self._bests.append(snapshot)

    def save(self, latest: Snapshot | None) -> None:
        """Starts to write the bests that are waiting, then `latest`, unless they are written."""
        self.wait()
        by_step = {s.progress.step: s for s in (*self._bests, latest) if s is not None}
        snapshots = [s for s in by_step.values() if _moment(s.progress) > self._saved]
        if snapshots:
            self._job = self._worker.submit(self._write, snapshots)
        self._bests.clear()
        if latest is not None:
            self._saved_at = time.monotonic()
        if self._placement.spans_processes:  # Its collectives must not mix with a step's.
            self.wait()

    def failure(self) -> BaseException | None:
        return self._job.exception() if self._job.done() else None

    def wait(self) -> None:
        self._job.result()

    def _write(self, snapshots: list[Snapshot]) -> None:
        started, directory = time.monotonic(), self._directory
        while snapshots:
            snapshot = snapshots.pop(0)
            with sealed.explaining(f"save step {snapshot.progress.step} to {directory.path}"):
                try:
                    self._writer.write(snapshot)
                    self._saved = _moment(snapshot.progress)
                    self._remove_surplus(snapshot.progress)
                finally:
                    if self._placement.writes:  # A full disk gets its space back.
                        directory.tidy()
        self._rested_at = started + _REST_FACTOR * (time.monotonic() - started)

    def _remove_surplus(self, progress: Progress) -> None:
        """Keeps the latest, and `keep` by `monitor`; where that cannot rank them, the newer."""
        name, mode = self._plan.settings.monitored

        def rank(step: int) -> tuple[float, int]:
            value = progress.history.at(step).get(f"val/{name}", math.nan)
            return (
                (float(value if mode == "min" else -value), step)
                if np.isfinite(value)
                else (math.inf, -step)
            )

        steps = self._directory.steps() if self._placement.writes else []
        surplus = set(sorted(steps, key=rank)[self._plan.settings.keep :])
        for step in surplus - {progress.step, progress.standing.best_step}:
            sealed.remove(self._directory.checkpoint(step))


def _moment(progress: Progress) -> tuple[int, int, int]:
    """A step that was saved before its validation or its callbacks is saved again after them."""
    return progress.step, progress.validated, -progress.callbacks_owed


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
