"""Writing checkpoints on another thread, and removing those that are no longer wanted."""

import collections
import concurrent.futures
import contextlib
import importlib.metadata
import math
import platform
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._compile.program import DONATED_BYTES
from .._core.arrays import is_key, total_bytes
from .._core.errors import SetupError
from .._progress.snapshot import Progress, Snapshot
from .._step.state import TrainState
from . import apart, sealed
from .description import ArrayLayout, Provenance, RunDescription
from .directory import FORMAT, RunDirectory
from .history_files import HistoryWriter
from .metrics_log import MetricsLog
from .writer import CheckpointWriter

_REST_FACTOR = 50  # New bests are saved for at most one part in this many of the time.
_WAITING_BYTES = 256 << 20
_PACKAGES = ("substrax-eqx", "jax", "jaxlib", "equinox", "optax", "orbax-checkpoint", "numpy")


class _Moment(NamedTuple):
    """Orders snapshots. A step saved before its validation or callbacks is saved again after."""

    step: int
    validated: int
    judged: int
    callbacks_done: int  # At most 0.

    @classmethod
    def of(cls, progress: Progress) -> "_Moment":
        judged = progress.standing.judged
        return cls(progress.step, progress.validated, judged, -progress.callbacks_owed)


class Saver:
    """Owns a run's directory during one `train`.

    Args:
        directory: Where to write.
        description: What each checkpoint says of the run.
        provenance: What it says of the experiment and the model.
        layout: The names of its arrays.
        frozen: The arrays that no step changes.
        types: The types of its state.
        keep: How many checkpoints stay beside the latest.
        log_every: Steps between the rows of its log.

    Attributes:
        logger: Writes the directory's log.
    """

    def __init__(
        self,
        directory: RunDirectory,
        description: RunDescription,
        provenance: Provenance,
        layout: ArrayLayout,
        *,
        frozen: Sequence[Array],
        types: TrainState,
        keep: int,
        log_every: int,
    ) -> None:
        self.logger = MetricsLog(directory.metrics)
        self._directory = directory
        self._description = description
        self._provenance = provenance
        self._log_every = log_every
        self._layout = layout
        self._frozen = frozen
        self._types = types
        self._keep = keep
        self._cluster = layout.placement.cluster
        # A small model can improve faster than it can be saved, so its bests wait here.
        self._bests: collections.deque[Snapshot] = collections.deque(maxlen=keep)
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "substrax-checkpoint")
        self._job: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._job.set_result(None)
        self._rested_at = time.monotonic()
        self._buffer: TrainState | None = None
        self._writer: CheckpointWriter | None = None

    def open(self, progress: Progress, resources: contextlib.ExitStack) -> None:
        """Takes the directory's lock until `resources` is closed, for a run that stands here."""
        directory = self._directory
        with self._cluster.together():
            if self._cluster.is_leader:
                resources.enter_context(directory.locked())
                self._claim(progress)
        resources.enter_context(self._worker)
        step = max(directory.steps(), default=0)
        self._saved = min(_Moment.of(progress), _Moment(step, step, step, 0))
        history = HistoryWriter(
            directory.history, progress.history, max(directory.steps(), default=-1)
        )
        self._writer = CheckpointWriter(
            directory, self._description, self._provenance, self._layout, self._frozen, history
        )

    def save_alone(self, snapshot: Snapshot) -> None:
        """Opens the directory, writes this snapshot and its best, and closes it again."""
        with contextlib.ExitStack() as resources:
            self.open(snapshot.progress, resources)
            best = snapshot.progress.best
            is_missing = best is not None and self._saved.step < best.progress.step
            earlier = (
                [best]
                if best and is_missing and best.progress.step < snapshot.progress.step
                else []
            )
            self._write([*earlier, snapshot])

    @property
    def has_checkpoints(self) -> bool:
        return self._saved.step > 0

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    @property
    def is_busy(self) -> bool:
        return not self._job.done()

    @property
    def has_time_for_bests(self) -> bool:
        """Whether bests are waiting, and writing them would take only a small share of the time."""
        return bool(self._bests) and time.monotonic() > self._rested_at

    def prepare(self) -> bool:
        """Starts to make a buffer for the copies of a large state, if none is made. True if so.

        The first write to fresh memory costs several times a copy, so the loop is spared it.
        """
        if self._buffer is not None or not self._cluster.is_alone:
            return False
        if total_bytes(self._types) <= DONATED_BYTES:
            return False
        self._job = self._worker.submit(self._make_buffer)
        return True

    def buffered(self, state: TrainState) -> TrainState | None:
        """A copy for the next `save` alone, if there is a buffer for one."""
        self.wait()
        if self._buffer is None:
            return None
        return self._layout.placement.offloaded(state, into=self._buffer)

    def note_best(self, snapshot: Snapshot) -> None:
        """Lets it wait for the next `save`."""
        if total_bytes(snapshot.state) * len(self._bests) > _WAITING_BYTES:
            self._bests.popleft()
        self._bests.append(snapshot)

    def save(self, latest: Snapshot | None) -> None:
        """Starts to write the bests that are waiting, then `latest`, unless they are written."""
        self.wait()
        by_step = {s.progress.step: s for s in (*self._bests, latest) if s is not None}
        snapshots = [s for s in by_step.values() if _Moment.of(s.progress) > self._saved]
        if snapshots:
            self._job = self._worker.submit(self._write, snapshots)
        self._bests.clear()
        if not self._cluster.is_alone:  # Its collectives must not mix with a step's.
            self.wait()

    def failure(self) -> BaseException | None:
        """What the last save raised, once it is over."""
        return None if self.is_busy else self._job.exception()

    def wait(self) -> None:
        """Until the last save is over. Raises what it raised."""
        self._job.result()

    def _claim(self, progress: Progress) -> None:
        step = progress.step
        directory = self._directory
        description = self._description
        if step and directory.is_unfinished_copy():
            for old in directory.steps():
                sealed.remove(directory.checkpoint(old))
        elif directory.run_id() not in (None, description.run_id):
            raise SetupError(f"{directory.path} now holds another run. Choose another run_dir.")
        if (latest := max(directory.steps(), default=-1)) > step:
            raise SetupError(
                f"{directory.path} holds this run up to step {latest}, which training again from "
                f"step {step} would overwrite. To branch, use run.replace(run_dir=...)."
            )
        info = {
            "format": FORMAT,
            "run_id": description.run_id,
            "starts_at": step if latest < 0 else 0,
            "experiment": description.experiment,
            "settings": description.settings,
            "versions": _versions(),
        }
        with sealed.explaining(f"write to {directory.path}"):
            sealed.write_json(directory.info, info)
            sealed.write_text(directory.report, self._provenance.report + "\n")
            if step > max(latest, 0):
                self.logger.catch_up(progress, latest, self._log_every)

    def _make_buffer(self) -> None:
        def touched(like: jax.ShapeDtypeStruct) -> np.ndarray | jax.ShapeDtypeStruct:
            return like if is_key(like) else np.ones(like.shape, like.dtype)

        self._buffer = jax.tree.map(touched, self._types)

    def _write(self, snapshots: list[Snapshot]) -> None:
        assert self._writer is not None
        started = time.monotonic()
        directory = self._directory
        while snapshots:
            snapshot = snapshots.pop(0)  # So that each is freed once it is written.
            with sealed.explaining(f"save step {snapshot.progress.step} to {directory.path}"):
                try:
                    self._writer.write(snapshot)
                    self._saved = _Moment.of(snapshot.progress)
                    if self._cluster.is_leader:
                        self._remove_surplus(snapshot.progress)
                finally:
                    if self._cluster.is_leader:  # A full disk gets its space back.
                        directory.tidy()
        self._rested_at = started + _REST_FACTOR * (time.monotonic() - started)

    def _remove_surplus(self, progress: Progress) -> None:
        """Keeps the latest, and `keep` by `monitor`; where that cannot rank them, the newer."""
        monitor = self._description.monitor

        def rank(step: int) -> tuple[float, int]:
            value = progress.history.at(step).get(monitor.series_in(progress.history))
            cost = math.inf
            if value is not None and step >= progress.standing.since:
                cost = monitor.cost(float(value))
            return cost, (step if math.isfinite(cost) else -step)

        surplus = set(sorted(self._directory.steps(), key=rank)[self._keep :])
        for step in surplus - {progress.step, progress.standing.best_step}:
            sealed.remove(self._directory.checkpoint(step))
        assert self._writer is not None
        apart.remove_unused(self._directory, list(self._writer.references.values()))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
