"""What the store is told of a run, beside its snapshots."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from .._core.placement import Placement
from .._experiment.parts import Part
from .._progress.monitor import Monitor
from .._progress.position import DataShape
from .._step.finite import is_inexact
from .._step.state import TrainState
from .arrays import Named
from .fields import Record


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
        keywords: The names of the settings that were given as keywords.
        data: How it cuts its data into steps.
        basis: A checksum of what the monitored value depends on, which format 1 lacks.
    """

    run_id: str
    experiment: str
    total_steps: int
    monitor: Monitor
    identity: Mapping[str, str]
    choices: Mapping[str, str]
    hyperparameters: Mapping[int, float | None]
    settings: Mapping[str, Any]
    keywords: Sequence[str]
    data: DataShape
    basis: str | None

    def as_json(self) -> dict[str, Any]:
        numbers = {str(i): repr(value) for i, value in self.hyperparameters.items()}
        return {**vars(self), "hyperparameters": numbers, "data": self.data._asdict()}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "RunDescription":
        """From a record that holds `as_json`, among other things."""
        own = {field.name: record[field.name] for field in dataclasses.fields(cls)}
        numbers = own["hyperparameters"].items()
        own["hyperparameters"] = {int(i): None if v == "None" else float(v) for i, v in numbers}
        own["monitor"] = Monitor(*own["monitor"])
        own["data"] = DataShape(**own["data"])
        return cls(**own)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """All but the weights that make the saved model the function that it is.

    Attributes:
        fields: A record of each field of the experiment.
        arrays: The Device arrays that those refer to.
        parts: The parts of the model and of the fields that are not arrays.
        report: The binding report.
    """

    fields: Mapping[str, Record]
    arrays: Named
    parts: Mapping[str, Part]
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
