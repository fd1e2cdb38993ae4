"""One checkpoint: writing it, finding a whole one, and reading it into a run's structure."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from .._arrays import Skeleton, total_bytes
from .._data.stream import Bookmark
from .._errors import CheckpointError, SetupError, differences, warn
from .._history import History
from .._placement import Placement
from .._snapshot import Progress, Snapshot, Stall, Standing
from .._step.finite import is_inexact
from .._step.rule import StepRule
from .._step.state import TrainState
from .._step.task import Task
from . import sealed, tagged_json
from .arrays import Index, Named, checksum, described, read_arrays, write_arrays
from .directory import FORMAT, RunDirectory
from .history_files import HistoryWriter, read_history
from .sealed import DamageError

_RECORD, _ARRAYS, _FROZEN_INDEX = "checkpoint.json", "arrays", "index.json"
_FROZEN_APART_BYTES = 1 << 20  # Less is cheap to repeat, which keeps each checkpoint independent.
_COUNTERS = ("step", "skipped", "streak", "validated", "callbacks_owed", "stop_reason")


def sections_of(task: Task, state: TrainState, optimizers: Skeleton | None) -> dict[str, Named]:
    def named(names: Sequence[str], arrays: Sequence[Any]) -> Named:
        return list(zip(names, arrays, strict=False))

    names, changing = task.model.names, len(state.params)
    averaged = [name for name, param in named(names, state.params) if is_inexact(param)]
    state_names = task.layer_state.names
    averaged_state = [name for name, x in named(state_names, state.layer_state) if is_inexact(x)]
    sections = {
        "params": named(names, state.params),
        "frozen": named(names[changing:], task.context.frozen),
        "layer_state": named(task.layer_state.names, state.layer_state),
        "ema": named(averaged, state.ema),
        "ema_layer_state": named(averaged_state, state.ema_layer_state),
        "ema_weight": named(["weight"], state.ema_weight),
    }
    return sections | (
        {"optimizer": named(optimizers.names, state.optimizer)} if optimizers else {}
    )


def _bookmark_name(placement: Placement) -> str:
    if placement.spans_processes:
        return f"loader-{jax.process_index()}-of-{jax.process_count()}.json"
    return "loader.json"


@dataclasses.dataclass(frozen=True)
class CheckpointWriter:
    directory: RunDirectory
    task: Task
    rule: StepRule
    description: Mapping[str, Any]
    history: HistoryWriter

    def write(self, snapshot: Snapshot) -> None:
        sections = sections_of(self.task, snapshot.state, self.rule.optimizers)
        if self.rule.prescribes_weights:  # So that a load needs no optimizer.
            prescribed = self.rule.prescribed_params(snapshot.state)
            sections["prescribed"] = list(zip(self.task.model.names, prescribed, strict=False))
        if total_bytes(self.task.context.frozen) > _FROZEN_APART_BYTES:
            self._write_frozen(sections.pop("frozen"))
        progress, placement = snapshot.progress, self.task.placement
        folder = self.directory.checkpoint(progress.step)
        temporary = self._started(folder)
        if progress.bookmark is not None:
            sealed.write_json(temporary / _bookmark_name(placement), _storable(progress.bookmark))
        index = write_arrays(temporary / _ARRAYS, sections, placement)
        with placement.together():
            if placement.writes:
                record = {
                    "format": FORMAT,
                    **{name: getattr(progress, name) for name in _COUNTERS},
                    "standing": dataclasses.asdict(progress.standing),
                    **self.description,
                    "history": self.history.append(progress.history),
                    "arrays": index,
                    "frozen_crc32": self._frozen_checksum,
                }
                sealed.write_json(temporary / _RECORD, record)
                sealed.seal(folder)

    @functools.cached_property
    def _frozen_checksum(self) -> int | None:
        return checksum(self.task.context.frozen)

    def _write_frozen(self, frozen: Named) -> None:
        folder, placement = self.directory.frozen, self.task.placement
        if not placement.gather([folder.exists()]).any():
            temporary = self._started(folder)
            index = write_arrays(temporary / _ARRAYS, {"frozen": frozen}, placement)
            with placement.together():
                if placement.writes:
                    sealed.write_json(temporary / _FROZEN_INDEX, index)
                    sealed.seal(folder)

    def _started(self, folder: Path) -> Path:
        temporary = sealed.temporary_for(folder)
        with self.task.placement.together():
            if self.task.placement.writes:
                temporary.mkdir(parents=True)
        return temporary


def _storable(bookmark: Bookmark) -> dict[str, Any]:
    """A state that JSON cannot hold is left out, and the loader is then put back by replay."""
    stored: dict[str, Any] = dict.fromkeys(Bookmark._fields)
    for name, value in bookmark._asdict().items():
        with contextlib.suppress(TypeError):
            stored[name] = tagged_json.encoded(value)
    return stored


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have passed their checksums."""

    directory: RunDirectory
    record: Mapping[str, Any]
    history: History
    lost_history: Sequence[DamageError]

    @classmethod
    def at(cls, directory: RunDirectory, step: int) -> "Checkpoint":
        folder = directory.checkpoint(step)
        sealed.verify(folder)
        record = sealed.read_json(folder / _RECORD)
        directory.check_format(record)
        return cls(directory, record, *read_history(directory.history, record["history"]))

    @classmethod
    def latest(cls, directory: RunDirectory) -> "Checkpoint":
        """The latest that is whole; failing that, the latest whose arrays are."""
        problems, found = {}, None
        for step in reversed(directory.steps()):
            try:
                checkpoint = cls.at(directory, step)
            except DamageError as error:
                problems[step] = error
                continue
            if not checkpoint.lost_history:
                found = checkpoint
                break
            problems[step], found = checkpoint.lost_history[0], found or checkpoint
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

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def standing(self) -> Standing:
        stored = self.record["standing"]
        return Standing(**stored | {"stalls": {k: Stall(*v) for k, v in stored["stalls"].items()}})

    def read(self, task: Task, like: TrainState, optimizers: Skeleton | None) -> Snapshot:
        """`like` gives the structure and the placement."""
        folder, placement = self.directory.checkpoint(self.step), task.placement
        templates = sections_of(task, like, optimizers)
        del templates["frozen"]
        index = self.record["arrays"]
        if optimizers is None:
            index = index | {"params": index.get("prescribed", index["params"])}
        if self.record["format"] == 1:
            del templates["ema_layer_state"], templates["ema_weight"]
        arrays = self._arrays(folder, index, templates, task)
        state = TrainState(*(arrays.get(name, []) for name in TrainState._fields))
        if self.record["format"] == 1 and state.ema:
            # That average had its full weight from the start, and left out the layer state.
            full = placement.put_like(1, like.ema_weight[0])
            state = task.average.started(state, full)._replace(ema=state.ema)
        for damage in self.lost_history:
            warn(f"{damage}. The run goes on without that series.")
        bookmark = None
        if (path := folder / _bookmark_name(placement)).exists():
            bookmark = Bookmark(
                **{k: tagged_json.decoded(v) for k, v in sealed.read_json(path).items()}
            )
        applied = {
            name.removeprefix("device/"): v
            for name, v in self.history.at(self.step).items()
            if name.startswith("device/")
        }
        progress = Progress(
            **{name: self.record[name] for name in _COUNTERS if name in self.record},
            history=self.history,
            device_values={k: v for k, v in applied.items() if k in task.fields.positions},
            bookmark=bookmark,
            standing=self.standing,
        )
        return Snapshot(state, progress)

    def restore_frozen(self, task: Task, like: TrainState) -> bool:
        """Puts the frozen arrays into `task`. False if their folder must be written again."""
        folder, index = self.directory.checkpoint(self.step), self.record["arrays"]
        if "frozen" not in index:
            folder = self.directory.frozen
            try:
                sealed.verify(folder)
            except DamageError as error:
                problem, given = f"The frozen weights are damaged: {error}.", task.context.frozen
                stored = self.record["frozen_crc32"]
                if stored is None or stored != checksum(given):
                    raise DamageError(f"{problem} Pass a model that holds the same.") from None
                warn(f"{problem} Using the model's, which are the same.")
                return False
            index = sealed.read_json(folder / _FROZEN_INDEX)
        templates = {"frozen": sections_of(task, like, None)["frozen"]}
        if index["frozen"] or templates["frozen"]:
            # In place, so that nothing keeps the fresh ones alive.
            task.context.frozen[:] = self._arrays(folder, index, templates, task)["frozen"]
        return True

    def refuse_changes(self, before: Mapping[str, str], now: Mapping[str, str]) -> None:
        if changed := differences(before, now):
            more = f" And {len(changed) - 5} more." if len(changed) > 5 else ""
            raise SetupError(
                f"{self.directory.path} holds a different run: {'; '.join(changed[:5])}.{more} "
                "Undo the change, or choose another run_dir."
            )

    def _arrays(
        self, folder: Path, index: Index, templates: Mapping[str, Named], task: Task
    ) -> dict[str, list[Any]]:
        """Checks the structure first, since Orbax would cast a wrong dtype silently."""

        def kinds(section: str, entries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
            return {f"{_LABELS[section]} {e['name']}": f"{e['dtype']}{e['shape']}" for e in entries}

        for section, named in templates.items():
            now = kinds(section, [described(*pair) for pair in named])
            before = kinds(section, index[section])
            self.refuse_changes(before, now)
            self.refuse_changes(
                {"the order of leaves": str(list(before))}, {"the order of leaves": str(list(now))}
            )
        return read_arrays(folder / _ARRAYS, index, templates, task.placement)


_LABELS = {
    "params": "the trained leaf",
    "frozen": "the frozen leaf",
    "layer_state": "the layer state",
    "ema": "the ema of",
    "ema_layer_state": "the ema of the layer state",
    "ema_weight": "the ema's",
    "optimizer": "the optimizer's",
}
