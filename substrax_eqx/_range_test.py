"""The learning-rate range test."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import SetupError, import_extra
from ._experiment.experiment import Experiment
from ._loop.driver import Driver
from ._plan.bindings import Binding
from ._plan.keys import RATE, Key, Resolver
from ._plan.plan import trial_plan
from ._run import as_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        plots = import_extra("substrax_eqx._plots", "plot")
        return plots.plot_range_test(self.learning_rates, self.losses, self.suggestion)


def find_learning_rate(
    experiment: Experiment,
    loader: Any = None,
    *,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 200,
    **settings: Any,
) -> RangeTest:
    """Trains for `steps` steps while the base rate grows from `start` to `end`.

    Settings that shape a step apply. Nothing is validated, logged or saved.
    """
    if not (0 < start < end and steps >= 20):
        raise SetupError("find_learning_rate needs 0 < start < end, and at least 20 steps.")
    rates = np.geomspace(start, end, steps)

    def rebind(bindings: list[Binding], resolver: Resolver, bind: Any) -> list[Binding]:
        (target,) = resolver.targets([Key(("opt", RATE), lambda total: lambda t: rates[t - 1])])
        if any(RATE in site.scheduled for site in target.sites or ()):
            raise SetupError(
                "The range test sets the rate, so the optimizer's config must give a number. "
                "Pass such a config as optimizer=."
            )
        return [*(binding for binding in bindings if not binding.is_rate), bind(target)]

    trial = trial_plan(experiment, loader, settings, steps, rebind)
    (run,) = Driver([trial], as_run).train(may_diverge=True)
    return _read(rates, run.history["loss"].astype(float), window=steps // 20)


def _read(rates: np.ndarray, losses: np.ndarray, window: int) -> RangeTest:
    def smoothed(values: np.ndarray) -> np.ndarray:
        return np.convolve(values, np.ones(window), "same")

    if len(losses) <= window:
        raise SetupError(f"The run diverged at step {len(losses) + 1}. Lower start.")
    losses = smoothed(losses) / smoothed(np.ones_like(losses))
    lowest = int(losses.argmin())
    fall = losses[0] - losses[lowest]
    if fall <= 0:
        raise SetupError("The loss fell at no rate. Lower start, or check the loss.")
    halfway = np.flatnonzero(losses[: lowest + 1] >= losses[0] - fall / 2)[-1]
    blown = np.flatnonzero(losses[lowest:] > losses[0] + fall)
    end = lowest + blown[0] + 1 if blown.size else len(losses)
    return RangeTest(rates[:end], losses[:end], float(min(rates[halfway], rates[lowest] / 3)))
