"""XLA options, chosen from the program alone so that runs stay reproducible."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core


def arithmetic(equations: Sequence[core.JaxprEqn]) -> tuple[int, int]:
    """The flops in matmuls and convolutions, and the bytes of all results. Loops count once."""
    return sum(map(_flops, equations)), sum(map(_bytes, equations))


def _flops(equation: core.JaxprEqn) -> int:
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.primitive.name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        return 2 * types[2].size * math.prod(types[0].shape[i] for i in contracted)
    if equation.primitive.name == "conv_general_dilated":
        features = types[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return 2 * types[2].size * types[1].size // max(features, 1)
    return 0


def _bytes(equation: core.JaxprEqn) -> int:
    types: list[Any] = [variable.aval for variable in equation.outvars]
    return sum(t.size * t.dtype.itemsize for t in types if hasattr(t, "dtype"))


def default_options(equations: Sequence[core.JaxprEqn], platform: str) -> dict[str, Any]:
    return {}
