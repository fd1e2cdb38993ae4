"""One pass over a loader, for evaluation: every example once, in order."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import multihost_utils

from .._core.errors import SetupError
from .._core.placement import Placement
from . import loaders
from .array_loader import ArrayLoader, Steered
from .batches import Block, BlockWriter, Form, flatten_batch
from .loaders import Access
from .sources import fits_on_device, sources_reading


class _Batch(NamedTuple):
    """The arguments of `BlockWriter.add`."""

    form: Form
    arrays: list[np.ndarray]
    is_whole: bool = False


def can_stay_on_device(loader: Any, placement: Placement) -> bool:
    """Whether every pass gives the same blocks, and the device has room to keep them."""
    return loaders.access_to(loader) is Access.INDEXED and fits_on_device(loader, placement)


def blocks_of(
    loader: Any,
    placement: Placement,
    role: str,
    limit: int | None = None,
    poll: Callable[[], None] = lambda: None,
) -> Iterator[Block]:
    """The loader's batches, or the first `limit` of them. `poll` is called after each."""
    if loaders.access_to(loader) is Access.INDEXED:
        batches = _array_batches(loader, placement)
    else:
        batches = _checked_batches(loader, role)
        if placement.spans_processes:
            batches = _agreed(batches, placement)
    writer = BlockWriter(placement)
    for count, batch in enumerate(batches, start=1):
        poll()
        writer.add(*batch)
        yield from (_with_a_table(block, placement) for block in writer.finished())
        if count == limit:
            break
    yield from (_with_a_table(block, placement) for block in writer.flush())


def _with_a_table(block: Block, placement: Placement) -> Block:
    """A program of evaluation takes its size from the tables, and batches of `None` have none."""
    if block.tables:
        return block
    return block._replace(tables=[placement.put(np.zeros(block.capacity, bool))])


def _array_batches(loader: ArrayLoader, placement: Placement) -> Iterator[_Batch]:
    forms: dict[int, Form] = {}
    for start in range(0, loader.examples, loader.batch_size):
        rows = min(loader.batch_size, loader.examples - start)
        is_whole = rows % placement.ways != 0
        share = slice(None)
        if not is_whole:
            share = placement.share(rows)
        arrays = [array[start : start + rows][share] for array in loader.arrays]
        if rows not in forms:
            forms[rows] = loader.form(len(arrays[0]))
        yield _Batch(forms[rows], arrays, is_whole)


def _checked_batches(loader: Any, role: str) -> Iterator[_Batch]:
    loaders.check_loader(loader, role)
    if loaders.is_endless(loader):
        raise SetupError(f"{role} repeats without end. Evaluation needs one finite pass.")
    training_sources = sources_reading(loader)
    for source in training_sources:
        source.lend_loader()
    if loaders.access_to(loader) is Access.STEERED:
        loader = Steered.for_evaluation(loader)
    count = 0
    for batch in loader:
        count += 1
        yield _Batch(*flatten_batch(batch))
    for source in training_sources:
        source.note_whole_pass(count)
    length = loaders.length_of(loader)
    if count == 0 or length not in (None, count):
        raise loaders.wrong_length(role, length, count)


def _agreed(batches: Iterator[_Batch], placement: Placement) -> Iterator[_Batch]:
    """Where the processes' shares are uneven, or some have run out, each gets the whole batch."""
    form, arrays, _ = next(batches)
    if not arrays:  # There is nothing to share, so all evaluate as many as the one that has most.
        count = max(placement.cluster.agree(1 + sum(1 for _ in batches)))
        yield from [_Batch(form, arrays)] * count
        return
    while True:
        rows = len(arrays[0]) if form.rows is None else form.rows
        shares = np.array(placement.cluster.agree(rows))
        if not shares.any():
            return
        if (shares == rows).all() and rows % placement.local_ways == 0:
            yield _Batch(form, arrays)
        else:
            whole = form.batch([_joined(x, shares) for x in arrays])
            yield _Batch(*flatten_batch(whole), is_whole=True)
        nothing = flatten_batch(form.batch([x[:0] if x.ndim else x for x in arrays]))
        form, arrays, _ = next(batches, _Batch(*nothing))


def _joined(share: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """All processes' rows, given how many each has."""
    if share.ndim == 0:
        return share
    padded = np.pad(share, [(0, sizes.max() - len(share))] + [(0, 0)] * (share.ndim - 1))
    everyone = multihost_utils.process_allgather(padded)
    return np.concatenate([part[:size] for part, size in zip(everyone, sizes, strict=True)])
