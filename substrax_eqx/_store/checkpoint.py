"""One checkpoint: finding a whole one, and reading it into a run's structure."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array

from .._core.errors import CheckpointError, SetupError, differences, warn
from .._core.numbers import is_whole_number
from .._core.placement import Placement
from .._data.stream import Bookmark
from .._progress.history import History
from .._progress.monitor import Stall, Standing
from .._progress.position import Offset
from .._progress.snapshot import Progress
from .._progress.timing import Timing
from .._step.state import TrainState
from . import apart, sealed, tagged_json
from .arrays import Index, Named, Places, checksum_if_readable, described, read_arrays
from .description import ArrayLayout, RunDescription
from .directory import RECORD, RunDirectory
from .history_files import read_history
from .migration import migrated
from .sealed import DamageError

ARRAYS = "arrays"
COUNTERS = ("step", "skipped", "streak", "validated", "callbacks_owed", "changed_at", "stop_reason")

_LABELS = {
    "params": "the trained leaf",
    "frozen": "the frozen leaf",
    "layer_state": "the layer state",
    "ema": "the ema of",
    "ema_layer_state": "the ema of the layer state",
    "ema_weight": "the ema's",
    "optimizer": "the optimizer's",
}


def bookmark_name(placement: Placement) -> str:
    """The file of this process's place in the data."""
    if placement.cluster.is_alone:
        return "loader.json"
    return f"loader-{jax.process_index()}-of-{jax.process_count()}.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have passed their checksums.

    Attributes:
        directory: The run's.
        record: Its `checkpoint.json`, in today's format.
        history: The series that are intact.
        lost_history: What is wrong with the others.
    """

    directory: RunDirectory
    record: Mapping[str, Any]
    history: History
    lost_history: Sequence[DamageError]

    @classmethod
    def at(cls, directory: RunDirectory, step: int, *, checks_arrays: bool = True) -> "Checkpoint":
        """Raises `DamageError` unless it is whole. Checking the arrays means reading them all."""
        folder = directory.checkpoint(step)
        sealed.verify(folder, only=None if checks_arrays else RECORD)
        record = sealed.read_json(folder / RECORD)
        directory.check_format(record)
        history, lost = read_history(directory.history, record["history"])
        return cls(directory, migrated(record, directory), history, lost)

    @classmethod
    def latest(cls, directory: RunDirectory, *, checks_arrays: bool = True) -> "Checkpoint":
        """The latest that is whole; failing that, the latest whose arrays are."""
        problems = {}
        found = None
        for step in reversed(directory.steps()):
            try:
                checkpoint = cls.at(directory, step, checks_arrays=checks_arrays)
            except DamageError as error:
                problems[step] = error
                continue
            if not checkpoint.lost_history:
                found = checkpoint
                break
            problems[step] = checkpoint.lost_history[0]
            found = found or checkpoint
        if found is None:
            reasons = "; ".join(map(str, problems.values())) or "none has been saved yet"
            raise CheckpointError(f"{directory.path} has no whole checkpoint: {reasons}.")
        for step, problem in problems.items():
            if step > found.step:
                warn(
                    f"The checkpoint of step {step} is damaged: {problem}. "
                    f"Using that of step {found.step}."
                )
        return found

    @classmethod
    def chosen(
        cls, directory: RunDirectory, which: Literal["best", "latest"] | int | None
    ) -> "Checkpoint":
        """The one that the user asks for. By default the best, if later steps lost to it."""
        if not directory.contents():
            raise CheckpointError(f"{directory.path} holds no run.")
        directory.run_id()  # Checks the format.
        if which not in ("best", "latest", None):
            if not is_whole_number(which) or which not in directory.steps():
                raise CheckpointError(
                    f"which is 'best', 'latest' or a step in {directory.steps()}, not {which!r}."
                )
            return cls.at(directory, int(which))
        latest = cls.latest(directory)
        best_step = latest.standing.best_step
        if which == "best" and best_step is None:
            raise SetupError(
                f"The run in {directory.path} has no validation, so no best. Use 'latest'."
            )
        if which == "latest" or best_step in (None, latest.step):
            return latest
        if which is None and not latest.standing.has_tried_best:
            return latest
        try:
            return cls.at(directory, best_step)
        except DamageError as error:
            raise DamageError(
                f"The best checkpoint is damaged: {error}. Load another of the steps "
                f"{directory.steps()}."
            ) from None

    @property
    def step(self) -> int:
        return self.record["step"]

    @functools.cached_property
    def description(self) -> RunDescription:
        return RunDescription.from_json(self.record)

    @property
    def standing(self) -> Standing:
        stored = self.record["standing"]
        stalls = {key: Stall(*values) for key, values in stored["stalls"].items()}
        return Standing(**stored | {"stalls": stalls})

    @property
    def folder(self) -> Path:
        return self.directory.checkpoint(self.step)

    def read_progress(self, placement: Placement) -> Progress:
        """All but the best run."""
        for damage in self.lost_history:
            warn(f"{damage}. The run goes on without that series.")
        bookmark = None
        if (path := self.folder / bookmark_name(placement)).exists():
            stored = sealed.read_json(path)
            bookmark = Bookmark(**{name: tagged_json.decoded(stored[name]) for name in stored})
        return Progress(
            **{name: self.record[name] for name in COUNTERS},
            history=self.history,
            device_values=self._device_values(),
            offset=Offset(**self.record["offset"]),
            tally=tagged_json.decoded(self.record["tally"]),
            bookmark=bookmark,
            standing=self.standing,
            timing=Timing(**self.record.get("timing", {})),
        )

    def names(self, section: str) -> list[str]:
        """The paths of a section's arrays. A section that it lacks has none."""
        return [entry["name"] for entry in self._located(section)[1].get(section, [])]

    def other_arrays(self, layout: ArrayLayout, like: TrainState) -> list[str]:
        """How its state differs from `like` in structure. Orbax would cast a dtype silently."""
        sections = layout.sections(like).items()
        index = self.record["arrays"]
        return [
            p for name, named in sections if name in index for p in _problems(name, index, named)
        ]

    def read_state(self, layout: ArrayLayout, like: TrainState, on_host: bool) -> TrainState:
        """The arrays, placed as those of `like`. A list that format 1 lacks comes back empty."""
        index = self.record["arrays"]
        places = {
            name: None if on_host else getattr(like, name)
            for name in layout.sections(like)
            if name in index
        }
        arrays = read_arrays(self.folder / ARRAYS, index, places, layout.placement)
        return TrainState(*(arrays.get(name, []) for name in TrainState._fields))

    def read_section(self, section: str, placement: Placement, like: Places = None) -> list[Any]:
        """One section's arrays, placed as `like` or else in host memory.

        Raises:
            DamageError: They are stored apart, and that folder is not whole.
        """
        folder, index = self._located(section)
        if not index.get(section):
            return []
        return read_arrays(folder / ARRAYS, index, {section: like}, placement)[section]

    def read_named(self, section: str) -> dict[str, Any]:
        """The same by path, in host memory."""
        return dict(zip(self.names(section), self.read_section(section, Placement()), strict=True))

    def other_frozen(self, layout: ArrayLayout, like: Sequence[Any]) -> list[str]:
        """As `other_arrays`. Raises `DamageError` if they are stored apart, and damaged."""
        return _problems("frozen", self._located("frozen")[1], layout.frozen(like))

    def had_frozen(self, arrays: Sequence[Array]) -> bool:
        """Whether these are the frozen arrays that it was saved with."""
        stored = self.record["frozen_crc32"]
        return stored is not None and stored == checksum_if_readable(arrays)

    def folder_of(self, section: str) -> Path:
        """Its own, or the one that it shares with other checkpoints."""
        if section in self.record["apart"]:
            return self.directory.path / apart.Reference(*self.record["apart"][section]).folder
        return self.folder

    def _located(self, section: str) -> tuple[Path, Index]:
        if section not in self.record["apart"]:
            return self.folder, self.record["arrays"]
        if section not in self._verified:
            reference = apart.Reference(*self.record["apart"][section])
            self._verified[section] = apart.verified_index(self.directory, reference)
        return self.folder_of(section), self._verified[section]

    @functools.cached_property
    def _verified(self) -> dict[str, Index]:
        return {}

    def _device_values(self) -> dict[str, Any]:
        if self.record["device_values"] is not None:
            stored = tagged_json.decoded(self.record["device_values"])
            return {name: np.asarray(value) for name, value in stored.items()}
        row = self.history.at(self.step)
        names = [name for name in row if name.startswith("device/")]
        return {name.removeprefix("device/"): row[name] for name in names}


def _problems(section: str, index: Index, named: Named) -> list[str]:
    before = _types_by_name(section, index[section])
    now = _types_by_name(section, [described(*pair) for pair in named])
    order = "the order of leaves"
    return differences(before, now) or differences({order: str([*before])}, {order: str([*now])})


def _types_by_name(section: str, entries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {f"{_LABELS[section]} {e['name']}": f"{e['dtype']}{e['shape']}" for e in entries}
