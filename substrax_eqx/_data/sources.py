"""Training data as blocks. A source's position counts batches from the start of the run."""

import abc
import copy
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._core.arrays import aligned_empty
from .._core.errors import SetupError
from .._core.placement import Placement
from . import loaders
from .array_loader import ArrayLoader, Steered
from .batches import (
    Block,
    BlockWriter,
    Form,
    capacity_for,
    flatten_batch,
    in_jax_dtypes,
    own_batch,
    splits,
)
from .loaders import Access
from .stream import Bookmark, Stream

_RESIDENT_BYTES_ON_CPU = 1 << 30
_RESIDENT_SHARE_OF_MEMORY = 8  # Data may take one part in this many.
_SHORTEST_EPOCH = 0.9  # Of another pass. Bucketing by length makes passes differ a little.
_live_streams: "weakref.WeakSet[StreamSource]" = weakref.WeakSet()


@dataclasses.dataclass
class Taken:
    """Whole steps' worth of batches: fewer than asked for after an error or a stop."""

    blocks: list[Block]
    bookmark: Bookmark | None = None  # At their end.
    error: BaseException | None = None


class BatchSource(abc.ABC):
    """A source of training batches, which can serve them from any position of a run.

    Attributes:
        first: The run's first batch, to trace the step with.
        length: Batches per epoch, where that is known.
        left_out: How many rows an epoch leaves out, as they do not fill a batch.
        cycle: Its rows, if its batches go round and round them regardless of epochs.
        start: The bookmark of position 0, for a loader that needs one to go back.
        staged_bytes: What one batch costs to stage.
        rewinds: Whether it can go back at all.
    """

    first: Block
    length: int | None = None
    left_out: int = 0
    cycle: int | None = None
    start: Bookmark | None = None
    staged_bytes: int = 0
    rewinds: bool = True

    @abc.abstractmethod
    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        """`steps * accum` batches from `position` on.

        Args:
            mark: A bookmark at or before that position.
            position: How many batches the run has had.
            steps: How many steps to read for.
            accum: Batches per step.
            stop: Asked between steps, by a source that may be slow. If true, it returns early.
        """

    def reseeded(self, seed: int) -> "BatchSource":
        """The source of another member of a sweep."""
        return self

    def shifted(self, rows: int) -> "BatchSource":
        """The source whose batches all start this many rows later, if it can cut them so."""
        return self


class NoSource(BatchSource):
    """The source of an experiment without a loader: every batch is `None`."""

    def __init__(self) -> None:
        form, _ = flatten_batch(None)
        self.first = Block(form, size=1, tables=())

    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        sizes = _block_sizes(steps * accum, self.first.capacity)
        return Taken([self.first._replace(size=size) for size in sizes])


class ArraySource(BatchSource):
    """A source of an `ArrayLoader`'s data, whose order may depend on the run's seed."""


class IndexedSource(ArraySource):
    """Reads an `ArrayLoader`'s arrays by row: on the device if they fit, else on the host.

    The rows of a batch follow from its position alone, so this source needs no bookmark.
    """

    def __init__(self, loader: ArrayLoader, seed: int, placement: Placement) -> None:
        self._loader = loader
        self._seed = seed
        self._placement = placement
        self.length, self.left_out = divmod(loader.examples, loader.batch_size)
        if not self.length:
            raise SetupError(
                f"The training data has {loader.examples} examples, fewer than one batch of "
                f"{loader.batch_size}. Lower batch_size."
            )
        self._form = in_jax_dtypes(loader.form(loader.batch_size))
        check_divides(self._form, placement)
        self.cycle = None if loader.shuffle else loader.examples
        self._shift = 0
        self._latest_order: dict[int, np.ndarray] = {}
        self._resident = []
        self.staged_bytes = self._form.bytes
        if not placement.spans_processes and fits_on_device(loader, placement):
            self._resident = list(map(placement.put, own_batch(self._form, loader.arrays)))
            self.staged_bytes = np.dtype(np.int32).itemsize * loader.batch_size
        (self.first,) = self._blocks(position=0, count=1)

    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        return Taken(self._blocks(position, steps * accum))

    def reseeded(self, seed: int) -> "IndexedSource":
        source = copy.copy(self)
        source._seed = seed
        source._latest_order = {}
        return source

    def shifted(self, rows: int) -> "IndexedSource":
        source = copy.copy(self)
        source._shift = rows
        return source

    def _blocks(self, position: int, count: int) -> list[Block]:
        if self._resident:
            return self._blocks_of_indices(position, count)
        return self._blocks_of_rows(position, count)

    def _blocks_of_indices(self, position: int, count: int) -> list[Block]:
        blocks = []
        capacity = capacity_for(self.staged_bytes)
        for size in _block_sizes(count, capacity):
            table = aligned_empty((capacity, self._loader.batch_size), np.int32)
            self._write_indices(position, table[:size])
            placed = self._placement.put(table, self._placement.split(1))
            blocks.append(Block(self._form, size, [placed], self._resident))
            position += size
        return blocks

    def _blocks_of_rows(self, position: int, count: int) -> list[Block]:
        indices = np.empty((count, self._loader.batch_size), np.int64)
        self._write_indices(position, indices)
        own_indices = indices[:, self._placement.share(self._loader.batch_size)]
        form = self._loader.form(own_indices.shape[1])
        writer = BlockWriter(self._placement)
        for rows in own_indices:
            writer.add(form, [array[rows] for array in self._loader.arrays])
        return writer.flush()

    def _write_indices(self, position: int, table: np.ndarray) -> None:
        """Fills each row of `table` with one batch's indices, from `position` on."""
        loader = self._loader
        # A shuffled epoch drops its last rows. Unshuffled, they would be the same ones each time,
        # so the batches go round and round all the rows instead.
        rows_per_lap = loader.examples
        if loader.shuffle:
            rows_per_lap -= self.left_out
        lap, offset = divmod(position * loader.batch_size + self._shift, rows_per_lap)
        unfilled = table.reshape(-1)
        while len(unfilled):
            rows = self._order(lap)[offset : min(rows_per_lap, offset + len(unfilled))]
            unfilled[: len(rows)] = rows
            unfilled = unfilled[len(rows) :]
            lap += 1
            offset = 0

    def _order(self, epoch: int) -> np.ndarray:
        if not self._loader.shuffle:
            epoch = 0
        if epoch not in self._latest_order:
            self._latest_order = {epoch: self._loader.order(epoch, self._seed)}
        return self._latest_order[epoch]


class StreamSource(BatchSource):
    """Iterates any loader, epoch after epoch, and copes with an evaluation that reads it too.

    Attributes:
        loader: The user's own object.
    """

    def __init__(self, loader: Any, seed: int, placement: Placement) -> None:
        self.loader = loader
        self._placement = placement
        self._iterable = loader
        if loaders.access_to(loader) is Access.STEERED:
            self._iterable = Steered.for_training(loader, seed)
        self._stream = Stream(self._iterable)
        self.length = self._stream.length
        self.start = self._stream.start
        self.rewinds = not loaders.is_one_shot(loader)
        writer = BlockWriter(placement)
        writer.add(*self._stream.first)
        (self.first,) = writer.flush()
        check_divides(self.first.form, placement)
        self.staged_bytes = self.first.form.bytes
        self._has_lost_place = False
        self._other_pass_length: int | None = None
        _live_streams.add(self)

    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        writer = BlockWriter(self._placement)
        taken = Taken([], mark)
        done = 0
        try:
            if steps and self._has_lost_place:
                self._find_place(mark or self._stream.start)
            with self._stream.reading():
                if steps:
                    self._stream.seek(mark or self._stream.start, position)
                while done < steps and not (done and stop()):
                    if done == steps - 1:
                        self._stream.note_state()
                    for _ in range(accum):
                        if self._other_pass_length is None:
                            writer.add(*next(self._stream))
                        else:
                            writer.add(*self._next_after_other_pass(self._other_pass_length))
                    done += 1
                if done:
                    taken.bookmark = self._stream.bookmark()
        except BaseException as error:
            taken.error = error
        blocks = writer.flush()  # A block that was refused is missing, and may end inside a step.
        taken.blocks = cut(blocks, min(done, sum(b.size for b in blocks) // accum) * accum)
        self.staged_bytes = max((b.form.bytes for b in taken.blocks), default=self.staged_bytes)
        return taken

    def lend_loader(self) -> None:
        """Lets an evaluation read the loader from its start. The next `take` puts it back."""
        if not loaders.has_one_position(self.loader):
            return
        is_between_epochs = self._stream.bookmark().served == self.length
        if loaders.has_state(self.loader) or not is_between_epochs:
            self._has_lost_place = True
            self._restore_first_state()

    def note_whole_pass(self, batches: int) -> None:
        """Takes note that an evaluation has read the loader, and how many batches it got."""
        if self.length is None and not self._has_lost_place:
            self._other_pass_length = batches

    def _restore_first_state(self) -> None:
        assert self.start is not None
        loaders.restored(self.loader, self.start.loader_state)

    def _find_place(self, mark: Bookmark) -> None:
        """Opens the loader again and goes to `mark`, as a resume does."""
        if not self.rewinds:
            raise _shared_loader()
        self._restore_first_state()
        stream = Stream(self._iterable)
        with stream.reading(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The training loader")  # The error below says more.
            stream.seek(mark, mark.position)
            found = stream.bookmark()
        is_same = found.opening_digest == mark.opening_digest
        is_same &= found.last_digest == mark.last_digest
        if mark.served and not is_same:  # Before an epoch's first batch, any order will do.
            raise _shared_loader()
        self._stream = stream
        self._has_lost_place = False

    def _next_after_other_pass(self, other_length: int) -> tuple[Form, list[np.ndarray]]:
        """A loader may keep its place out of sight. Another pass then ends this epoch early."""
        self._other_pass_length = None
        before = self._stream.bookmark()
        batch = next(self._stream)
        has_ended = self._stream.bookmark().epoch > before.epoch
        if has_ended and before.served < _SHORTEST_EPOCH * other_length:
            raise _shared_loader()
        return batch


class SteeredSource(StreamSource, ArraySource):
    """Iterates a subclass of `ArrayLoader`, which gives each seed of a sweep its own order."""

    def __init__(self, loader: ArrayLoader, seed: int, placement: Placement) -> None:
        super().__init__(loader, seed, placement)
        self._seed = seed

    def reseeded(self, seed: int) -> "SteeredSource":
        if seed == self._seed:
            return self
        self.lend_loader()
        return SteeredSource(self.loader, seed, self._placement)


def sources_reading(loader: Any) -> list[StreamSource]:
    """The sources of all live runs that train on this very loader."""
    return [source for source in _live_streams if source.loader is loader]


def _shared_loader() -> SetupError:
    return SetupError(
        "The training loader was also read by val=, evaluate or predict, which cost it its place "
        "in the epoch, and it cannot be put back there. Give those a loader of their own."
    )


def _block_sizes(count: int, capacity: int) -> list[int]:
    """The size of each block that `count` batches need."""
    return [min(capacity, count - start) for start in range(0, count, capacity)]


def cut(blocks: Sequence[Block], count: int) -> list[Block]:
    """The blocks that hold the first `count` batches."""
    kept = []
    for block in blocks:
        if count > 0:
            kept.append(block._replace(size=min(block.size, count)))
        count -= block.size
    return kept


def check_divides(form: Form, placement: Placement) -> None:
    """Refuses a training batch that cannot be split over the devices."""
    if placement.ways > 1 and not any(splits(form, placement.ways)):
        rows = form.rows or [leaf.shape for leaf in form.leaves]
        ways = placement.ways
        raise SetupError(
            f"A training batch of {rows} rows cannot be split over the {ways} devices of the "
            f"mesh axis {placement.axis!r}. Make the batch size a multiple of {ways}."
        )


def device_bytes(placement: Placement) -> int | None:
    """The memory of one device. A CPU reports none."""
    device = next(d for d in placement.devices if d.process_index == jax.process_index())
    return (device.memory_stats() or {}).get("bytes_limit")


def fits_on_device(loader: ArrayLoader, placement: Placement) -> bool:
    """Whether the loader's data is small enough to stay on the device."""
    budget = _RESIDENT_BYTES_ON_CPU
    if (memory := device_bytes(placement)) is not None:
        budget = memory // _RESIDENT_SHARE_OF_MEMORY
    return in_jax_dtypes(loader.form(loader.examples)).bytes <= budget


def open_source(loader: Any, seed: int, placement: Placement) -> BatchSource:
    """The source that suits a training loader, in a run with this seed."""
    if loader is None:
        return NoSource()
    access = loaders.access_to(loader)
    if access is Access.INDEXED:
        return IndexedSource(loader, seed, placement)
    # With several processes, each iterates its own share of the data, as with any other loader.
    if access is Access.STEERED and loader.follows_run_seed and not placement.spans_processes:
        return SteeredSource(loader, seed, placement)
    loaders.check_loader(loader, "The training loader")
    return StreamSource(loader, seed, placement)
