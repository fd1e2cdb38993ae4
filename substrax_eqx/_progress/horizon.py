"""How long a run is, and on which steps it is validated."""

import dataclasses
import math

from .._core.errors import SetupError
from .._core.numbers import next_multiple

_MOST_BATCHES = 2**31 - 2  # The program counts them in 32 bits.
_LARGEST_ACCUM_SUGGESTED = 1 << 16


@dataclasses.dataclass(frozen=True)
class Horizon:
    """The length of a run.

    Attributes:
        total: Its steps.
        accum: Batches in a step.
        batches: Batches in an epoch, where the loader has a length.
        shift: Added to `step * accum` for the place in the data, once either has changed size.
    """

    total: int
    accum: int
    batches: int | None
    shift: int = 0

    @classmethod
    def of(
        cls,
        *,
        max_epochs: int | None,
        max_steps: int | None,
        accum: int,
        batches: int | None,
        shift: int = 0,
    ) -> "Horizon":
        """The earlier of the two limits; with neither, one epoch."""
        if batches is not None and (max_epochs is not None or max_steps is None):
            total = math.ceil(((max_epochs or 1) * batches - shift) / accum)
            total = min(total, max_steps or total)
            _check_divides(accum, batches, total)
        elif max_steps is not None:
            total = max_steps
        else:
            raise SetupError(
                "Without a loader that has a length there are no epochs to count. Pass max_steps=."
            )
        if total * accum > _MOST_BATCHES:
            raise SetupError(f"{total} steps are more than a run can count. Lower max_steps.")
        return cls(total, accum, batches, shift)

    def validation_after(self, step: int, every: int | None) -> int:
        """The next step that ends a period, an epoch if there is no period, or the run."""
        if every:
            return min(self.total, next_multiple(step, every))
        if self.batches:
            last_batch = next_multiple(step * self.accum + self.shift, self.batches)
            return min(self.total, math.ceil((last_batch - self.shift) / self.accum))
        return self.total


def _check_divides(accum: int, batches: int, steps: int) -> None:
    if batches % accum == 0:
        return
    candidates = range(1, min(batches, _LARGEST_ACCUM_SUGGESTED) + 1)
    divisors = [n for n in candidates if batches % n == 0]
    below = [n for n in divisors if n < accum][-1:]
    above = [n for n in divisors if n > accum][:1]
    counts = [n for n in (batches - batches % accum, next_multiple(batches, accum)) if n]
    raise SetupError(
        f"accum={accum} does not divide the {batches} batches of an epoch. Use accum="
        f"{' or '.join(map(str, below + above))}, or a loader of {' or '.join(map(str, counts))} "
        f"batches. Or let steps span epochs, with max_steps={steps} and no max_epochs."
    )
