"""A round: the steps that the device runs while the host prepares the next ones."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import ArrayLike, PyTree

from .._compile.debugging import checking_hooks_alone
from .._data.batches import Block, read_batch
from .._data.sources import cut
from .._data.stream import Bookmark
from .._schedules.scheduler import ScheduledValues
from .._step.inputs import Schedules
from .._step.records import RecordLayout


class StepBatch(NamedTuple):
    """One batch as the hook gets it, and the block that it is from."""

    block: Block
    arrays: PyTree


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

    @property
    def accum(self) -> int:
        return sum(block.size for block in self.blocks) // self.steps

    def batches_of(self, steps_before: int) -> list[StepBatch]:
        """The micro-batches of the step that has this many before it in the round."""
        wanted = range(steps_before * self.accum, (steps_before + 1) * self.accum)
        batches = []
        start = 0
        for block in self.blocks:
            rows = [i - start for i in wanted if start <= i < start + block.size]
            with checking_hooks_alone():
                for row in rows:
                    arrays = read_batch(block.form, block.tables, block.resident, row)
                    batches.append(StepBatch(block, arrays))
            start += block.size
        return batches

    def shortened(self, steps: int) -> Self:
        """The same round, with only its first `steps` steps."""
        if steps == self.steps:
            return self
        blocks = cut(self.blocks, steps * self.accum)
        return dataclasses.replace(self, steps=steps, blocks=blocks, bookmark=None)


class Landed(NamedTuple):
    """A round that the device has finished."""

    start: int  # The step that it started from.
    round: Round
    table: np.ndarray  # A row for each of its micro-batches.
    layout: RecordLayout
