"""An experiment and a model, split into static parts and arrays. It is all that inference needs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .._arrays import Skeleton
from .._experiment.device_fields import DeviceFields
from .._experiment.experiment import Experiment
from .._placement import Placement
from ..optim._leaves import leaves_of, widened
from .average import MovingAverage
from .freshness import afresh
from .programs import abstract
from .rewrites import for_cpu, in_bfloat16, rewritten
from .state import Context, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    fields: DeviceFields
    model: Skeleton  # Its holes: the leaves that steps change, then the frozen ones.
    layer_state: Skeleton
    context: Context
    placement: Placement
    autocasts: bool
    compiler_options: Mapping[str, Any]
    cpu_rewrites: bool = True  # Whether operations are swapped for faster equals on CPU.

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        model: PyTree,
        layer_state: eqx.nn.State | None,
        changing: Sequence[int],
        key: Array,
        placement: Placement,
        autocasts: bool,
        compiler_options: Mapping[str, Any] | None,
    ) -> tuple["Task", TrainState]:
        """`changing` holds the positions of the model's leaves that steps change."""
        arrays = {i for i, leaf in enumerate(leaves_of(model)) if eqx.is_array(leaf)}
        skeleton, leaves = Skeleton.of(model, [*changing, *sorted(arrays - set(changing))])
        state_skeleton, state_leaves = Skeleton.of(layer_state)
        fields, device = DeviceFields.of(experiment)
        context = Context(
            leaves[len(changing) :],
            [placement.put_parameter(x) if x.ndim > 1 else placement.put(x) for x in device],
            placement.put(jax.random.key_data(key)),
        )
        task = cls(
            fields, skeleton, state_skeleton, context, placement, autocasts, compiler_options or {}
        )
        return task, TrainState(leaves[: len(changing)], state_leaves, [], [], [], [])

    @property
    def experiment(self) -> Experiment:
        return self.fields.experiment

    @property
    def is_stateful(self) -> bool:
        return bool(self.layer_state.holes)

    @property
    def context_types(self) -> Context:
        types = abstract(self.context)
        device = zip(types.device, self.fields.types, strict=True)
        return types._replace(device=[a.update(weak_type=b.weak_type) for a, b in device])

    def with_device_values(self, values: Mapping[str, Any]) -> Context:
        device = list(self.context.device)
        for name, value in values.items():
            i = self.fields.positions[name]
            device[i] = self.placement.put_like(value, device[i])
        return self.context._replace(device=device)

    @functools.cached_property
    def average(self) -> MovingAverage:
        return MovingAverage.of(self.model, self.layer_state)

    def for_hooks(self, tree: PyTree) -> PyTree:
        """Under autocast everything starts in float32, so no layer meets mixed dtypes."""
        return jax.tree.map(widened, tree) if self.autocasts else tree

    def around_hooks(self, function: Callable[..., Any], *, portable: bool = False) -> Any:
        """A function of arrays that calls hooks: traced once per shape, on the current code."""
        if self.autocasts:
            function = rewritten(function, in_bfloat16)
        if self.placement.platform == "cpu" and self.cpu_rewrites and not portable:
            function = rewritten(function, for_cpu)
        return jax.jit(afresh(function))
