"""A loader's batches, epoch after epoch, with bookmarks that put it back."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.checksums import checksum
from .._core.errors import SetupError, warn
from . import loaders
from .batches import Form, flatten_batch

Batch = tuple[Form, list[np.ndarray]]
_END = object()
_SAMPLED_ENTRIES = 4096  # Of each array, for a batch's digest.
_ROLE = "The training loader"


class Bookmark(NamedTuple):
    """A place in the stream. Digests tell whether a replay met the same batches."""

    position: int  # Batches served in all.
    epoch: int
    served: int  # Batches served in this epoch.
    origin_digest: int | None  # Of the first batch of epoch 0.
    opening_digest: int | None  # Of the first batch of this epoch.
    last_digest: int | None
    generator_states: list[Any]  # As this epoch opened.
    iterator_state: Any
    loader_state: Any
    behind: int = 0  # Batches served since `loader_state` was taken.


def _digest(batch: Batch) -> int:
    _, arrays = batch
    return checksum(array.reshape(-1)[:: array.size // _SAMPLED_ENTRIES + 1] for array in arrays)


class Stream:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.length = loaders.length_of(loader)
        self._position = self._epoch = self._served = 0
        self._origin = self._opening = self._last_digest = None
        self._last: Batch | None = None
        self._generators = loaders.generators_of(loader)
        self._generator_states: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        self._restored_epoch: int | None = None
        self._noted: Bookmark | None = None
        # Taken before `iter`, which may move a loader's own state on.
        loader_state = copy.deepcopy(loaders.get_state(loader))
        self._open(0)
        start = self.bookmark()._replace(loader_state=loader_state)
        self._ahead: Batch | None = None
        self._iterator_type = type(self._iterator)
        self.first = self._peek()
        self._origin = self._opening
        self.start = start._replace(origin_digest=self._origin, opening_digest=self._origin)
        self._own_states = self._states()
        # An exception may leave a batch read but not counted, or a generator finished.
        self._is_sound = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Inside, the loader's generators are as it left them.

        Validation may draw from the same ones in between, which a replay would not repeat.
        """
        if not self._is_sound:
            self._iterator = None  # So `seek` starts from its bookmark.
        self._is_sound = False
        outside = self._states()
        try:
            self._set_states(self._own_states)
            yield
            self._is_sound = True
        finally:
            self._own_states = self._states()
            self._set_states(outside)

    def __next__(self) -> Batch:
        batch = self._ahead or self._pull()
        self._ahead = None
        self._position += 1
        self._served += 1
        if self._served == self.length:
            batch = self._finish_epoch(batch)
        self._last = batch
        return batch

    def note_state(self) -> None:
        """Lets the next bookmark hold the loader's state as it is now, a batch or so too early.

        Whoever restores it then reads those batches again, and so learns if the state was whole.
        """
        is_stream = self.length is None and not loaders.is_one_shot(self.loader)
        if is_stream and self._ahead is None and loaders.has_state(self.loader):
            self._noted = None
            self._noted = self.bookmark()

    def bookmark(self) -> Bookmark:
        if self._last is not None:
            self._last_digest, self._last = _digest(self._last), None
        own = loaders.get_state(self._iterator)
        noted = self._noted
        if noted is not None and noted.epoch == self._epoch:
            loader_state = noted.loader_state
            behind = self._position - noted.position
        else:
            loader_state = copy.deepcopy(loaders.get_state(self.loader))
            behind = 0
        return Bookmark(
            self._position,
            self._epoch,
            self._served,
            self._origin,
            self._opening,
            self._last_digest,
            self._generator_states,
            copy.deepcopy(own),
            loader_state,
            behind,
        )

    def seek(self, mark: Bookmark, position: int) -> None:
        """Goes to `position`, from a bookmark at or before it."""
        is_on_the_way = self._iterator is not None and mark.position <= self._position <= position
        if not (is_on_the_way or self._put_back(mark)):
            warn(
                f"{_ROLE} did not repeat its order when it was put back to batch {mark.position}, "
                "so this run will not equal an uninterrupted one. Give it a seed, or set_epoch, or "
                "get_state and set_state; or use sx.ArrayLoader."
            )
        self._skip_to(position)

    def _put_back(self, mark: Bookmark) -> bool:
        """By the loader's own state, else by replay. False if its order is not the old one."""
        self._noted = None
        if self._by_own_state(mark):
            is_same = not mark.behind or self.bookmark().last_digest == mark.last_digest
            if is_same or self._origin != mark.origin_digest:  # Or else its batches are random.
                return True
            # Its state leaves something out, such as a shuffle buffer.
            loaders.restored(self.loader, self.start.loader_state)
            self._iterator = None
            if not self._replay(mark):
                self._by_own_state(mark)
            return True
        if mark.iterator_state is not None and loaders.has_state(self._iterator_type):
            iterator = loaders.open_epoch(self.loader, mark.epoch)
            if loaders.restored(iterator, mark.iterator_state):
                self._go_on(iterator, mark)
                return self._origin == mark.origin_digest  # Such a state leaves out the seed.
        return self._replay(mark)

    def _by_own_state(self, mark: Bookmark) -> bool:
        """False if the loader keeps no state, or refuses this one."""
        if not loaders.restored(self.loader, mark.loader_state):
            return False
        # At an epoch's end, the next pull opens the next epoch.
        is_done = mark.served == self.length
        iterator = iter(()) if is_done else loaders.open_epoch(self.loader, mark.epoch)
        at_state = mark._replace(
            position=mark.position - mark.behind, served=mark.served - mark.behind
        )
        self._go_on(iterator, at_state)
        self._skip_to(mark.position)
        return True

    def _go_on(self, iterator: Iterator[Any], mark: Bookmark) -> None:
        self._iterator, self._ahead, self._last = iterator, None, None
        self._restored_epoch = mark.epoch if mark.served else None
        self._position, self._epoch, self._served = mark.position, mark.epoch, mark.served
        self._opening, self._last_digest = mark.opening_digest, mark.last_digest

    def _replay(self, mark: Bookmark) -> bool:
        """Reads up to the bookmark again, and tells whether the batches were the same."""
        is_unused = self._position == 0 and self._iterator is not None
        if loaders.is_one_shot(self.loader) and not is_unused:
            raise SetupError(
                f"{_ROLE} is a one-shot iterator, so it cannot go back to batch {mark.position}. "
                "Pass a list, or anything else that can be iterated again."
            )
        # A loader whose randomness is hidden must live through every epoch again.
        is_open = bool(self._generators or loaders.epoch_takers(self.loader))
        is_hidden = not is_open and (mark.epoch == 0 or mark.opening_digest != mark.origin_digest)
        is_there = mark.epoch == 0 and self._opening == mark.opening_digest
        is_new_epoch = mark.opening_digest is None  # Other data, or the same in other batches.
        if is_new_epoch or not (is_unused and (is_hidden or is_there)):
            self._set_states(mark.generator_states)
            self._position = mark.position - mark.served
            self._last = self._last_digest = None
            self._open(mark.epoch)
            self._peek()
        self._skip_to(mark.position)
        if is_new_epoch:
            return True
        now = self.bookmark()
        return (now.opening_digest, now.last_digest) == (mark.opening_digest, mark.last_digest)

    def _states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _peek(self) -> Batch:
        form, arrays = self._pull()
        self._ahead = form, [array.copy() for array in arrays]
        return self._ahead

    def _skip_to(self, position: int) -> None:
        while self._position < position:
            next(self)

    def _open(self, epoch: int) -> None:
        self._generator_states = self._states()
        self._iterator = loaders.open_epoch(self.loader, epoch)
        self._epoch, self._served = epoch, 0

    def _pull(self) -> Batch:
        assert self._iterator is not None
        raw = _END if self._served == self.length else next(self._iterator, _END)
        if raw is _END and self._served and self.length in (None, self._served):
            self._open(self._epoch + 1)
            raw = next(self._iterator, _END)
        if raw is _END:
            if self._position and self.length is None:
                raise SetupError(
                    f"{_ROLE} ran dry after {self._position} batches, before the run's last step. "
                    "Lower max_steps, or pass a loader that can be iterated again."
                )
            raise loaders.wrong_length(_ROLE, self.length, self._served)
        batch = flatten_batch(raw)
        if self._served == 0:
            self._opening = _digest(batch)
        return batch

    def _finish_epoch(self, batch: Batch) -> Batch:
        """Runs the iterator to its end, as a `for` loop would, which checks its length."""
        assert self._iterator is not None
        form, arrays = batch
        if not isinstance(self.loader, list | tuple):
            arrays = [array.copy() for array in arrays]
        if next(self._iterator, _END) is not _END:
            if self._epoch == self._restored_epoch:
                raise SetupError(
                    f"{_ROLE} did not continue its epoch when it was given its state back. Put its "
                    "position into that state, or remove its state methods so that it is replayed."
                )
            raise loaders.wrong_length(_ROLE, self.length, f"more than {self.length}")
        return form, arrays
