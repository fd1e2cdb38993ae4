"""How long a run is, and on which steps the host must act."""

import dataclasses

from .._errors import SetupError
from .settings import Settings


@dataclasses.dataclass(frozen=True)
class Horizon:
    """The length of a run in steps, and the periods of what interrupts them."""

    total: int
    accum: int
    batches: int | None  # Per epoch.
    validates: bool
    val_every: int | None
    periods: tuple[int, ...]  # Of callbacks and checkpoints.

    @classmethod
    def of(cls, settings: Settings, batches: int | None) -> "Horizon":
        total = _total(settings, batches)
        if total * settings.accum >= 2**31 - 1:
            raise SetupError(f"{total} steps are more than a run can count. Lower max_steps.")
        periods = [callback.period for callback in settings.callbacks]
        periods += [settings.checkpoint_every] if settings.checkpoint_every else []
        validates = settings.val is not None
        return cls(total, settings.accum, batches, validates, settings.val_every, tuple(periods))

    def validation_after(self, step: int) -> int:
        if self.validates and self.val_every:
            return min(self.total, _next_multiple(step, self.val_every))
        if self.validates and self.batches:  # The step that takes an epoch's last batch.
            return min(
                self.total, -(-_next_multiple(step * self.accum, self.batches) // self.accum)
            )
        return self.total

    def validates_at(self, step: int) -> bool:
        return self.validates and step > 0 and self.validation_after(step - 1) == step

    def pause_after(self, step: int) -> int:
        """The next step at which the device must wait for the host."""
        return min([self.validation_after(step), *(_next_multiple(step, p) for p in self.periods)])


def _next_multiple(value: int, period: int) -> int:
    return (value // period + 1) * period


def _total(settings: Settings, batches: int | None) -> int:
    epochs, steps, accum = settings.max_epochs, settings.max_steps, settings.accum
    if batches is None or (steps is not None and epochs is None):
        if steps is None:
            raise SetupError(
                "Without a loader that has a length there are no epochs to count. Pass max_steps=."
            )
        return steps
    if batches % accum:
        divisors = [n for n in range(1, min(batches, 1 << 16) + 1) if batches % n == 0]
        accums = [max(n for n in divisors if n < accum), *[n for n in divisors if n > accum][:1]]
        counts = [n for n in (batches - batches % accum, _next_multiple(batches, accum)) if n]
        covering = -(-(epochs or 1) * batches // accum)
        raise SetupError(
            f"accum={accum} does not divide the {batches} batches of an epoch. Use accum="
            f"{' or '.join(map(str, accums))}, or a loader of {' or '.join(map(str, counts))} "
            f"batches. Or let steps span epochs, with max_steps={min(covering, steps or covering)} "
            "and no max_epochs."
        )
    total = (epochs or 1) * batches // accum
    return min(total, steps or total)
