"""Telling whether a loader holds the same data as another did, without iterating it."""

import zlib
from collections.abc import Iterator, Mapping

from .._core.checksums import checksum
from .array_loader import ArrayLoader
from .batches import flatten_batch
from .loaders import Access, access_to

# Beyond these, a checksum would take longer than a short run.
_MOST_BYTES = 1 << 24
_MOST_BATCHES = 256


def data_checksum(loader: object) -> str | None:
    """Of all its numbers. `None` if they are too many, or only iteration could tell them."""
    value = 0
    size = 0
    for arrays in _parts_of(loader):
        if arrays is None:
            return None
        size += sum(array.nbytes for array in arrays)
        if size > _MOST_BYTES:
            return None
        value = zlib.crc32(repr(checksum(arrays)).encode(), value)
    return f"#{value:08x}"


def _parts_of(loader: object) -> Iterator[list | None]:
    if isinstance(loader, Mapping):
        for name in loader:
            yield from _parts_of(loader[name])
    elif isinstance(loader, ArrayLoader) and access_to(loader) is Access.INDEXED:
        yield list(loader.arrays)
    elif (type(loader) is list or type(loader) is tuple) and len(loader) <= _MOST_BATCHES:
        yield from (flatten_batch(batch)[1] for batch in loader)
    else:
        yield None
