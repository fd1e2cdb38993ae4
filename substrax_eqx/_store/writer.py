"""Writing one checkpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from .._core.arrays import total_bytes
from .._data.stream import Bookmark
from .._progress.snapshot import Progress, Snapshot
from . import sealed, tagged_json
from .arrays import Index, checksum_if_readable, write_arrays
from .checkpoint import ARRAYS, COUNTERS, FROZEN_INDEX, RECORD, bookmark_name
from .description import ArrayLayout, RunDescription
from .directory import FORMAT, RunDirectory
from .history_files import HistoryWriter

_FROZEN_APART_BYTES = 1 << 20  # Less is cheap to repeat, which keeps each checkpoint independent.


@dataclasses.dataclass(frozen=True)
class CheckpointWriter:
    """Writes a run's checkpoints, each whole or not at all. All its processes must take part."""

    directory: RunDirectory
    description: RunDescription
    layout: ArrayLayout
    frozen: Sequence[Array]
    history: HistoryWriter

    def write(self, snapshot: Snapshot) -> None:
        state, progress = snapshot
        placement = self.layout.placement
        sections = self.layout.sections(state)
        if self.layout.prescribed is not None:  # So that a load needs no optimizer.
            weights = self.layout.prescribed(state)
            sections["prescribed"] = list(zip(self.layout.model, weights, strict=False))
        if total_bytes(self.frozen) > _FROZEN_APART_BYTES:
            self._write_frozen_once()
        else:
            sections["frozen"] = self.layout.frozen(self.frozen)

        folder = self.directory.checkpoint(progress.step)
        temporary = self._started(folder)
        if progress.bookmark is not None:
            sealed.write_json(temporary / bookmark_name(placement), _storable(progress.bookmark))
        index = write_arrays(temporary / ARRAYS, sections, placement)
        with placement.cluster.together():
            if placement.cluster.is_leader:
                sealed.write_json(temporary / RECORD, self._record(progress, index))
                sealed.seal(folder)

    def _record(self, progress: Progress, index: Index) -> dict[str, Any]:
        description = self.description
        return {
            "format": FORMAT,
            **{name: getattr(progress, name) for name in COUNTERS},
            "standing": dataclasses.asdict(progress.standing),
            "timing": dict(progress.timing),
            "tally": tagged_json.encoded(dict(progress.tally)),
            "run_id": description.run_id,
            "total_steps": description.total_steps,
            "monitor": description.monitor,
            "identity": description.identity,
            "choices": description.choices,
            "hyperparameters": {str(i): repr(v) for i, v in description.hyperparameters.items()},
            "history": self.history.append(progress.history),
            "arrays": index,
            "frozen_crc32": self._frozen_checksum,
        }

    @functools.cached_property
    def _frozen_checksum(self) -> int | None:
        return checksum_if_readable(self.frozen)

    def _write_frozen_once(self) -> None:
        folder = self.directory.frozen
        placement = self.layout.placement
        if placement.cluster.any(folder.exists()):
            return
        temporary = self._started(folder)
        sections = {"frozen": self.layout.frozen(self.frozen)}
        index = write_arrays(temporary / ARRAYS, sections, placement)
        with placement.cluster.together():
            if placement.cluster.is_leader:
                sealed.write_json(temporary / FROZEN_INDEX, index)
                sealed.seal(folder)

    def _started(self, folder: Path) -> Path:
        """The temporary folder to write into, once it exists for all processes."""
        cluster = self.layout.placement.cluster
        temporary = sealed.temporary_for(folder)
        with cluster.together():
            if cluster.is_leader:
                temporary.mkdir(parents=True)
        return temporary


def _storable(bookmark: Bookmark) -> dict[str, Any]:
    """A state that JSON cannot hold is left out, and the loader is then put back by replay."""
    stored: dict[str, Any] = dict.fromkeys(Bookmark._fields)
    for name, value in bookmark._asdict().items():
        with contextlib.suppress(TypeError):
            stored[name] = tagged_json.encoded(value)
    return stored
