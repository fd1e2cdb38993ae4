"""Autocast: every matmul and convolution of a traced function, in bfloat16.

The rewrite comes after differentiation and keeps each operation's types, so it reaches through
`scan`, `remat` and custom derivatives, and changes nothing around them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ..optim._optimizer import UPDATE_SCOPE

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_bfloat16(*arguments: Any) -> Any:
        program, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return in_bfloat16


def _rewritten(value: Any) -> Any:
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=list(map(_rewritten_equation, value.eqns)))
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def _rewritten_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    if UPDATE_SCOPE in str(equation.source_info.name_stack):
        return equation  # In manual mode the optimizer is inside the step, and stays in float32.
    types: list[Any] = [variable.aval for variable in equation.invars]
    is_product = equation.primitive.name in _PRODUCTS
    if not (is_product and all(jnp.issubdtype(t.dtype, jnp.floating) for t in types[:2])):
        return equation.replace(params={k: _rewritten(v) for k, v in equation.params.items()})
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_product, equation)))(*types).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _product(equation: core.JaxprEqn, left: Any, right: Any, *rest: Any) -> Any:
    params = equation.params | {"precision": None, "preferred_element_type": None}
    operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    result: Any = equation.outvars[0].aval
    return equation.primitive.bind(*operands, *rest, **params).astype(result.dtype)
