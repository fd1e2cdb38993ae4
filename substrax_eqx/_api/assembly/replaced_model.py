"""The model after `replace`: the run's own, with other weights, or with other parts."""

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..._core.equality import same_value
from ..._core.errors import differences
from ..._core.trees import dotted, leaves_of, paths_of
from ..._experiment.chosen import ChosenSettings
from ..._experiment.experiment import Experiment
from ..._experiment.markers import Marker, fields_of
from ..._experiment.parts import changed_parts, parts_of
from ..._experiment.results import State
from ..._experiment.settings import SETTINGS
from .continuing import refuse_changes
from .model import BuiltModel, obtain_model, placed_model
from .source import Source


def model_to_go_on(
    source: Source, experiment: Experiment, chosen: ChosenSettings, given: PyTree
) -> tuple[BuiltModel, list[str]]:
    """The model to go on with, and what has changed in it."""
    task = source.evaluator.task
    state = source.past.snapshot.state
    old = task.model.fill([*state.params, *source.evaluator.context.frozen])
    layer_state = task.layer_state.fill(state.layer_state)
    is_built = "model" not in source.past.description.keywords
    model = old
    changes = []
    if given is not None:
        is_pair = type(given) in (tuple, list) and _paths(given) != _paths(old)
        model, layer_state = given if is_pair and len(given) == 2 else (given, layer_state)
        if isinstance(layer_state, State):
            layer_state = layer_state.tree
        changes.append("the model's weights are those given")
    elif is_built and may_shape(task.experiment, experiment):
        model = obtain_model(experiment, chosen.values).model

    if model is not old:
        problems = differences(_array_types(old), _array_types(model))
        refuse_changes("The model must keep its arrays' shapes", problems, "Start a new run.")
        changes += changed_parts(parts_of(old, "model"), parts_of(model, "model"))
    if model is not old and given is None:  # Its parts are new, and its weights the run's.
        arrays = iter(filter(eqx.is_array, jax.tree.leaves(old)))
        model = jax.tree.map(lambda leaf: next(arrays) if eqx.is_array(leaf) else leaf, model)
    if task.placement.mesh is not None and not _has_same_devices(source, chosen):
        arrays, rest = eqx.partition((model, layer_state), eqx.is_array)
        model, layer_state = eqx.combine(task.placement.offloaded(arrays), rest)
    return placed_model(model, layer_state, chosen.values), changes


def _has_same_devices(source: Source, chosen: ChosenSettings) -> bool:
    own = source.settings
    return (own.get("mesh"), own.get("fsdp", False)) == (chosen.get("mesh"), chosen.get("fsdp"))


def _paths(tree: PyTree) -> list[str]:
    return list(map(dotted, paths_of(tree)))


def _array_types(model: PyTree) -> dict[str, str]:
    pairs = zip(_paths(model), leaves_of(model), strict=True)
    return {
        path: f"{jax.dtypes.canonicalize_dtype(leaf.dtype, True)}{list(leaf.shape)}"
        for path, leaf in pairs
        if eqx.is_array(leaf)
    }


def may_shape(old: Experiment, new: Experiment) -> bool:
    """Whether `build_model` may give other parts. Device values and settings are taken not to."""
    if type(old) is not type(new):
        return True
    fields = fields_of(type(new))
    names = [n for n in fields if fields[n].marker is not Marker.DEVICE and n not in SETTINGS]
    return not all(same_value(vars(old)[name], vars(new)[name]) for name in names)
