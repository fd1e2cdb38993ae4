"""The two schedules that optax lacks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

from .._core.errors import SetupError


def one_cycle(
    total: int,
    max_lr: float,
    *,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    anneal_strategy: Literal["cos", "linear"] = "cos",
) -> Callable[[int], float]:
    """The rate of PyTorch's `OneCycleLR` at each step `t = 1 ... total`.

    It rises from `max_lr / div_factor` to `max_lr` over the first `pct_start` of the steps, then
    falls to the starting rate over `final_div_factor`.
    """
    sizes = {
        "total": total,
        "max_lr": max_lr,
        "div_factor": div_factor,
        "final_div_factor": final_div_factor,
    }
    for name, value in sizes.items():
        if not 0 < value < math.inf:
            raise SetupError(f"one_cycle needs {name} to be positive and finite, not {value}.")
    if total % 1:
        raise SetupError(f"one_cycle takes a whole number of steps, then the rate. It got {total}.")
    if not 0 <= pct_start <= 1:
        raise SetupError(f"one_cycle needs pct_start between 0 and 1, not {pct_start}.")
    if anneal_strategy not in ("cos", "linear"):
        raise SetupError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}.")
    first = max_lr / div_factor
    last = first / final_div_factor
    peak = pct_start * total - 1
    is_cosine = anneal_strategy == "cos"

    def schedule(t: int) -> float:
        if not 1 <= t <= total:
            raise SetupError(f"This one_cycle runs from step 1 to {total}, but was asked for {t}.")
        if t - 1 <= peak:
            start, end, fraction = first, max_lr, (t - 1) / peak if peak else 1.0
        else:
            start, end, fraction = max_lr, last, (t - 1 - peak) / (total - 1 - peak)
        if is_cosine:
            return end + (start - end) / 2 * (math.cos(math.pi * fraction) + 1)
        return start + (end - start) * fraction

    return schedule


@dataclasses.dataclass(frozen=True)
class Plateau:
    entry: Any
    factor: float
    patience: int


def on_plateau(factory_or_number: Any, *, factor: float = 0.1, patience: int = 10) -> Plateau:
    """Wraps a `schedules()` entry, and scales it down whenever `monitor` stalls.

    The rule is that of PyTorch's `ReduceLROnPlateau`: after more than `patience` validations
    without a relative gain of 1e-4, the entry is multiplied by `factor`.
    """
    if not 0 < factor < 1 or patience < 0 or isinstance(factory_or_number, Plateau):
        raise SetupError(
            "on_plateau wraps a factory or a number, with 0 < factor < 1 and patience >= 0."
        )
    return Plateau(factory_or_number, factor, patience)
