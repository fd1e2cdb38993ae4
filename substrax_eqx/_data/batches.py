"""Batches as flat arrays, and blocks: runs of same-shaped batches, stacked for one program call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from .._core.arrays import aligned_empty, as_array, bits_of, fits, is_key, private_copy, too_large
from .._core.errors import SetupError
from .._core.placement import Placement
from .._core.trees import dotted, plain_path
from .conversion import as_arrays
from .unread import labels_in

BLOCK_BYTES = 4 << 20
BLOCK_BATCHES = 1024
_FEW_BATCHES = 32  # Too few to hide the cost of a call, so such a block may be larger.
_REASONS_SHOWN = 3


class Leaf(NamedTuple):
    """The type of one array of a batch."""

    shape: tuple[int, ...]
    dtype: Any
    key_impl: Any = None  # Typed PRNG keys travel as their integers.


class Form(NamedTuple):
    """All that a program needs to know about a batch."""

    structure: Any
    leaves: tuple[Leaf, ...]

    @property
    def rows(self) -> int | None:
        """The leading size that the arrays share, if they share one."""
        sizes = {leaf.shape[0] for leaf in self.leaves if len(leaf.shape) > bool(leaf.key_impl)}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    @property
    def names(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.leaves))))
        return [dotted(("batch", *plain_path(path))) for path, _ in paths]

    def batch(self, arrays: Sequence[Any]) -> PyTree:
        """The pytree that these flat arrays stand for."""
        return self.structure.unflatten(
            array if leaf.key_impl is None else jax.random.wrap_key_data(array, impl=leaf.key_impl)
            for leaf, array in zip(self.leaves, arrays, strict=True)
        )

    def difference(self, other: "Form") -> str:
        """The first way in which two forms differ, in words."""
        if self.structure == other.structure:
            for name, a, b in zip(self.names, self.leaves, other.leaves, strict=True):
                if a != b:
                    return f"{name} is {a.dtype}{list(a.shape)}, then {b.dtype}{list(b.shape)}"
        return f"the batch is {self.structure}, then {other.structure}"


class Block(NamedTuple):
    """`size` batches. The tables hold them, or else their rows' indices into `resident`."""

    form: Form
    size: int
    tables: Sequence[Array]
    resident: Sequence[Array] = ()

    @property
    def capacity(self) -> int:
        return self.tables[0].shape[0] if self.tables else BLOCK_BATCHES


def read_batch(form: Form, tables: Sequence[Array], resident: Sequence[Array], i: ArrayLike) -> Any:
    """Traced: batch `i` of a block."""
    if not form.leaves:  # Any table that it has only stands for its capacity.
        return form.batch([])
    arrays = [row_of(table, i) for table in tables]
    if resident:
        take = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        arrays = [data.at[arrays[0]].get(**take) for data in resident]
    return form.batch(arrays)


def row_of(table: Array | np.ndarray, i: ArrayLike) -> Array:
    return jax.lax.dynamic_index_in_dim(table, i, keepdims=False, allow_negative_indices=False)


def capacity_for(batch_bytes: int) -> int:
    """How many batches of this size a block has room for."""
    # At least 2, so that XLA never folds the indexing away and rounds a step differently.
    fitting = BLOCK_BYTES // max(batch_bytes, 1)
    return max(2, min(BLOCK_BATCHES, fitting), min(_FEW_BATCHES, 4 * fitting))


def flatten_batch(batch: Any) -> tuple[Form, list[np.ndarray]]:
    """The form, in the loader's own dtypes, and arrays that may share the loader's memory.

    Raises:
        SetupError: If the batch holds something, but no numbers.
    """
    arrays, structure = jax.tree.flatten(batch)
    for i, leaf in enumerate(arrays):
        if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc":
            continue
        # A NumPy scalar may be one number of a list, which is a single array.
        if isinstance(leaf, np.generic) or (array := as_array(leaf)) is None:
            converted = as_arrays(batch)
            arrays, structure = jax.tree.flatten(converted)
            if not arrays:
                raise no_array(f"The loader yielded a {type(batch).__name__} that", converted)
            break
        arrays[i] = array
    described = []
    for i, array in enumerate(arrays):
        impl = None
        if type(array) is not np.ndarray:
            impl = jax.random.key_impl(array) if is_key(array) else None
            arrays[i] = array = np.asarray(bits_of(array))
        described.append(Leaf(array.shape, array.dtype, impl))
    return Form(structure, tuple(described)), arrays


def no_array(subject: str, converted: PyTree) -> SetupError:
    """The error for data that has nothing to compute with."""
    reasons = "".join(f" {label}" for label in labels_in(converted)[:_REASONS_SHOWN])
    return SetupError(
        f"{subject} holds no array of numbers. A batch is an array, a table, or a dict, tuple or "
        f"other pytree of those.{reasons}"
    )


def in_jax_dtypes(form: Form) -> Form:
    """The form as a program sees it: of 32 bits, unless `jax_enable_x64` is on."""
    dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")) for leaf in form.leaves)
    leaves = (leaf._replace(dtype=dtype) for leaf, dtype in zip(form.leaves, dtypes, strict=True))
    return Form(form.structure, tuple(leaves))


def own_batch(form: Form, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copies in JAX's dtypes, which the loader cannot write to."""
    return [private_copy(array, name) for array, name in zip(arrays, form.names, strict=True)]


class BlockWriter:
    """Copies batches into blocks as they come, since a loader may refill one buffer."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._blocks: list[Block] = []
        self._open: tuple[Form, bool] | None = None  # The arguments of the block being filled.
        self._tables: list[np.ndarray] = []
        self._size = 0
        self._capacity = 0

    def add(self, form: Form, arrays: Sequence[np.ndarray], is_whole: bool = False) -> None:
        """`is_whole` marks a batch that is not this process's share, but all of it."""
        if self._size == self._capacity or (form, is_whole) != self._open:
            self._close()
            self._start(form, is_whole)
        for table, array in zip(self._tables, arrays, strict=True):
            table[self._size] = array
        self._size += 1

    def finished(self) -> list[Block]:
        """Hands over the blocks that are full."""
        blocks = self._blocks
        self._blocks = []
        return blocks

    def flush(self) -> list[Block]:
        """Hands over all blocks, the one being filled too."""
        self._close()
        return self.finished()

    def _start(self, form: Form, is_whole: bool) -> None:
        narrow = in_jax_dtypes(form)
        self._open = (form, is_whole)
        self._capacity = capacity_for(narrow.bytes)
        self._tables = []
        for given, narrowed in zip(form.leaves, narrow.leaves, strict=True):
            dtype = narrowed.dtype
            if given.dtype.kind in "iu":  # Narrowed when the block closes, checked all at once.
                dtype = given.dtype
            self._tables.append(aligned_empty((self._capacity, *given.shape), dtype))

    def _close(self) -> None:
        if self._open is None:
            return
        given, is_whole = self._open
        form = in_jax_dtypes(given)
        size = self._size
        self._open = None
        self._size = 0
        self._capacity = 0
        for i, (table, leaf) in enumerate(zip(self._tables, form.leaves, strict=True)):
            if table.dtype != leaf.dtype:
                if not fits(table[:size], leaf.dtype):
                    raise too_large(form.names[i], leaf.dtype)
                self._tables[i] = aligned_empty(table.shape, leaf.dtype)
                self._tables[i][:size] = table[:size]
        self._blocks.append(place_block(form, size, self._tables, self._placement, is_whole))


def splits(form: Form, ways: int) -> list[bool]:
    """Which leaves are split across devices. Each device gets the others whole."""
    return [
        len(leaf.shape) > bool(leaf.key_impl) and leaf.shape[0] % ways == 0 for leaf in form.leaves
    ]


def place_block(
    form: Form, size: int, tables: list[np.ndarray], placement: Placement, is_whole: bool = False
) -> Block:
    """Moves the tables to the devices. `is_whole` is as in `BlockWriter.add`."""
    if placement.mesh is None:
        return Block(form, size, jax.device_put(tables, placement.replicated))
    is_share = placement.spans_processes and not is_whole
    if is_share and tables and (form.rows is None or form.rows % placement.local_ways):
        raise SetupError(
            "With several processes, the arrays of a training batch must share a leading size "
            f"that this process's {placement.local_ways} devices divide. They have shapes "
            f"{[leaf.shape for leaf in form.leaves]}."
        )
    flags = splits(form, placement.local_ways if is_share else placement.ways)
    shardings: list[Any] = [placement.split(1) if f else placement.replicated for f in flags]
    if is_share:
        placed = list(map(jax.make_array_from_process_local_data, shardings, tables))
    else:
        placed = list(map(placement.put, tables, shardings))
    leaves = (leaf._replace(shape=x.shape[1:]) for leaf, x in zip(form.leaves, placed, strict=True))
    return Block(Form(form.structure, tuple(leaves)), size, placed)
