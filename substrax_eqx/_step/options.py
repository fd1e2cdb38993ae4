"""XLA options, chosen from the program alone so that runs stay reproducible."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

# Below these, handing work to another thread costs more than the work.
_SMALL_PRODUCT_FLOPS = 1_100_000
_SMALL_PROGRAM_BYTES = 32 << 20


def default_options(equations: Sequence[core.JaxprEqn], platform: str) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 2  # Faster than 3, to compile and to run.
    has_small_products = all(_flops(equation) <= _SMALL_PRODUCT_FLOPS for equation in equations)
    if has_small_products and arithmetic(equations)[1] <= _SMALL_PROGRAM_BYTES:
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {k: v for k, v in options.items() if k not in os.environ.get("XLA_FLAGS", "")}


def arithmetic(equations: Sequence[core.JaxprEqn]) -> tuple[int, int]:
    """The flops in matmuls and convolutions, and the bytes of all results. Loops count once."""
    return sum(map(_flops, equations)), sum(map(_bytes, equations))


def _flops(equation: core.JaxprEqn) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    (left, right, result), numbers = types, equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return 2 * result.size * math.prod(left.shape[i] for i in numbers[0][0])
    return 2 * result.size * right.size // max(right.shape[numbers.rhs_spec[0]], 1)


def _bytes(equation: core.JaxprEqn) -> int:
    types: list[Any] = [variable.aval for variable in equation.outvars]
    return sum(t.size * t.dtype.itemsize for t in types if hasattr(t, "dtype"))
