"""The validation loader, which is read again at each validation."""

from collections.abc import Callable, Iterator

from .._core.errors import SetupError
from .._core.placement import Placement
from . import loaders
from .batches import Block
from .single_pass import blocks_of, can_stay_on_device

_ROLE = "The validation loader"


class ValidationSet:
    """The blocks of `val`: kept on the device where they can be, and else read each time.

    Attributes:
        first: Its first block, to trace the hooks with.
    """

    def __init__(self, loader: object, placement: Placement) -> None:
        if loaders.is_one_shot(loader):
            raise SetupError(
                "val is a one-shot iterator, but is read at each validation. Pass a list, or "
                "anything else that can be iterated again."
            )
        self._loader = loader
        self._placement = placement
        self._kept: list[Block] = []
        if can_stay_on_device(loader, placement):
            self._kept = list(self.blocks())
        self.first = (self._kept or list(blocks_of(loader, placement, _ROLE, limit=1)))[0]

    def blocks(self, poll: Callable[[], None] = lambda: None) -> Iterator[Block]:
        """`poll` is called along the way, and may raise to abandon the pass."""
        for block in self._kept or blocks_of(self._loader, self._placement, _ROLE, poll=poll):
            poll()
            yield block
