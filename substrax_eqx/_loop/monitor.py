"""What a validation changes: the best run, patience, and each `on_plateau`."""

import dataclasses
import math
from collections.abc import Mapping

from .._plan.bindings import Binding
from .._plan.plan import Plan
from .._snapshot import Stall, Standing

# As in PyTorch's ReduceLROnPlateau.
_THRESHOLD = 1e-4
_SMALLEST_CHANGE = 1e-8


def updated(standing: Standing, plan: Plan, step: int, metrics: Mapping[str, float]) -> Standing:
    name, mode = plan.settings.monitored
    if name not in metrics:
        return standing
    # As a checkpoint holds it: a NumPy float32 would compare differently after a resume.
    value, sign = float(metrics[name]), 1 if mode == "min" else -1
    stalls = {
        str(b.key): _stalled(standing.stalls.get(str(b.key), Stall()), b, value, sign)
        for b in plan.bindings
        if b.plateau
    }
    if _beats(value, standing.best_value, sign):
        return Standing(value, step, 0, stalls)
    return dataclasses.replace(standing, stale=standing.stale + 1, stalls=stalls)


def _beats(value: float, best: float | None, sign: int) -> bool:
    return math.isfinite(value) and (best is None or sign * value < sign * best)


def _stalled(stall: Stall, binding: Binding, value: float, sign: int) -> Stall:
    assert binding.plateau is not None
    target = None if stall.best is None else stall.best * (1 - sign * _THRESHOLD)
    if _beats(value, target, sign):
        return Stall(value, 0, stall.scale)
    if stall.bad < binding.plateau.patience:
        return stall._replace(bad=stall.bad + 1)
    scale = stall.scale * float(binding.plateau.factor)
    is_constant_rate = binding.is_rate and binding.curve is None
    if is_constant_rate and binding.constant * (stall.scale - scale) <= _SMALLEST_CHANGE:
        scale = stall.scale
    return Stall(stall.best, 0, scale)
