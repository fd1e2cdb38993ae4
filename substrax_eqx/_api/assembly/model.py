"""Getting the model and its layer state, checked and in place."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._compile.freshness import current_code
from ..._core.arrays import abstract, is_array_or_type, private_copy
from ..._core.errors import SetupError
from ..._core.placement import Placement, copy_on_device
from ..._core.trees import dotted, plain_path, strongly_typed
from ..._experiment.experiment import Experiment
from ..._experiment.hooks import require
from ..._experiment.results import State
from ..._experiment.settings import Settings
from ...optim import PARAMETERS
from .ties import Tie, ties_in


@dataclasses.dataclass(frozen=True)
class BuiltModel:
    """The model that a run starts from. Its arrays may be mere types, with their shardings.

    Attributes:
        model: The user's pytree.
        layer_state: Its `eqx.nn.State`, the tree of its `sx.State`, or `None`.
        placement: Where the run's arrays live.
        ties: The arrays that it held at several paths.
    """

    model: PyTree
    layer_state: PyTree
    placement: Placement
    ties: Sequence[Tie] = ()

    @property
    def is_abstract(self) -> bool:
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.model))

    def as_types(self) -> "BuiltModel":
        """Without its arrays, whose memory is then free."""
        model, state = jax.tree.map(
            lambda leaf: abstract(leaf) if is_array_or_type(leaf) else leaf,
            (self.model, self.layer_state),
        )
        return dataclasses.replace(self, model=model, layer_state=state)


def root_keys(seed: int) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """The key of `build_model`, and the one that every hook's key derives from."""
    for_model, for_hooks = jax.random.split(jax.random.key(np.uint32(seed)))
    return for_model, for_hooks


def obtain_model(experiment: Experiment, settings: Settings) -> BuiltModel:
    """From `model=`, or else from `build_model`."""
    # Under FSDP the whole model may not fit on one device, so it starts in host memory.
    with jax.default_device("cpu") if settings["fsdp"] else contextlib.nullcontext():
        model, state = _model_and_state(experiment, settings)
    return placed_model(model, state, settings)


def placed_model(model: PyTree, state: PyTree, settings: Settings) -> BuiltModel:
    """A model and its layer state, on the devices that the settings choose."""
    placement = Placement.of(settings["mesh"], settings["fsdp"], model)
    placement.cluster.check_same({"the model's initial weights (from seed= or model=)": model})
    return BuiltModel(
        model=_placed(model, placement.put_parameter),
        layer_state=_placed(state, placement.put),
        placement=placement,
        ties=ties_in(model),
    )


def model_types(experiment: Experiment, settings: Settings) -> BuiltModel:
    """The same as types, without allocating a parameter. `build_model` must be traceable."""
    model, state = eqx.filter_eval_shape(lambda: _model_and_state(experiment, settings))
    placement = Placement.of(settings["mesh"], settings["fsdp"], settings["model"])

    def typed(tree: PyTree, sharding_of: Callable[..., jax.sharding.Sharding | None]) -> PyTree:
        def of_leaf(leaf: object) -> object:
            if not is_array_or_type(leaf):
                return leaf
            return abstract(leaf).update(sharding=sharding_of(leaf), weak_type=False)

        return jax.tree.map(of_leaf, tree)

    return BuiltModel(
        model=typed(model, placement.parameter_sharding),
        layer_state=typed(state, lambda leaf: placement.replicated),
        placement=placement,
    )


def _model_and_state(experiment: Experiment, settings: Settings) -> tuple[PyTree, PyTree]:
    built = settings["model"]
    if built is None:
        require(experiment, "build_model", "unless model= is passed")
        with current_code("model"):
            built = experiment.build_model(root_keys(settings["seed"])[0])
    model = built
    state = None
    is_pair = type(built) in (tuple, list) and len(built) == 2
    if is_pair and isinstance(built[1], State | eqx.nn.State | None):
        model, state = built
    if any(isinstance(leaf, State) for leaf in jax.tree.leaves(model)):
        raise SetupError("sx.State must be the second of two results: (model, sx.State(tree)).")
    if not PARAMETERS.select(model):
        raise SetupError(
            f"The model, a {type(model).__name__}, holds no floating-point array to train. "
            "It must be a pytree, such as an eqx.Module."
        )
    if isinstance(state, State):
        return model, _tree_of(state, model)
    return model, _layer_state(model, state)


def _placed(tree: PyTree, put: Callable[[Array | np.ndarray], Array]) -> PyTree:
    seen: set[int] = set()

    def place(leaf: object) -> object:
        if isinstance(leaf, np.ndarray | np.generic):
            return put(private_copy(np.asarray(leaf), "The model"))
        if not isinstance(leaf, jax.Array):
            return leaf
        array = put(strongly_typed(leaf))
        if id(leaf) in seen:
            # An optimizer of manual mode knows its leaves by identity, so each must have its own.
            return copy_on_device(array)
        seen.add(id(leaf))
        return array

    return jax.tree.map(place, tree)


def _contains(tree: PyTree, kind: type) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _tree_of(state: State, model: PyTree) -> PyTree:
    """The bare tree, with arrays for its Python numbers. Those of a Module are its structure."""

    def converted(path: jax.tree_util.KeyPath, leaf: object) -> object:
        if is_array_or_type(leaf) or isinstance(leaf, eqx.Module):
            return leaf
        if isinstance(leaf, int | float | complex):
            return np.asarray(leaf)
        raise SetupError(
            f"sx.State holds a {type(leaf).__name__} at {dotted(('state', *plain_path(path)))}. "
            "It takes a pytree of arrays, numbers and Modules."
        )

    if _contains(model, eqx.nn.StateIndex) and not _contains(state.tree, eqx.nn.State):
        raise SetupError(
            "The model has stateful layers, but their state is missing. Put the eqx.nn.State from "
            "eqx.nn.make_with_state into the tree of sx.State."
        )
    return jax.tree.map_with_path(
        converted, state.tree, is_leaf=lambda x: isinstance(x, eqx.Module)
    )


def _layer_state(model: PyTree, state: eqx.nn.State | None) -> eqx.nn.State | None:
    """`None` unless the model has stateful layers."""
    if not _contains(model, eqx.nn.StateIndex):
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
