"""Whether the members of a sweep are stacked, and how many at a time."""

import math

import jax

from ..._core.arrays import is_key, total_bytes
from ..._data.sources import ArraySource, device_bytes
from ..assembly.plan import Plan

# On CPU, stacking pays only where a step is mostly overhead, and the run outlasts the compile.
_MOST_FLOPS_ON_CPU = 1_000_000
_FEWEST_STEPS_ON_CPU = 200_000
_MOST_MEMBERS_ON_CPU = 32
_SHARE_OF_MEMORY = 4  # A stack, or the finished members, may take one part in this many.


def obstacle_to_stacking(plan: Plan) -> str | None:
    """Members cross the host as NumPy, and either share one stream or index resident data."""
    source = plan.data.source
    if plan.placement.replicated is not None:
        return "a mesh, or a model on a device of its own"
    if isinstance(source, ArraySource) and not source.first.resident:
        return "an ArrayLoader too large for the device, or a shuffled subclass of one"
    if any(map(is_key, jax.tree.leaves((plan.training.carry_types, plan.task.context_types)))):
        return "a PRNG key in the model, the optimizer or a Device field"
    if plan.training.rule.reuses_gradients:
        return "a line search"
    return None


def results_fit(plan: Plan, members: int) -> bool:
    """Whether the finished members can all stay on the device."""
    memory = device_bytes(plan.placement)
    state_bytes = total_bytes(plan.training.carry_types.state)
    return memory is None or members * state_bytes <= memory // _SHARE_OF_MEMORY


def stack_size(plan: Plan, members: int) -> int:
    """Chosen from the program, never from timing. Parts are equal, so all share one program."""
    flops, traffic = plan.training.for_block(plan.data.source.first).arithmetic
    memory = device_bytes(plan.placement)
    if memory is None:
        steps = members * plan.horizon.total * plan.horizon.accum
        pays = flops <= _MOST_FLOPS_ON_CPU and steps >= _FEWEST_STEPS_ON_CPU
        most = _MOST_MEMBERS_ON_CPU if pays or not plan.data.source.rewinds else 1
    else:
        held = total_bytes((plan.training.carry_types.state, plan.task.context_types))
        most = max(1, memory // _SHARE_OF_MEMORY // (traffic + held))
    parts = math.ceil(members / most)
    return math.ceil(members / parts)
