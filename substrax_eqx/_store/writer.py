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
from . import apart, sealed, tagged_json
from .arrays import Index, Named, checksum_if_readable, write_arrays
from .checkpoint import ARRAYS, COUNTERS, bookmark_name
from .description import ArrayLayout, Provenance, RunDescription
from .directory import FORMAT, RECORD, RunDirectory
from .history_files import HistoryWriter

_APART_BYTES = 1 << 20  # Less is cheap to repeat, which keeps each checkpoint independent.


@dataclasses.dataclass(frozen=True)
class CheckpointWriter:
    """Writes a run's checkpoints, each whole or not at all. All its processes must take part."""

    directory: RunDirectory
    description: RunDescription
    provenance: Provenance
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
        for section, named in self._constants.items():
            if section in self.references:
                self._write_once(section, named)
            else:
                sections[section] = named

        folder = self.directory.checkpoint(progress.step)
        temporary = self._started(folder)
        if progress.bookmark is not None:
            sealed.write_json(temporary / bookmark_name(placement), _storable(progress.bookmark))
        index = write_arrays(temporary / ARRAYS, sections, placement)
        with placement.cluster.together():
            if placement.cluster.is_leader:
                sealed.write_json(temporary / RECORD, self._record(progress, index))
                sealed.seal(folder)

    @functools.cached_property
    def references(self) -> dict[str, apart.Reference]:
        """Where the sections are that its checkpoints share."""
        cluster = self.layout.placement.cluster
        return {
            section: apart.find(self.directory, section, apart.key_of(named, cluster))
            for section, named in self._constants.items()
            if total_bytes([array for _, array in named]) > _APART_BYTES
        }

    @property
    def _constants(self) -> dict[str, Named]:
        return {"frozen": self.layout.frozen(self.frozen), "fields": self.provenance.arrays}

    def _record(self, progress: Progress, index: Index) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **{name: getattr(progress, name) for name in COUNTERS},
            "offset": progress.offset._asdict(),
            "standing": dataclasses.asdict(progress.standing),
            "device_values": tagged_json.encoded(dict(progress.device_values)),
            "timing": dict(progress.timing),
            "tally": tagged_json.encoded(dict(progress.tally)),
            **self.description.as_json(),
            "fields": self.provenance.fields,
            "parts": self.provenance.parts,
            "history": self.history.append(progress.history),
            "arrays": index,
            "apart": self.references,
            "frozen_crc32": self._frozen_checksum,
        }

    @functools.cached_property
    def _frozen_checksum(self) -> int | None:
        return checksum_if_readable(self.frozen)

    def _write_once(self, section: str, named: Named) -> None:
        reference = self.references[section]
        folder = self.directory.path / reference.folder
        placement = self.layout.placement
        if placement.cluster.any(folder.exists()):
            return
        temporary = self._started(folder)
        index = write_arrays(temporary / ARRAYS, {section: named}, placement)
        with placement.cluster.together():
            if placement.cluster.is_leader:
                sealed.write_json(temporary / apart.INDEX, {**index, "key": reference.key})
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
