"""Getting the model and its layer state, checked and in place."""

import contextlib
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._arrays import private_copy
from .._errors import SetupError
from .._experiment.experiment import Experiment
from .._experiment.hooks import require
from .._placement import Placement, copy_on_device
from .._step.freshness import current_code
from ..optim import PARAMETERS
from ..optim._wrappers import strongly_typed
from .settings import Settings
from .ties import Tie, ties_in


def obtain_model(
    experiment: Experiment, settings: Settings, key: PRNGKeyArray
) -> tuple[PyTree, eqx.nn.State | None, Placement, list[Tie]]:
    built = settings.model
    if built is None:
        require(experiment, "build_model", "unless model= is passed")
        # Under FSDP the whole model may not fit on one device, so it starts in host memory.
        host = jax.default_device("cpu") if settings.fsdp else contextlib.nullcontext()
        with host, current_code("model"):
            built = experiment.build_model(key)
    match built:
        case (model, eqx.nn.State() | None as state) if type(built) in (tuple, list):
            pass
        case _:
            model, state = built, None
    state = _layer_state(model, state)
    _check_parameters(model)

    placement = Placement.of(settings.mesh, settings.fsdp, model)
    placement.check_same({"the model's initial weights (from seed= or model=)": model})

    seen: set[int] = set()

    def placed(tree: PyTree, put: Any) -> PyTree:
        def place(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray | np.generic):
                return put(private_copy(np.asarray(leaf), "The model"))
            if not eqx.is_array(leaf):
                return leaf
            is_repeated = id(leaf) in seen
            seen.add(id(leaf))
            array = put(strongly_typed(leaf))
            # An optimizer of manual mode knows its leaves by identity, so each must have its own.
            return copy_on_device(array) if is_repeated else array

        return jax.tree.map(place, tree)

    ties = ties_in(model)
    return placed(model, placement.put_parameter), placed(state, placement.put), placement, ties


def _layer_state(model: PyTree, state: eqx.nn.State | None) -> eqx.nn.State | None:
    """`None` unless the model has stateful layers."""

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    if not any(map(is_index, jax.tree.leaves(model, is_leaf=is_index))):
        return state if jax.tree.leaves(state) else None
    if state is not None:
        return state
    try:
        return eqx.nn.State(model)
    except ValueError:
        raise SetupError(
            "The model has stateful layers, but their state is missing. Give both results of "
            "eqx.nn.make_with_state, as (model, state)."
        ) from None


def _check_parameters(model: PyTree) -> None:
    if not PARAMETERS.select(model):
        raise SetupError(
            f"The model, a {type(model).__name__}, holds no floating-point array to train. "
            "It must be a pytree, such as an eqx.Module."
        )
