"""A loader over arrays that are already in memory, or memory-mapped."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._core.errors import SetupError
from .._core.numbers import is_count, is_whole_number
from .batches import Form, flatten_batch, no_array
from .conversion import as_arrays

_NO_MORE = object()


class ArrayLoader:
    """Serves a pytree of arrays in batches along their first axis.

    As the training loader it serves only full batches, and data that fits is kept on the device
    and gathered inside the step. Without `shuffle`, each epoch starts with the rows that the last
    one left out. Evaluation and `predict` read every example, in order.

    Args:
        data: A table, or a pytree of arrays, memory maps or lists of numbers, all of one length.
        batch_size: Rows per batch, over all devices.
        shuffle: Whether each training epoch has its own random order.
        seed: The seed of that order. By default, the run's.

    Raises:
        SetupError: If the data holds no numbers, or its arrays differ in length.
    """

    def __init__(
        self, data: PyTree, batch_size: int, *, shuffle: bool = False, seed: int | None = None
    ) -> None:
        if not is_count(batch_size):
            raise SetupError(f"batch_size must be a positive integer, not {batch_size!r}.")
        if seed is not None and not (is_whole_number(seed) and seed >= 0):
            raise SetupError(f"seed must be an integer from 0 up, not {seed!r}.")
        self.batch_size = int(batch_size)
        self.shuffle = bool(shuffle)
        self.seed = seed
        columns = as_arrays(data)
        if not jax.tree.leaves(columns):
            raise no_array(f"ArrayLoader's data, a {type(data).__name__},", columns)
        self._whole, self.arrays = flatten_batch(columns)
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

    @property
    def follows_run_seed(self) -> bool:
        """Whether the order of training depends on the seed of the run."""
        return self.shuffle and self.seed is None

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
        """The form of a batch of this many rows."""
        leaves = (leaf._replace(shape=(rows, *leaf.shape[1:])) for leaf in self._whole.leaves)
        return Form(self._whole.structure, tuple(leaves))


class Steered:
    """A subclass of `ArrayLoader` with its own `__iter__`, as one reader sees it.

    Such an `__iter__` takes no arguments, so the reader's `shuffle` and `seed` are put on the
    loader while it makes a batch, and taken off again. Training and validation can then share it.
    """

    def __init__(self, loader: ArrayLoader, **attributes: Any) -> None:
        self._loader = loader
        self._attributes = attributes

    @classmethod
    def for_training(cls, loader: ArrayLoader, run_seed: int) -> "Steered":
        if loader.follows_run_seed:
            return cls(loader, seed=run_seed)
        return cls(loader)

    @classmethod
    def for_evaluation(cls, loader: ArrayLoader) -> "Steered":
        return cls(loader, shuffle=False, _epochs_served=0)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        with self._steering():
            batches = iter(self._loader)
        while True:
            with self._steering():
                batch = next(batches, _NO_MORE)
            if batch is _NO_MORE:
                return
            yield batch

    def __getattr__(self, name: str) -> Any:
        """Passes on `set_epoch`, and whatever state methods the subclass has."""
        return getattr(self._loader, name)

    @contextlib.contextmanager
    def _steering(self) -> Iterator[None]:
        attributes = vars(self._loader)
        own = {name: attributes[name] for name in self._attributes}
        try:
            attributes.update(self._attributes)
            yield
        finally:
            attributes.update(own)


def _shared_length(whole: Form) -> int:
    if whole.rows and all(leaf.shape for leaf in whole.leaves):
        return whole.rows
    named = zip(whole.names, whole.leaves, strict=True)
    examples = {leaf.shape: name.replace("batch", "data", 1) for name, leaf in named}
    found = ", ".join(f"{name} {shape}" for shape, name in examples.items())
    if whole.rows == 0:
        raise SetupError(f"ArrayLoader's arrays are empty. Among their shapes: {found:.400}.")
    raise SetupError(
        f"ArrayLoader's arrays must have the same length. Among their shapes: {found:.400}. What "
        "all examples share, such as a time grid, belongs in a sx.Device field of the experiment. "
        "A list with one array for each example needs np.stack."
    )
