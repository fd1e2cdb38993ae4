"""The rule of `on_plateau`, which is that of PyTorch's `ReduceLROnPlateau`."""

from collections.abc import Mapping, Sequence

from .._progress.monitor import Monitor, Stall
from .bindings import Binding

_LEAST_RELATIVE_GAIN = 1e-4
_SMALLEST_CUT = 1e-8  # Of a rate.


def stalls_after(
    value: float,
    monitor: Monitor,
    min_delta: float,
    bindings: Sequence[Binding],
    stalls: Mapping[str, Stall],
) -> dict[str, Stall]:
    """The state of each of these `on_plateau`s, after one more value of the monitor."""
    after = {}
    for binding in bindings:
        stall = stalls.get(str(binding.key), Stall())
        after[str(binding.key)] = _after(value, monitor, min_delta, binding, stall)
    return after


def _after(
    value: float, monitor: Monitor, min_delta: float, binding: Binding, stall: Stall
) -> Stall:
    assert binding.plateau is not None
    to_beat = None
    if stall.best is not None and min_delta:
        to_beat = stall.best - monitor.cost(min_delta)
    elif stall.best is not None:
        to_beat = stall.best * (1 - monitor.cost(_LEAST_RELATIVE_GAIN))
    if monitor.cost(value) < monitor.cost(to_beat):
        return Stall(best=value, bad=0, scale=stall.scale)
    if stall.bad < binding.plateau.patience:
        return stall._replace(bad=stall.bad + 1)
    scale = stall.scale * float(binding.plateau.factor)
    rate = binding.constant if binding.target.is_rate else None
    if rate is not None and rate * (stall.scale - scale) <= _SMALLEST_CUT:
        scale = stall.scale
    return Stall(best=stall.best, bad=0, scale=scale)
