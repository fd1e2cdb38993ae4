"""The learning-rate range test."""

import dataclasses
from typing import TYPE_CHECKING, Unpack

import numpy as np

from .._core.errors import SetupError, import_extra
from .._core.numbers import is_count
from .._experiment.experiment import Experiment
from .._experiment.settings import Settings
from .._schedules.bindings import Binder, Binding
from .._schedules.keys import RATE, Key
from .assembly.loop import Session
from .assembly.setup import plan_trial
from .run import Training

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The loss is smoothed over one in this many of the steps, so a test needs at least as many.
_WINDOWS = 20
# A fall of the loss counts from about this many standard errors of the smoothed loss.
_SIGNIFICANT_ERRORS = 3
# The rate with the lowest loss is close to blowing up, so the suggestion stays this factor below.
_SAFETY_FACTOR = 3


@dataclasses.dataclass(frozen=True, eq=False)
class RangeTest:
    """The result of `find_learning_rate`: the loss against a rate that grew until it blew up.

    Attributes:
        learning_rates: The rate of each step.
        losses: The loss of each step, smoothed over its neighbours.
        suggestion: The rate at which the loss had made half of its fall, but at most a third of
            the rate at which it was lowest.
    """

    learning_rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    suggestion: float

    def plot(self) -> "Figure":
        """Draws the loss against the rate, and marks the suggestion. It needs the extra `plot`.

        Returns:
            A matplotlib figure.
        """
        plots = import_extra("substrax_eqx._progress.plots", "plot")
        return plots.plot_range_test(self.learning_rates, self.losses, self.suggestion)


def find_learning_rate(
    experiment: Experiment,
    loader: object = None,
    *,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 200,
    **settings: Unpack[Settings],
) -> RangeTest:
    """Suggests a learning rate, from a short run in which the rate grows at each step.

    Nothing is validated, logged or saved.

    Args:
        experiment: Its optimizer must be a config or a `Rule`, with a number as its rate.
        loader: The training batches, as for `train`.
        start: The base rate of the first step.
        end: That of the last. The rate grows by the same factor at each step.
        steps: How many steps to take, at least 20.
        **settings: As for `train`. Those that shape a step apply.

    Returns:
        The rates, their losses and the suggestion.

    Raises:
        SetupError: An argument is out of range, the optimizer's rate cannot be set, the run
            diverged at once, or the loss fell at no rate.

    Example:
        ```python
        test = sx.find_learning_rate(experiment, loader)
        test.plot()
        print(test.suggestion)
        ```
    """
    if not (0 < start < end < np.inf and is_count(steps) and steps >= _WINDOWS):
        raise SetupError(
            f"find_learning_rate needs 0 < start < end, and at least {_WINDOWS} steps."
        )
    rates = np.geomspace(start, end, steps)

    def rebind(bindings: list[Binding], binder: Binder) -> list[Binding]:
        """The experiment's schedules, with the growing rate in place of any that set a rate."""
        sites = [site for site in binder.resolver.sites if RATE in site.positions]
        if not sites or any(RATE in site.rule.scheduled for site in sites):
            raise SetupError(
                "The range test sets the rate, so the optimizer must be a config or a Rule, and "
                "must give a number as its learning_rate. Pass one as optimizer=."
            )
        growing = Key(("opt", RATE), lambda total: lambda t: rates[t - 1])
        others = [binding for binding in bindings if not binding.target.is_rate]
        return others + binder.bind([growing])

    plan, first = plan_trial(experiment, loader, settings, steps, rebind)
    run = Training(plan, first, Session.of(plan)).finish(may_diverge=True)
    return _judged(rates, run.history["loss"].astype(float), window=steps // _WINDOWS)


def _judged(rates: np.ndarray, raw_losses: np.ndarray, window: int) -> RangeTest:
    """Finds the fall of the loss. There are fewer losses than rates where the run diverged."""
    if len(raw_losses) <= window:
        raise SetupError(f"The run diverged at step {len(raw_losses) + 1}. Lower start.")
    # The first rates are too small to learn, so their losses show the level and the noise.
    early = raw_losses[: 2 * window]
    initial = early.mean()
    noise = np.median(abs(np.diff(early))) / np.sqrt(window)

    losses = _moving_mean(raw_losses, window)
    lowest = int(losses.argmin())
    fall = initial - losses[lowest]
    before_half_of_fall = np.flatnonzero(losses[: lowest + 1] >= initial - fall / 2)
    if fall <= _SIGNIFICANT_ERRORS * noise or not before_half_of_fall.size:
        raise SetupError(
            f"The loss fell at no rate from {rates[0]:.2g} to {rates[len(losses) - 1]:.2g}, beyond "
            "its noise. Widen that range with start and end, or raise steps or the batch size."
        )
    halfway = before_half_of_fall[-1]
    suggestion = min(rates[halfway], rates[lowest] / _SAFETY_FACTOR)

    # The curve ends where it is as far above its start as it had been below.
    end = len(losses)
    blown_up = np.flatnonzero(losses[lowest:] > initial + fall)
    if blown_up.size:
        end = lowest + blown_up[0] + 1
    return RangeTest(rates[:end], losses[:end], float(suggestion))


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Centred on each value. Near the ends it is the mean of the fewer values that exist."""
    sums = np.convolve(values, np.ones(window), "same")
    counts = np.convolve(np.ones_like(values), np.ones(window), "same")
    return sums / counts
