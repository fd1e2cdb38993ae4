"""What any loader can be asked: its length, an epoch of batches, and its own state."""

import contextlib
import copy
import enum
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._core.errors import SetupError
from .array_loader import ArrayLoader

_ENDLESS = 2**40  # Grain's `repeat()` reports a length near 2**61.
_STATE_METHODS = {"get_state": "set_state", "state_dict": "load_state_dict"}


class Access(enum.Enum):
    """How a loader is read, in training and in evaluation."""

    INDEXED = enum.auto()  # An ArrayLoader: its arrays are read directly.
    STEERED = enum.auto()  # A subclass with its own `__iter__`, which may change the batches.
    ITERATED = enum.auto()  # Any other iterable.


def access_to(loader: Any) -> Access:
    if not isinstance(loader, ArrayLoader):
        return Access.ITERATED
    if type(loader).__iter__ is ArrayLoader.__iter__:
        return Access.INDEXED
    return Access.STEERED


def may_yield_batches(loader: object) -> bool:
    """False for what cannot be iterated, and for data itself: an array, a table or a dict."""
    is_data = isinstance(loader, Mapping | str) or hasattr(type(loader), "__array__")
    return not is_data and (isinstance(loader, Iterable) or hasattr(loader, "__getitem__"))


def check_loader(loader: Any, role: str) -> None:
    """Refuses what yields no batches. `role` is what the error calls the loader."""
    if not may_yield_batches(loader):
        raise SetupError(
            f"{role} must yield batches, and a {type(loader).__name__} does not. To serve arrays, "
            "write sx.ArrayLoader(data, batch_size); for one whole batch, write [batch]."
        )


def _reported_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # As PyTorch's does over an IterableDataset.
        return None


def is_endless(loader: Any) -> bool:
    return (_reported_length(loader) or 0) > _ENDLESS


def is_one_shot(loader: Any) -> bool:
    """An iterator that cannot start over. Some loaders are their own iterator, and can."""
    return isinstance(loader, Iterator) and _reported_length(loader) is None


def has_one_position(loader: Any) -> bool:
    """Whether it is known to keep its place itself, so that a second reader moves the first."""
    has_one_iterator = isinstance(loader, Iterator) or getattr(loader, "persistent_workers", False)
    return has_one_iterator or has_state(loader)


def length_of(loader: Any) -> int | None:
    return None if is_endless(loader) else _reported_length(loader)


def wrong_length(role: str, length: int | None, yielded: int | str) -> SetupError:
    if not length:
        return SetupError(f"{role} is empty: it yielded no batch.")
    return SetupError(
        f"{role} has len() {length}, but yielded {yielded} batches in an epoch. If training "
        "shares it with val= or evaluate, give each a loader of its own."
    )


def open_epoch(loader: Any, epoch: int) -> Iterator[Any]:
    """The batches of that epoch, counted from 0."""
    grain = sys.modules.get("grain")
    if grain is not None and isinstance(loader, grain.MapDataset) and (size := length_of(loader)):
        # Iterated again, it would repeat one shuffle. Its later epochs lie beyond its length.
        return iter(loader.repeat()[epoch * size : (epoch + 1) * size])
    for owner in epoch_takers(loader):
        owner.set_epoch(epoch)
    return iter(loader)


def _with_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    owners = (loader, batch_sampler, *samplers)
    return list({id(owner): owner for owner in owners if owner is not None}.values())


def epoch_takers(loader: Any) -> list[Any]:
    """The parts of a loader that shuffle by the epoch's number, as a DistributedSampler does."""
    return [owner for owner in _with_samplers(loader) if hasattr(owner, "set_epoch")]


def has_state(owner: Any) -> bool:
    return any(hasattr(owner, setter) for setter in _STATE_METHODS.values())


def get_state(owner: Any) -> Any:
    for getter, setter in _STATE_METHODS.items():
        if hasattr(owner, getter) and hasattr(owner, setter):
            return getattr(owner, getter)()
    return None


def restored(owner: Any, state: Any) -> bool:
    """Gives a loader or iterator its state back. False if it keeps none, or refuses this one."""
    for setter in _STATE_METHODS.values():
        if state is not None and hasattr(owner, setter):
            # Grain refuses a state if the source's repr, which may hold an address, has changed.
            with contextlib.suppress(ValueError):
                getattr(owner, setter)(copy.deepcopy(state))  # It may keep and change it.
                return True
    return False


def generators_of(loader: Any) -> list[Any]:
    """The `torch.Generator`s that a DataLoader draws its order from."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    owners = [owner for owner in _with_samplers(loader) if hasattr(owner, "generator")]
    found = [owner.generator for owner in owners if isinstance(owner.generator, torch.Generator)]
    if any(isinstance(x, torch.utils.data.Sampler) and x.generator is None for x in owners):
        found.append(torch.default_generator)
    return list({id(generator): generator for generator in found}.values())
