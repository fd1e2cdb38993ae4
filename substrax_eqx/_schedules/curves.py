"""The two schedules that optax lacks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

from jaxtyping import PyTree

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
    """The curve of PyTorch's `OneCycleLR`: a rise to `max_lr`, then a fall to almost zero.

    Args:
        total: The number of steps.
        max_lr: The rate at the peak.
        pct_start: The share of the steps over which it rises.
        div_factor: It starts at `max_lr / div_factor`.
        final_div_factor: It ends at the starting rate divided by this.
        anneal_strategy: Whether each of the two parts is half a cosine or a straight line.

    Returns:
        A function from the step `t = 1 ... total` to its rate.

    Raises:
        SetupError: An argument is out of range, or the function is asked for another step.

    Example:
        ```python
        def schedules(self):
            return {"learning_rate": lambda total: sx.one_cycle(total, 1e-2)}
        ```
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
    # As in PyTorch, these count from 0, and the peak may lie between two steps.
    peak_index = pct_start * total - 1
    last_index = total - 1

    def between(start: float, end: float, fraction: float) -> float:
        if anneal_strategy == "cos":
            return end + (start - end) / 2 * (math.cos(math.pi * fraction) + 1)
        return start + (end - start) * fraction

    def schedule(t: int) -> float:
        if not 1 <= t <= total:
            raise SetupError(f"This one_cycle runs from step 1 to {total}, but was asked for {t}.")
        index = t - 1
        if index > peak_index:
            return between(max_lr, last, (index - peak_index) / (last_index - peak_index))
        if peak_index == 0:  # The first step is the peak.
            return between(first, max_lr, 1.0)
        return between(first, max_lr, index / peak_index)

    return schedule


@dataclasses.dataclass(frozen=True)
class Plateau:
    """An entry of `schedules()` that is cut when the monitored value stalls. See `on_plateau`.

    Attributes:
        entry: The constant or factory that is scaled.
        factor: What each cut multiplies it by.
        patience: How many validations without a gain pass before a cut.
    """

    entry: PyTree
    factor: float
    patience: int


def on_plateau(factory_or_number: PyTree, *, factor: float = 0.1, patience: int = 10) -> Plateau:
    """Wraps a `schedules()` entry, and scales it down whenever `monitor` stalls.

    The rule is that of PyTorch's `ReduceLROnPlateau`, where a gain counts from a relative 1e-4.

    Args:
        factory_or_number: A constant, or a factory `total -> (t -> value)`.
        factor: What each cut multiplies the value by.
        patience: A cut follows more than this many validations in a row without a gain.

    Returns:
        An entry for `schedules()`.

    Raises:
        SetupError: `factor` is not between 0 and 1, `patience` is negative, or the entry is
            wrapped already.

    Example:
        ```python
        def schedules(self):
            return {"learning_rate": sx.on_plateau(1e-3, factor=0.5, patience=3)}
        ```
    """
    if not 0 < factor < 1 or patience < 0 or isinstance(factory_or_number, Plateau):
        raise SetupError(
            "on_plateau wraps a factory or a number, with 0 < factor < 1 and patience >= 0."
        )
    return Plateau(factory_or_number, factor, patience)
