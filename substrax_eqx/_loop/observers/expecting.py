"""Making sure that a `monitor` which is left to the callbacks does get its value."""

from collections.abc import Sequence

from ..._core.errors import SetupError, did_you_mean
from ..._core.names import VALIDATION, is_trainers_name
from ..._core.numbers import next_multiple
from ..._experiment.callbacks import Callback
from ..._progress.monitor import Monitor
from ..live_run import LiveRun
from ..observer import Observer


class Expecting(Observer):
    """Only calling them tells what callbacks give. This looks once each has had its turn.

    Args:
        monitor: It may name a value of validation's or of a callback's.
        callbacks: The run's.
        since: The step that training starts from.
        first_validation: The step of the first validation since then, or 0 without `val`.
    """

    def __init__(
        self, monitor: Monitor, callbacks: Sequence[Callback], since: int, first_validation: int
    ) -> None:
        self._monitor = monitor
        first_calls = [next_multiple(since, callback.period) for callback in callbacks]
        self._due = max(first_validation, *first_calls)

    def observe(self, run: LiveRun) -> None:
        history = run.progress.history
        name = self._monitor.name
        if name in history and self._monitor.series in history:
            raise SetupError(
                f"monitor is {name!r}, which both validation and a callback give. Rename one."
            )
        if run.step >= self._due and self._monitor.series_in(history) not in history:
            given = [known for known in history if not is_trainers_name(known)]
            given += [n.removeprefix(VALIDATION) for n in history if n.startswith(VALIDATION)]
            raise SetupError(
                f"monitor is {name!r}, but by step {run.step} validation and the callbacks have "
                f"given {', '.join(given) or 'nothing'}. A callback must return the monitored "
                f"value from its first call on.{did_you_mean(name, given)}"
            )
