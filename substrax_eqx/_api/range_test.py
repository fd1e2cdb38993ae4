"""The learning-rate range test."""

import dataclasses
from typing import TYPE_CHECKING, Any, Unpack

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

_SIGNIFICANT = 3  # Standard errors of the smoothed loss, about.


@dataclasses.dataclass(frozen=True, eq=False)
class RangeTest:
    """The loss against a rate that grew at each step, until the loss blew up."""

    learning_rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    """Smoothed over neighbouring steps."""
    suggestion: float
    """Where the loss had made half of its fall, but at most a third of where it was lowest."""

    def plot(self) -> "Figure":
        """It needs the extra `plot`."""
        plots = import_extra("substrax_eqx._progress.plots", "plot")
        return plots.plot_range_test(self.learning_rates, self.losses, self.suggestion)


def find_learning_rate(
    experiment: Experiment,
    loader: Any = None,
    *,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 200,
    **settings: Unpack[Settings],
) -> RangeTest:
    """Trains for `steps` steps while the base rate grows from `start` to `end`.

    Settings that shape a step apply. Nothing is validated, logged or saved.
    """
    if not (0 < start < end < np.inf and is_count(steps) and steps >= 20):
        raise SetupError("find_learning_rate needs 0 < start < end, and at least 20 steps.")
    rates = np.geomspace(start, end, steps)

    def rebind(bindings: list[Binding], binder: Binder) -> list[Binding]:
        sites = [site for site in binder.resolver.sites if RATE in site.positions]
        if not sites or any(RATE in site.rule.scheduled for site in sites):
            raise SetupError(
                "The range test sets the rate, so the optimizer must be a config or a Rule, and "
                "must give a number as its learning_rate. Pass one as optimizer=."
            )
        growing = Key(("opt", RATE), lambda total: lambda t: rates[t - 1])
        return [binding for binding in bindings if not binding.target.is_rate] + binder.bind(
            [growing]
        )

    plan, first = plan_trial(experiment, loader, settings, steps, rebind)
    run = Training(plan, first, Session.of(plan)).finish(may_diverge=True)
    return _read(rates, run.history["loss"].astype(float), window=steps // 20)


def _read(rates: np.ndarray, losses: np.ndarray, window: int) -> RangeTest:
    def smoothed(values: np.ndarray) -> np.ndarray:
        return np.convolve(values, np.ones(window), "same")

    if len(losses) <= window:
        raise SetupError(f"The run diverged at step {len(losses) + 1}. Lower start.")
    early = losses[: 2 * window]
    initial, noise = early.mean(), np.median(abs(np.diff(early))) / np.sqrt(window)
    losses = smoothed(losses) / smoothed(np.ones_like(losses))
    lowest = int(losses.argmin())
    fall = initial - losses[lowest]
    if fall <= _SIGNIFICANT * noise or losses[: lowest + 1].max() < initial - fall / 2:
        raise SetupError(
            f"The loss fell at no rate from {rates[0]:.2g} to {rates[len(losses) - 1]:.2g}, beyond "
            "its noise. Widen that range with start and end, or raise steps or the batch size."
        )
    halfway = np.flatnonzero(losses[: lowest + 1] >= initial - fall / 2)[-1]
    blown = np.flatnonzero(losses[lowest:] > initial + fall)
    end = lowest + blown[0] + 1 if blown.size else len(losses)
    return RangeTest(rates[:end], losses[:end], float(min(rates[halfway], rates[lowest] / 3)))
