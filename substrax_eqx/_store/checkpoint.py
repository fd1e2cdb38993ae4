"""One checkpoint: finding a whole one, and reading it into a run's structure."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
from jaxtyping import Array

from .._core.errors import CheckpointError, SetupError, differences, warn
from .._core.numbers import is_whole_number
from .._core.placement import Placement
from .._data.stream import Bookmark
from .._progress.history import History
from .._progress.monitor import Monitor, Stall, Standing
from .._progress.snapshot import Progress
from .._progress.timing import Timing
from .._step.state import TrainState
from . import sealed, tagged_json
from .arrays import Index, Named, checksum_if_readable, described, read_arrays
from .description import ArrayLayout
from .directory import RunDirectory
from .history_files import read_history
from .migration import migrated
from .sealed import DamageError

RECORD = "checkpoint.json"
ARRAYS = "arrays"
FROZEN_INDEX = "index.json"
COUNTERS = ("step", "skipped", "streak", "validated", "callbacks_owed", "stop_reason")

_MOST_CHANGES_SHOWN = 5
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
    def at(cls, directory: RunDirectory, step: int) -> "Checkpoint":
        """Raises `DamageError` unless that step's checkpoint is whole."""
        folder = directory.checkpoint(step)
        sealed.verify(folder)
        record = sealed.read_json(folder / RECORD)
        directory.check_format(record)
        return cls(directory, migrated(record), *read_history(directory.history, record["history"]))

    @classmethod
    def latest(cls, directory: RunDirectory) -> "Checkpoint":
        """The latest that is whole; failing that, the latest whose arrays are."""
        problems = {}
        found = None
        for step in reversed(directory.steps()):
            try:
                checkpoint = cls.at(directory, step)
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
        """The one that the user asks for. By default the best, or without one the latest."""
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

    @property
    def monitor(self) -> Monitor:
        return Monitor(*self.record["monitor"])

    @property
    def standing(self) -> Standing:
        stored = self.record["standing"]
        stalls = {key: Stall(*values) for key, values in stored["stalls"].items()}
        return Standing(**stored | {"stalls": stalls})

    @property
    def folder(self) -> Path:
        return self.directory.checkpoint(self.step)

    def read_progress(self, placement: Placement) -> Progress:
        """All but the best run. Its Device values are those that the history shows at this step."""
        for damage in self.lost_history:
            warn(f"{damage}. The run goes on without that series.")
        bookmark = None
        if (path := self.folder / bookmark_name(placement)).exists():
            stored = sealed.read_json(path)
            bookmark = Bookmark(**{name: tagged_json.decoded(stored[name]) for name in stored})
        device_values = {
            name.removeprefix("device/"): value
            for name, value in self.history.at(self.step).items()
            if name.startswith("device/")
        }
        return Progress(
            **{name: self.record[name] for name in COUNTERS},
            history=self.history,
            device_values=device_values,
            tally=tagged_json.decoded(self.record["tally"]),
            bookmark=bookmark,
            standing=self.standing,
            timing=Timing(**self.record.get("timing", {})),
        )

    def read_state(self, layout: ArrayLayout, like: TrainState) -> TrainState:
        """The arrays, placed as those of `like`. A list that format 1 lacks comes back empty."""
        templates = layout.sections(like)
        index = self.record["arrays"]
        if layout.optimizer is None:
            index = index | {"params": index.get("prescribed", index["params"])}
        templates = {name: named for name, named in templates.items() if name in index}
        arrays = self._read(self.folder, index, templates, layout.placement)
        return TrainState(*(arrays.get(name, []) for name in TrainState._fields))

    def read_frozen(self, layout: ArrayLayout, given: Sequence[Array]) -> list[Array] | None:
        """The frozen arrays. `None` if theirs are damaged, but those given are the same."""
        folder = self.folder
        index = self.record["arrays"]
        if "frozen" not in index:
            folder = self.directory.frozen
            try:
                sealed.verify(folder)
            except DamageError as error:
                problem = f"The frozen weights are damaged: {error}."
                stored = self.record["frozen_crc32"]
                if stored is None or stored != checksum_if_readable(given):
                    raise DamageError(f"{problem} Pass a model that holds the same.") from None
                warn(f"{problem} Using the model's, which are the same.")
                return None
            index = sealed.read_json(folder / FROZEN_INDEX)
        if not (index["frozen"] or given):
            return []
        templates = {"frozen": layout.frozen(given)}
        return self._read(folder, index, templates, layout.placement)["frozen"]

    def refuse_changes(self, before: Mapping[str, str], now: Mapping[str, str]) -> None:
        """Raises `SetupError` if these two descriptions differ."""
        if changed := differences(before, now):
            shown = "; ".join(changed[:_MOST_CHANGES_SHOWN])
            left = len(changed) - _MOST_CHANGES_SHOWN
            more = f" And {left} more." if left > 0 else ""
            raise SetupError(
                f"{self.directory.path} holds a different run: {shown}.{more} "
                "Undo the change, or choose another run_dir."
            )

    def _read(
        self, folder: Path, index: Index, templates: Mapping[str, Named], placement: Placement
    ) -> dict[str, list[Array]]:
        """Checks the structure first, since Orbax would cast a wrong dtype silently."""
        for section, named in templates.items():
            before = _types_by_name(section, index[section])
            now = _types_by_name(section, [described(*pair) for pair in named])
            self.refuse_changes(before, now)
            order = "the order of leaves"
            self.refuse_changes({order: str(list(before))}, {order: str(list(now))})
        return read_arrays(folder / ARRAYS, index, templates, placement)


def _types_by_name(section: str, entries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {f"{_LABELS[section]} {e['name']}": f"{e['dtype']}{e['shape']}" for e in entries}
