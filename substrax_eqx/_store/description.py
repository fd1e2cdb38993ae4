"""What the store is told of a run, beside its snapshots."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from .._core.placement import Placement
from .._progress.monitor import Monitor
from .._step.finite import is_inexact
from .._step.state import TrainState
from .arrays import Named


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """A run as JSON values and text.

    Attributes:
        run_id: The same in every process that trains or resumes it.
        experiment: The name of its class.
        total_steps: The horizon.
        monitor: What ranks its checkpoints.
        identity: What a resume must find unchanged.
        choices: What a resume may change, and then reports.
        hyperparameters: The optimizers' injected numbers by position, `None` where they vary.
        settings: The settings and the experiment's fields.
        report: The binding report.
    """

    run_id: str
    experiment: str
    total_steps: int
    monitor: Monitor
    identity: Mapping[str, str]
    choices: Mapping[str, str]
    hyperparameters: Mapping[int, float | None]
    settings: Mapping[str, Any]
    report: str


@dataclasses.dataclass(frozen=True)
class ArrayLayout:
    """The names of a run's arrays, by which a checkpoint stores and checks them.

    Attributes:
        model: Those of the parameters, then of the frozen leaves.
        layer_state: Those of the layer state.
        optimizer: Those of the optimizers' leaves, or `None` to leave them out.
        placement: Where the arrays live.
        prescribed: Gives the parameters to evaluate, if the optimizer has its own.
    """

    model: Sequence[str]
    layer_state: Sequence[str]
    optimizer: Sequence[str] | None
    placement: Placement
    prescribed: Callable[[TrainState], list[Array]] | None = None

    def sections(self, state: TrainState) -> dict[str, Named]:
        """Each list of the state, with a name for each array."""
        params = _named(self.model, state.params)
        layer_state = _named(self.layer_state, state.layer_state)
        sections = {
            "params": params,
            "layer_state": layer_state,
            "ema": _named(_names_of_floats(params), state.ema),
            "ema_layer_state": _named(_names_of_floats(layer_state), state.ema_layer_state),
            "ema_weight": _named(["weight"], state.ema_weight),
        }
        if self.optimizer is not None:
            sections["optimizer"] = _named(self.optimizer, state.optimizer)
        return sections

    def frozen(self, arrays: Sequence[Array]) -> Named:
        return _named(self.model[len(self.model) - len(arrays) :], arrays)


def _named(names: Sequence[str], arrays: Sequence[Array]) -> Named:
    return list(zip(names, arrays, strict=False))


def _names_of_floats(named: Named) -> list[str]:
    return [name for name, array in named if is_inexact(array)]
