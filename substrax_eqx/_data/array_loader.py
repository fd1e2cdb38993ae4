"""A loader over arrays that are already in memory, or memory-mapped."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._errors import SetupError
from .batches import Form, flatten_batch, only_arrays


class ArrayLoader:
    """Serves a pytree of arrays in batches along their first axis.

    As the training loader it drops the short last batch, and data that fits is kept on the device
    and gathered inside the step. Evaluation and `predict` read every example, in order.

    Args:
        data: NumPy, JAX or torch arrays of one length, or memory maps.
        batch_size: Rows per batch, over all devices.
        shuffle: Whether each training epoch has its own random order.
        seed: The seed of that order. By default, the run's.
    """

    def __init__(
        self, data: PyTree, batch_size: int, *, shuffle: bool = False, seed: int | None = None
    ) -> None:
        if not is_count(batch_size):
            raise SetupError(f"batch_size must be a positive integer, not {batch_size!r}.")
        if seed is not None and not (is_whole_number(seed) and seed >= 0):
            raise SetupError(f"seed must be an integer from 0 up, not {seed!r}.")
        self.batch_size, self.shuffle, self.seed = int(batch_size), bool(shuffle), seed
        self._whole, self.arrays = flatten_batch(_columns(data))
        self.examples = _shared_length(self._whole)
        self._epochs_served = 0

    def __len__(self) -> int:
        return -(-self.examples // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        order = self.order(self._epochs_served, seed=0)
        self._epochs_served += 1
        for start in range(0, self.examples, self.batch_size):
            rows = order[start : start + self.batch_size]
            yield self._whole.batch([array[rows] for array in self.arrays])

    def __repr__(self) -> str:
        return f"ArrayLoader({self.examples} examples in batches of {self.batch_size})"

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch's, so that a subclass can be put back too."""
        self._epochs_served = epoch

    def order(self, epoch: int, seed: int) -> np.ndarray:
        """The examples' indices in one epoch, from 0, of a run with this seed."""
        if not self.shuffle:
            return np.arange(self.examples)
        own_seed = seed if self.seed is None else self.seed
        return np.random.default_rng([own_seed, epoch]).permutation(self.examples)

    def form(self, rows: int) -> Form:
        leaves = (leaf._replace(shape=(rows, *leaf.shape[1:])) for leaf in self._whole.leaves)
        return Form(self._whole.structure, tuple(leaves))


def is_plain_array_loader(loader: Any) -> bool:
    """Whether its arrays may be read directly. A subclass may change batches as it yields them."""
    return getattr(type(loader), "__iter__", None) is ArrayLoader.__iter__


def is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_count(value: Any) -> bool:
    return is_whole_number(value) and value > 0


def _columns(data: PyTree) -> PyTree:
    """The data's arrays, with lists of numbers and the likes of a pandas Series made into such."""

    def is_column(node: Any) -> bool:
        first = node
        while isinstance(first, list) and first:
            first = first[0]
        is_numbers = first is not node and isinstance(first, int | float | np.number)
        return is_numbers or (hasattr(node, "__array__") and not hasattr(node, "device"))

    try:
        data = jax.tree.map(lambda x: np.asarray(x) if is_column(x) else x, data, is_leaf=is_column)
    except ValueError as error:
        raise SetupError(
            "ArrayLoader's data holds lists of different lengths. Pad them to one length, or pass "
            "a list of batches in place of the ArrayLoader."
        ) from error
    if not jax.tree.leaves(columns := only_arrays(data)):
        raise SetupError(f"ArrayLoader's data, a {type(data).__name__}, holds no array of numbers.")
    return columns


def _shared_length(whole: Form) -> int:
    if whole.rows and all(leaf.shape for leaf in whole.leaves):
        return whole.rows
    named = zip(whole.names, whole.leaves, strict=True)
    examples = {leaf.shape: name.replace("batch", "data", 1) for name, leaf in named}
    found = ", ".join(f"{name} {shape}" for shape, name in examples.items())
    problem = "are empty" if whole.rows == 0 else "must have the same length"
    raise SetupError(f"ArrayLoader's arrays {problem}. Among their shapes: {found:.400}.")
