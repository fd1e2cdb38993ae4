"""XLA options, chosen from the program alone so that runs stay reproducible."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

# Below these, handing work to another thread costs more than the work.
_SMALL_PRODUCT_FLOPS = 1_100_000
_SMALL_PROGRAM_BYTES = 32 << 20


class Arithmetic(NamedTuple):
    """How much work a program is. The body of a loop counts once."""

    flops: int  # In matmuls and convolutions.
    result_bytes: int  # Of all operations together.


def arithmetic(equations: Sequence[core.JaxprEqn]) -> Arithmetic:
    return Arithmetic(sum(map(_flops, equations)), sum(map(_result_bytes, equations)))


def default_options(equations: Sequence[core.JaxprEqn], platform: str) -> dict[str, Any]:
    """The options for a program of these operations, without any that `XLA_FLAGS` sets."""
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 2  # Faster than 3, to compile and to run.
    if _is_faster_on_one_thread(equations):
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    users_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in users_flags}


def _is_faster_on_one_thread(equations: Sequence[core.JaxprEqn]) -> bool:
    if any(_flops(equation) > _SMALL_PRODUCT_FLOPS for equation in equations):
        return False
    return arithmetic(equations).result_bytes <= _SMALL_PROGRAM_BYTES


def _flops(equation: core.JaxprEqn) -> int:
    """A multiplication and an addition for each term of each entry of a product's result."""
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    left, right, result = types
    dimensions = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = dimensions
        terms = math.prod(left.shape[axis] for axis in contracted)
    else:
        output_channels = right.shape[dimensions.rhs_spec[0]]
        terms = right.size // max(output_channels, 1)
    return 2 * result.size * terms


def _result_bytes(equation: core.JaxprEqn) -> int:
    types: list[Any] = [variable.aval for variable in equation.outvars]
    return sum(t.size * t.dtype.itemsize for t in types if hasattr(t, "dtype"))
