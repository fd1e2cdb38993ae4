"""An experiment and a model without their arrays: all that is fixed in a program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._compile.debugging import as_hook, is_eager
from .._compile.freshness import afresh
from .._compile.rewrites import for_cpu, in_bfloat16, rewritten
from .._core.arrays import Skeleton, abstract, is_array_or_type
from .._core.placement import Placement
from .._core.trees import leaves_of, widened
from .._experiment.device_fields import DeviceFields
from .._experiment.experiment import Experiment
from .average import MovingAverage, is_layer_state
from .state import Context, TrainState


@dataclasses.dataclass(frozen=True)
class Numerics:
    """How the hooks are turned into a program.

    Attributes:
        autocasts: Whether matmuls and convolutions run in bfloat16.
        cpu_rewrites: Whether operations are swapped for faster equals on a CPU.
        compiler_options: The user's options for XLA.
    """

    autocasts: bool = False
    cpu_rewrites: bool = True
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What traced code needs in order to put the user's objects together again.

    Attributes:
        fields: The experiment.
        model: Its holes are `TrainState.params`, then `Context.frozen`.
        layer_state: An `eqx.nn.State`, or the tree of an `sx.State`. Its holes are
            `TrainState.layer_state`.
        context_types: The types of the `Context` that programs take.
        placement: Where the arrays live.
        numerics: How the hooks are turned into a program.
    """

    fields: DeviceFields
    model: Skeleton
    layer_state: Skeleton
    context_types: Context
    placement: Placement
    numerics: Numerics

    @classmethod
    def split(
        cls,
        experiment: Experiment,
        model: PyTree,
        layer_state: PyTree,
        *,
        changing: Sequence[int],
        key: PRNGKeyArray,
        placement: Placement,
        numerics: Numerics,
    ) -> tuple["Task", Context, TrainState]:
        """The task, and the arrays taken out. Those of the model may be mere types.

        `changing` holds the positions of the model's leaves that steps change.
        """
        arrays = {i for i, leaf in enumerate(leaves_of(model)) if is_array_or_type(leaf)}
        skeleton, leaves = Skeleton.of(model, [*changing, *sorted(arrays - set(changing))])
        state_skeleton, state_leaves = split_arrays(layer_state)
        fields, device = DeviceFields.of(experiment)
        context = Context(
            frozen=leaves[len(changing) :],
            device=[placement.put_parameter(x) if x.ndim > 1 else placement.put(x) for x in device],
            key_bits=placement.put(jax.random.key_data(key)),
        )
        types = abstract(context)
        pairs = zip(types.device, fields.types, strict=True)
        types = types._replace(device=[a.update(weak_type=b.weak_type) for a, b in pairs])
        task = cls(fields, skeleton, state_skeleton, types, placement, numerics)
        return task, context, TrainState.of_model(leaves[: len(changing)], state_leaves)

    @property
    def experiment(self) -> Experiment:
        return self.fields.experiment

    @property
    def is_stateful(self) -> bool:
        return bool(self.layer_state.holes)

    @functools.cached_property
    def has_stateful_layers(self) -> bool:
        """Whether the state holds an `eqx.nn.State`, which the loss must then hand on."""
        numbered = self.layer_state.fill(range(len(self.layer_state.holes)))
        return any(map(is_layer_state, jax.tree.leaves(numbered, is_leaf=is_layer_state)))

    @functools.cached_property
    def average(self) -> MovingAverage:
        return MovingAverage.of(self.model, self.layer_state)

    def with_device_values(self, context: Context, values: Mapping[str, np.ndarray]) -> Context:
        """The context with these values in its Device fields."""
        device = list(context.device)
        for name, value in values.items():
            i = self.fields.positions[name]
            device[i] = self.placement.put_like(value, device[i])
        return context._replace(device=device)

    def for_hooks(self, tree: PyTree) -> PyTree:
        """Under autocast everything starts in float32, so no layer meets mixed dtypes."""
        if self.numerics.autocasts:
            return jax.tree.map(widened, tree)
        return tree

    def around_hooks(
        self, function: Callable[..., PyTree], *, portable: bool = False
    ) -> jax.stages.Wrapped:
        """A function of arrays that calls hooks: traced once per shape, on the current code.

        A `portable` one is not tuned to this machine.
        """
        if is_eager():
            return jax.jit(as_hook(function))
        if self.numerics.autocasts:
            function = rewritten(function, in_bfloat16)
        if self.placement.platform == "cpu" and self.numerics.cpu_rewrites and not portable:
            function = rewritten(function, for_cpu)
        return jax.jit(afresh(function))


def split_arrays(tree: PyTree) -> tuple[Skeleton, list[Any]]:
    """The skeleton of a tree, and its arrays or the types that stand for them."""
    holes = [i for i, leaf in enumerate(leaves_of(tree)) if is_array_or_type(leaf)]
    return Skeleton.of(tree, holes)
