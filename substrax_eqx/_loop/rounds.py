"""A round: the steps that the device runs while the host prepares the next ones."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import ArrayLike

from .._data.batches import Block
from .._data.sources import cut
from .._data.stream import Bookmark
from .._schedules.scheduler import ScheduledValues
from .._step.inputs import Schedules
from .._step.records import RecordLayout


@dataclasses.dataclass(frozen=True)
class Round:
    """The inputs of some whole steps, staged and ready to launch.

    Attributes:
        steps: How many. Fewer than were asked for after an error, and possibly none.
        blocks: Their batches. Each block is one call of a program.
        values: What the schedules gave for them.
        schedules: The same, as the program's tables.
        bookmark: The loader's place at or before their end, if that is known.
        reuse_from: The first step at which a line search may trust the gradient that it stored.
        error: What to raise once these steps are done.
    """

    steps: int
    blocks: Sequence[Block]
    values: ScheduledValues
    schedules: Schedules
    bookmark: Bookmark | None
    reuse_from: int
    error: BaseException | None

    def tables(self, block: int) -> list[ArrayLike]:
        """The batches of one block, as its program takes them."""
        return list(self.blocks[block].tables)

    def shortened(self, steps: int) -> Self:
        """The same round, with only its first `steps` steps."""
        if steps == self.steps:
            return self
        accum = sum(block.size for block in self.blocks) // self.steps
        blocks = cut(self.blocks, steps * accum)
        return dataclasses.replace(self, steps=steps, blocks=blocks, bookmark=None)


class Landed(NamedTuple):
    """A round that the device has finished."""

    start: int  # The step that it started from.
    round: Round
    table: np.ndarray  # A row for each of its micro-batches.
    layout: RecordLayout
