"""A run's place in its data, which stays the same when its batches or its steps change size."""

from typing import NamedTuple


class DataShape(NamedTuple):
    """How a run cuts its data into steps. `None` stands for what is unknown.

    Attributes:
        accum: Batches in a step.
        batches: Batches in an epoch.
        rows: Rows in a batch.
        cycle: The rows of an unshuffled `ArrayLoader`, whose batches run on across epochs.
        is_indexed: Whether it can start a batch at any row, as an `ArrayLoader` can.
    """

    accum: int
    batches: int | None
    rows: int | None = None
    cycle: int | None = None
    is_indexed: bool = False

    def has_batches_of(self, other: "DataShape") -> bool:
        """Whether a count of batches means the same place in both."""
        are_known = self.rows is not None and other.rows is not None
        return self.batches == other.batches and (self.rows == other.rows or not are_known)


class Offset(NamedTuple):
    """How far a run's place differs from `step * accum`, after a change of its data's shape.

    Attributes:
        keys: Added to that for the count of micro-batches so far, from which keys are made.
        batches: Added to it for the place in the data, in batches of today's size.
        rows: Further rows that are done, fewer than a batch.
    """

    keys: int = 0
    batches: int = 0
    rows: int = 0

    def position(self, step: int, accum: int) -> int:
        """The batches of today's size that the data of the first `step` steps would fill."""
        return step * accum + self.batches

    def converted(self, step: int, old: DataShape, new: DataShape) -> "Offset":
        """The offset that leaves a run at this step in the same place, under a new shape."""
        position = self.position(step, old.accum)
        rows = self.rows
        if not old.has_batches_of(new):
            position, rows = _same_place(position, rows, old, new)
        return Offset(
            keys=self.keys + step * (old.accum - new.accum),
            batches=position - step * new.accum,
            rows=rows if new.is_indexed else 0,
        )

    def moved(self, step: int, accum: int, position: int) -> "Offset":
        """The offset that puts a run at this step at that position."""
        return self._replace(batches=position - step * accum, rows=0)


def _same_place(position: int, rows: int, old: DataShape, new: DataShape) -> tuple[int, int]:
    """In the same data, the same row. In other data, the same share of the same epoch."""
    if old.batches is None or new.batches is None:
        return position, 0
    epoch, served = divmod(position, old.batches)
    if old.rows is not None and new.rows is not None:
        if old.cycle is not None and old.cycle == new.cycle:
            return divmod(position * old.rows + rows, new.rows)
        difference = abs(old.batches * old.rows - new.batches * new.rows)
        if difference < max(old.rows, new.rows):  # No more than a last batch accounts for.
            served, rows = divmod(min(served * old.rows + rows, new.batches * new.rows), new.rows)
            return epoch * new.batches + served, rows
    return epoch * new.batches + served * new.batches // old.batches, 0
