"""What any loader can be asked: its length, an epoch of batches, and its own state."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._arrays import as_array
from .._errors import SetupError

_ENDLESS = 2**40  # Grain's `repeat()` reports a length near 2**61.
_STATE_METHODS = {"get_state": "set_state", "state_dict": "load_state_dict"}


def check_loader(loader: Any, role: str) -> None:
    is_data = isinstance(loader, Mapping | str) or as_array(loader) is not None
    if is_data or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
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


def length_of(loader: Any) -> int | None:
    return None if is_endless(loader) else _reported_length(loader)


def wrong_length(role: str, length: int | None, yielded: int | str) -> SetupError:
    if not length:
        return SetupError(f"{role} is empty: it yielded no batch.")
    return SetupError(f"{role} has len() {length}, but yielded {yielded} batches in an epoch.")


def open_epoch(loader: Any, epoch: int) -> Iterator[Any]:
    grain = sys.modules.get("grain")
    if grain is not None and isinstance(loader, grain.MapDataset) and (size := length_of(loader)):
        # Iterated again, it would repeat one shuffle. Its later epochs lie beyond its length.
        return iter(loader.repeat()[epoch * size : (epoch + 1) * size])
    for owner in (loader, getattr(loader, "sampler", None)):
        if owner is not None and hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)
    return iter(loader)


def has_state(owner: Any) -> bool:
    return any(hasattr(owner, setter) for setter in _STATE_METHODS.values())


def get_state(owner: Any) -> Any:
    for getter, setter in _STATE_METHODS.items():
        if hasattr(owner, getter) and hasattr(owner, setter):
            return getattr(owner, getter)()
    return None


def set_state(owner: Any, state: Any) -> bool:
    """False if this loader or iterator keeps no state."""
    for setter in _STATE_METHODS.values():
        if hasattr(owner, setter):
            getattr(owner, setter)(state)
            return True
    return False


def generators_of(loader: Any) -> list[Any]:
    """The `torch.Generator`s that a seeded DataLoader draws its order from."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    found = {
        id(g): g for owner in owners if hasattr(g := getattr(owner, "generator", None), "seed")
    }
    return [generator for generator in found.values() if has_state(generator)]
