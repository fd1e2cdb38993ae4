"""The optimizers' first arrays: in place on the devices, or as types that take no memory."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._compile.jaxprs import constant_results
from ..._core.arrays import Skeleton, is_array_or_type
from ..._core.trees import leaves_of, strongly_typed
from ..._schedules.sites import sites_of
from ..._step.optimizers import Optimizers
from .model import BuiltModel
from .modes import Mode


def placed_mode(build: Callable[[PyTree], Mode], built: BuiltModel) -> Mode:
    """The mode that `build` gives for the model, with each of its optimizers' leaves placed.

    For a model of mere types they are types too, except the injected numbers.
    """
    if built.is_abstract:
        return _without_allocating(build, built).with_after_update(built)
    mode = build(built.model)
    optimizers = jax.tree.map(built.placement.put_parameter, _as_arrays(mode.optimizers))
    return dataclasses.replace(mode, optimizers=optimizers).with_after_update(built)


def _as_arrays(optimizers: PyTree) -> PyTree:
    return strongly_typed(jax.tree.map(jnp.asarray, optimizers))


def _without_allocating(build: Callable[[PyTree], Mode], built: BuiltModel) -> Mode:
    types, rest = eqx.partition(built.model, is_array_or_type)
    modes: list[Mode] = []

    def optimizer_leaves(arrays: PyTree) -> list[Array]:
        mode = build(eqx.combine(arrays, rest))
        leaves, structure = jax.tree.flatten(_as_arrays(mode.optimizers))
        modes.append(dataclasses.replace(mode, optimizers=structure.unflatten(range(len(leaves)))))
        return leaves

    unplaced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types)
    traced, results = jax.make_jaxpr(optimizer_leaves, return_shape=True)(unplaced)
    (mode,) = modes
    placement = built.placement
    leaves: list[Array | jax.ShapeDtypeStruct] = []
    for result, parameter in zip(results, _parameter_of_each_leaf(mode, built), strict=True):
        # As an array would, a moment starts with the sharding of its parameter.
        start = result
        if parameter is not None and parameter.shape == result.shape:
            start = parameter
        sharding = placement.parameter_sharding(start)
        leaves.append(jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding))

    sites = sites_of(mode.optimizers)
    injected = [i for site in sites for positions in site.positions.values() for i in positions]
    for i, value in constant_results(traced, injected).items():
        leaves[i] = placement.put_parameter(value)
    return dataclasses.replace(mode, optimizers=jax.tree.map(leaves.__getitem__, mode.optimizers))


def _parameter_of_each_leaf(mode: Mode, built: BuiltModel) -> list[jax.ShapeDtypeStruct | None]:
    optimizers = Optimizers(Skeleton.of(mode.optimizers)[0], mode.places)
    model = leaves_of(built.model)
    parameters: list[jax.ShapeDtypeStruct | None] = [None] * len(optimizers.skeleton.holes)
    for owner, description in optimizers.numbered.items():
        for leaf, position in description.companions():
            if position in mode.places[owner]:
                parameters[leaf] = model[mode.changing[mode.places[owner][position]]]
    return parameters
