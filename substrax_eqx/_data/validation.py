"""The validation loaders, which are read again at each validation."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax

from .._core.errors import SetupError
from .._core.placement import Placement
from . import loaders
from .array_loader import ArrayLoader
from .batches import Block, Form, flatten_batch
from .single_pass import blocks_of, can_stay_on_device


class ValidationSet:
    """The blocks of one loader: kept on the device where they can be, and else read each time.

    Args:
        loader: `val`, or one of its values.
        placement: Where the blocks go.
        name: Its key in `val`, if that is a dict.

    Attributes:
        prefix: What the names of its results start with, such as `"clean/"`.
        first: Its first block, to trace the hooks with.
    """

    def __init__(self, loader: object, placement: Placement, name: str | None = None) -> None:
        self.prefix = ""
        self._role = "The validation loader"
        culprit = "val"
        if name is not None:
            self.prefix = f"{name}/"
            self._role += f" {name!r}"
            culprit += f"[{name!r}]"
        if loaders.is_one_shot(loader):
            raise SetupError(
                f"{culprit} is a one-shot iterator, but is read at each validation. Pass a list, "
                "or anything else that can be iterated again."
            )
        self._loader = loader
        self._placement = placement
        self._kept: list[Block] = []
        if can_stay_on_device(loader, placement):
            self._kept = list(self.blocks())
        self.first = (self._kept or list(blocks_of(loader, placement, self._role, limit=1)))[0]

    def blocks(self, poll: Callable[[], None] = lambda: None) -> Iterator[Block]:
        """`poll` is called along the way, and may raise to abandon the pass."""
        for block in self._kept or blocks_of(self._loader, self._placement, self._role, poll=poll):
            poll()
            yield block


def open_validation(val: object, placement: Placement, training: Form) -> list[ValidationSet]:
    """The sets that the setting `val` gives. `training` is the form of a training batch.

    Raises:
        SetupError: `val` is neither a loader nor a dict of them by name.
    """
    if isinstance(val, Mapping) and set_names(val):
        return [ValidationSet(loader, placement, name) for name, loader in val.items()]
    if isinstance(val, list | tuple) and val and all(_is_no_batch(x, training) for x in val):
        raise SetupError(
            f"val is a {type(val).__name__} of loaders, where a list holds batches. To validate on "
            "several sets, name each: val={'clean': a, 'shifted': b}."
        )
    return [ValidationSet(val, placement)]


def set_names(val: object) -> list[str]:
    """The keys of a dict of loaders. A single loader has none, and nor has a dict of arrays.

    Raises:
        SetupError: A key cannot be one part of a name in the history.
    """
    if not (isinstance(val, Mapping) and any(map(_is_loader, val.values()))):
        return []
    for name in val:
        if not (isinstance(name, str) and name and "/" not in name):
            raise SetupError(f"A key of val must be a name without '/', not {name!r}.")
    return list(val)


def _is_loader(value: object) -> bool:
    """As opposed to an entry of a batch, which may be a list of numbers or of text."""
    if isinstance(value, list | tuple) and (leaves := jax.tree.leaves(value[:1])):
        return not isinstance(leaves[0], numbers.Number | str | bytes)
    return loaders.may_yield_batches(value)


def _is_no_batch(item: object, training: Form) -> bool:
    """Whether an item of a list is surely a loader. A list or a table could be either."""
    if isinstance(item, ArrayLoader):
        return True
    if isinstance(item, list | tuple):
        is_telling = not jax.tree_util.treedef_is_leaf(training.structure)
        return is_telling and bool(item) and jax.tree.structure(item[0]) == training.structure
    if not (isinstance(item, Iterable) and loaders.may_yield_batches(item)):
        return False
    try:
        flatten_batch(item)
    except SetupError:
        return True
    return False
