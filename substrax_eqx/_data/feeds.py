"""Training data as blocks. A feed's position counts batches from the start of the run."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays import aligned_empty
from .._errors import SetupError
from .._placement import Placement
from . import loaders
from .array_loader import ArrayLoader, is_plain_array_loader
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
from .stream import Bookmark, Stream

_RESIDENT_BYTES_ON_CPU = 1 << 30


@dataclasses.dataclass
class Taken:
    """Whole steps' worth of batches: fewer than asked for after an error or a stop."""

    blocks: list[Block]
    bookmark: Bookmark | None = None  # At their end.
    error: BaseException | None = None


class Feed(abc.ABC):
    first: Block
    length: int | None = None  # Batches per epoch.
    start: Bookmark | None = None
    staged_bytes = 0  # What one batch costs to stage.
    rewinds = True

    @abc.abstractmethod
    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        """`steps * accum` batches from `position` on. `mark` is at or before that position."""

    def reseeded(self, seed: int) -> "Feed":
        """The feed of another member of a sweep."""
        return self


class NoFeed(Feed):
    def __init__(self) -> None:
        self.first = Block(flatten_batch(None)[0], 1, ())

    def take(self, mark: Any, position: int, steps: int, accum: int, stop: Any) -> Taken:
        sizes = _sizes(steps * accum, self.first.capacity)
        return Taken([self.first._replace(size=size) for _, size in sizes])


class ArrayFeed(Feed):
    def __init__(self, loader: ArrayLoader, seed: int, placement: Placement) -> None:
        self._loader, self._seed, self._placement = loader, seed, placement
        self.length = self._batches = loader.examples // loader.batch_size
        if not self._batches:
            raise SetupError(
                f"The training data has {loader.examples} examples, fewer than one batch of "
                f"{loader.batch_size}. Lower batch_size."
            )
        self._form = in_jax_dtypes(loader.form(loader.batch_size))
        check_divides(self._form, placement)
        self._epoch_rows = -1, np.empty(0)
        self._resident = []
        if not placement.spans_processes and fits_on_device(loader, placement):
            self._resident = list(map(placement.put, own_batch(self._form, loader.arrays)))
        self.staged_bytes = 4 * loader.batch_size if self._resident else self._form.bytes
        self.first = self.take(None, 0, 1, 1, bool).blocks[0]

    def take(self, mark: Any, position: int, steps: int, accum: int, stop: Any) -> Taken:
        count = steps * accum
        if self._resident:
            capacity = capacity_for(self.staged_bytes)
            sizes = _sizes(count, capacity)
            return Taken([self._indices(position + i, size, capacity) for i, size in sizes])
        share, writer = self._placement.share(self._loader.batch_size), BlockWriter(self._placement)
        batches = self._rows(position, np.empty((count, self._loader.batch_size), np.int64))
        form = self._loader.form(batches[:, share].shape[1])
        for rows in batches[:, share]:
            writer.add(form, [array[rows] for array in self._loader.arrays])
        return Taken(writer.flush())

    def reseeded(self, seed: int) -> "ArrayFeed":
        feed = copy.copy(self)
        feed._seed, feed._epoch_rows = seed, (-1, np.empty(0))
        return feed

    def _indices(self, position: int, size: int, capacity: int) -> Block:
        table = aligned_empty((capacity, self._loader.batch_size), np.int32)
        self._rows(position, table[:size])
        placed = self._placement.put(table, self._placement.split(1))
        return Block(self._form, size, [placed], self._resident)

    def _rows(self, position: int, out: np.ndarray) -> np.ndarray:
        """Fills each row of `out` with one batch's indices, from `position` on."""
        done = 0
        while done < len(out):
            epoch, batch = divmod(position + done, self._batches)
            epoch *= self._loader.shuffle
            if self._epoch_rows[0] != epoch:
                order = self._loader.order(epoch, self._seed)[: self._batches * out.shape[1]]
                self._epoch_rows = epoch, order.reshape(self._batches, -1)
            rows = self._epoch_rows[1][batch : batch + len(out) - done]
            out[done : done + len(rows)] = rows
            done += len(rows)
        return out


class StreamFeed(Feed):
    def __init__(self, loader: Any, placement: Placement) -> None:
        self._stream, self._placement = Stream(loader), placement
        self.length, self.start = self._stream.length, self._stream.start
        self.rewinds = not loaders.is_one_shot(loader)
        writer = BlockWriter(placement)
        writer.add(*self._stream.first)
        (self.first,) = writer.flush()
        check_divides(self.first.form, placement)
        self.staged_bytes = self.first.form.bytes

    def take(
        self, mark: Bookmark | None, position: int, steps: int, accum: int, stop: Callable[[], bool]
    ) -> Taken:
        writer, taken, done = BlockWriter(self._placement), Taken([], mark), 0
        try:
            with self._stream.reading():
                if steps:
                    self._stream.seek(mark or self._stream.start, position)
                while done < steps and not (done and stop()):
                    for _ in range(accum):
                        writer.add(*next(self._stream))
                    done += 1
                taken.bookmark = self._stream.bookmark() if done else mark
        except BaseException as error:
            taken.error = error
        blocks = writer.flush()  # A block that was refused is missing, and may end inside a step.
        taken.blocks = cut(blocks, min(done, sum(b.size for b in blocks) // accum) * accum)
        self.staged_bytes = max((b.form.bytes for b in taken.blocks), default=self.staged_bytes)
        return taken


def _sizes(count: int, capacity: int) -> list[tuple[int, int]]:
    """The offset and size of each block that `count` batches need."""
    return [(i, min(capacity, count - i)) for i in range(0, count, capacity)]


def cut(blocks: Sequence[Block], count: int) -> list[Block]:
    """The blocks that hold the first `count` batches."""
    kept = []
    for block in blocks:
        if count > 0:
            kept.append(block._replace(size=min(block.size, count)))
        count -= block.size
    return kept


def check_divides(form: Form, placement: Placement) -> None:
    if placement.ways > 1 and not any(splits(form, placement.ways)):
        rows, ways = form.rows or [leaf.shape for leaf in form.leaves], placement.ways
        raise SetupError(
            f"A training batch of {rows} rows cannot be split over the {ways} devices of the "
            f"mesh axis {placement.axis!r}. Make the batch size a multiple of {ways}."
        )


def device_bytes(placement: Placement) -> int | None:
    device = next(d for d in placement.devices if d.process_index == jax.process_index())
    return (device.memory_stats() or {}).get("bytes_limit")


def fits_on_device(loader: ArrayLoader, placement: Placement) -> bool:
    memory = device_bytes(placement)
    budget = _RESIDENT_BYTES_ON_CPU if memory is None else memory // 8
    return in_jax_dtypes(loader.form(loader.examples)).bytes <= budget


def open_feed(loader: Any, seed: int, placement: Placement) -> Feed:
    if loader is None:
        return NoFeed()
    if is_plain_array_loader(loader):
        return ArrayFeed(loader, seed, placement)
    loaders.check_loader(loader, "The training loader")
    return StreamFeed(loader, placement)
