"""Replacing single operations of a traced function: for autocast, and for speed on CPU.

A rewrite comes after differentiation and keeps each operation's types, so it reaches through
`scan`, `remat` and custom derivatives, and changes nothing around them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from ..optim._optimizer import UPDATE_SCOPE

Rewrite: TypeAlias = Callable[[core.JaxprEqn], Callable[..., Array] | None]
"""From an operation to the function that replaces it, or to `None`."""

_CONVOLUTION = "conv_general_dilated"
_PRODUCTS = ("dot_general", _CONVOLUTION, "ragged_dot_general")
# A hand-written kernel has chosen its types, and a solver would not converge in bfloat16.
_LEFT_ALONE = ("pallas_call", "custom_linear_solve")
_FEW_TERMS = 4


def rewritten(function: Callable[..., Any], rewrite: Rewrite) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        # Under `jit` the whole function is one operation, so evaluating it again costs nothing.
        program, outputs = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_applied(program, rewrite, {}))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return wrapper


def _applied(value: Any, rewrite: Rewrite, done: dict[int, Any]) -> Any:
    """A program that is called from many places is rewritten, and later lowered, only once."""
    if type(value) is tuple:
        return tuple(_applied(item, rewrite, done) for item in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    if id(value) not in done:
        if isinstance(value, core.Jaxpr):
            done[id(value)] = value.replace(eqns=[_replaced(e, rewrite, done) for e in value.eqns])
        else:
            done[id(value)] = value.replace(jaxpr=_applied(value.jaxpr, rewrite, done))
    return done[id(value)]


def _replaced(equation: core.JaxprEqn, rewrite: Rewrite, done: dict[int, Any]) -> core.JaxprEqn:
    if (replacement := rewrite(equation)) is not None:
        types = _types(equation.invars)
        # Inside `shard_map` the current mesh is another one, which the operands' types carry.
        meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
        with jax.sharding.use_abstract_mesh(next(meshes, jax.sharding.get_abstract_mesh())):
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*types).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    # In manual mode the optimizer is inside the step. It stays as it is, in float32.
    has_programs = any(True for _ in core.jaxprs_in_params(equation.params))
    if not has_programs or equation.primitive.name in _LEFT_ALONE or _is_optimizer(equation):
        return equation
    return equation.replace(
        params={k: _applied(v, rewrite, done) for k, v in equation.params.items()}
    )


def _is_optimizer(equation: core.JaxprEqn) -> bool:
    return UPDATE_SCOPE in str(equation.source_info.name_stack)


def _types(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def in_bfloat16(equation: core.JaxprEqn) -> Callable[..., Array] | None:
    """Autocast: every matmul and convolution of real floats, unless it asks to be exact."""
    if equation.primitive.name not in _PRODUCTS or _is_optimizer(equation) or _opts_out(equation):
        return None
    if not all(jnp.issubdtype(t.dtype, jnp.floating) for t in _types(equation.invars[:2])):
        return None
    params = equation.params | {"precision": None, "preferred_element_type": None}

    def product(left: Array, right: Array, *rest: Array) -> Array:
        operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        result = equation.primitive.bind(*operands, *rest, **params)
        return result.astype(_types(equation.outvars)[0].dtype)

    return product


def _opts_out(equation: core.JaxprEqn) -> bool:
    """As JAX's own linear algebra does. A process-wide default is no such request."""
    is_default = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    return equation.params["precision"] == (lax.Precision.HIGHEST,) * 2 and not is_default


def for_cpu(equation: core.JaxprEqn) -> Callable[..., Array] | None:
    if equation.primitive.name == _CONVOLUTION:
        return functools.partial(_channels_last, equation)
    if equation.primitive.name == "dot_general" and _may_be_rearranged(equation):
        (contracted, _), (batched, _) = equation.params["dimension_numbers"]
        left, right = _types(equation.invars)
        if not batched and len(contracted) > 1:
            return functools.partial(_summed_over_rows, equation)
        if not batched and len(contracted) == 1 and left.ndim == 2 < right.ndim:
            return functools.partial(_features_last, equation)
    if equation.primitive.name == "reduce_sum":
        (operand,), axes = _types(equation.invars), tuple(equation.params["axes"])
        terms = math.prod(operand.shape[axis] for axis in axes)
        if 0 < terms <= _FEW_TERMS and operand.size > terms and operand.dtype.itemsize >= 4:
            return functools.partial(_added_one_by_one, axes)
    return None


def _may_be_rearranged(product: core.JaxprEqn) -> bool:
    """Unless it names a sharding for its result, or a precision for one of its operands."""
    is_even = product.params["precision"] in (None, *((p, p) for p in lax.Precision))
    return is_even and product.params["out_sharding"] is None


def _channels_last(equation: core.JaxprEqn, images: Array, kernel: Array) -> Array:
    """XLA's fast kernels need this layout. It transposes to it by itself only outside loops."""
    (batch, feature, *space), (out, into, *window), result = equation.params["dimension_numbers"]
    last = images.ndim - 1
    layout = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    convolved = equation.primitive.bind(
        images.transpose(batch, *space, feature),
        kernel.transpose(*window, into, out),
        **equation.params | {"dimension_numbers": numbers},
    )
    return jnp.moveaxis(convolved, layout, result)


def _features_last(equation: core.JaxprEqn, weight: Array, inputs: Array) -> Array:
    """`weight @ x` under two `vmap`s puts the features first, and then transposes them back."""
    product = _product(equation, inputs, weight, equation.params["dimension_numbers"][0][::-1])
    return jnp.moveaxis(product, -1, 0)


def _summed_over_rows(equation: core.JaxprEqn, left: Array, right: Array) -> Array:
    """Such a weight's gradient. XLA copies an operand to transpose it, unless it is a matrix."""

    def rows(array: Array, axes: Sequence[int]) -> Array:
        leading, count = jnp.moveaxis(array, axes, range(len(axes))), len(axes)
        return leading.reshape(math.prod(leading.shape[:count]), math.prod(leading.shape[count:]))

    left, right = map(rows, (left, right), equation.params["dimension_numbers"][0])
    return _product(equation, left, right, ((0,), (0,))).reshape(_types(equation.outvars)[0].shape)


def _product(equation: core.JaxprEqn, left: Array, right: Array, contracted: Any) -> Array:
    params = equation.params | {"dimension_numbers": (contracted, ((), ()))}
    return equation.primitive.bind(left, right, **params)


def _added_one_by_one(axes: tuple[int, ...], operand: Array) -> Array:
    """Higher derivatives are full of such sums. XLA fuses additions, but calls a library to sum."""
    leading = jnp.moveaxis(operand, axes, range(len(axes)))
    terms = (leading[index] for index in np.ndindex(leading.shape[: len(axes)]))
    return functools.reduce(operator.add, terms)
