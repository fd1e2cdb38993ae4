"""The validation loader, checked at setup."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._data import loaders
from .._data.batches import Block
from .._data.single_pass import blocks_of, can_stay_on_device
from .._errors import SetupError, did_you_mean
from .._experiment.hooks import defines
from .._experiment.metrics import Concat
from .._placement import Placement
from .._step.catalogue import InferencePrograms
from .._step.inference import statistics
from .._step.state import TrainState
from .._step.task import Task
from .settings import Settings

_ROLE = "The validation loader"


class Validation:
    """The blocks of `val`: kept on the device where they can be, and else read each time."""

    def __init__(self, loader: Any, placement: Placement) -> None:
        if loaders.is_one_shot(loader):
            raise SetupError(
                "val is a one-shot iterator, but is read at each validation. Pass a list, or "
                "anything else that can be iterated again."
            )
        self._loader = loader
        self._placement = placement
        self._kept: list[Block] = []
        if can_stay_on_device(loader, placement):
            self._kept = list(self.blocks())
        self._first = (self._kept or list(blocks_of(loader, placement, _ROLE, limit=1)))[0]

    def blocks(self, poll: Callable[[], None] = lambda: None) -> Iterator[Block]:
        """`poll` is called along the way, and may raise to abandon the pass."""
        if self._placement.spans_processes:  # One process leaving alone would hang the others.
            poll = lambda: None  # noqa: E731
        for block in self._kept or blocks_of(self._loader, self._placement, _ROLE, poll=poll):
            poll()
            yield block

    def trace(self, task: Task, programs: InferencePrograms, state: TrainState) -> list[str] | None:
        """The names that validation will give, unless only `finalize_metrics` knows them."""
        results = programs.for_block(statistics, self._first, programs.weights(state)).results
        if defines(task.experiment, "finalize_metrics"):
            return None
        for (name, kind), values in zip(results.kinds, results.values, strict=True):
            if kind is Concat or any(table.ndim > 1 for table in values):
                raise not_scalar(name)
        return [name for name, _ in results.kinds]


def not_scalar(name: str) -> SetupError:
    return SetupError(
        f"The metric {name!r} is not a scalar, so validation cannot record it. "
        "Reduce it in finalize_metrics(), or leave it out there."
    )


def check_monitor(names: Collection[str], settings: Settings, has_plateau: bool) -> None:
    monitored = settings.monitored[0]
    if not names:
        raise SetupError("val= has nothing to measure. Define loss() or metrics().")
    if monitored not in names and (settings.monitor or settings.patience or has_plateau):
        raise SetupError(
            f"monitor is {monitored!r}, but validation gives {', '.join(names)}."
            + did_you_mean(monitored, names)
        )
