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

from ..optim._description import UPDATE_SCOPE
from .jaxprs import evaluated, traced_as_one_call

Replacement: TypeAlias = Callable[..., Array]
"""Takes an operation's operands, and gives its result in the same shape and dtype."""

Rewrite: TypeAlias = Callable[[core.JaxprEqn], Replacement | None]
"""From an operation to the function that replaces it, or to `None` to leave it alone."""

_CONVOLUTION = "conv_general_dilated"
_PRODUCTS = ("dot_general", _CONVOLUTION, "ragged_dot_general")
# A hand-written kernel has chosen its types, and a solver would not converge in bfloat16.
_LEFT_ALONE = ("pallas_call", "custom_linear_solve")
_FEW_TERMS = 4  # A sum of up to this many is written out as additions.
_FLOAT32_BYTES = 4


def rewritten(function: Callable[..., Any], rewrite: Rewrite) -> Callable[..., Any]:
    """A function of arrays, with `rewrite` applied to each of its operations at any depth."""

    def wrapper(*arguments: Any) -> Any:
        traced, outputs = traced_as_one_call(function, arguments)
        return evaluated(_applied(traced, rewrite, {}), arguments, outputs)

    return wrapper


def _applied(value: Any, rewrite: Rewrite, done: dict[int, Any]) -> Any:
    """An operation's parameter, rewritten if it is a program or a tuple of them.

    `done` holds the results by `id`, so that a program which is called from many places is
    rewritten, and later lowered, only once.
    """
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
    """The operation's replacement, or the operation with the programs inside it rewritten."""
    replacement = rewrite(equation)
    if replacement is not None:
        return _as_call_of(replacement, equation)
    has_programs = any(True for _ in core.jaxprs_in_params(equation.params))
    # In manual mode the optimizer is inside the step. It stays as it is, in float32.
    if not has_programs or equation.primitive.name in _LEFT_ALONE or _is_optimizer(equation):
        return equation
    params = {name: _applied(value, rewrite, done) for name, value in equation.params.items()}
    return equation.replace(params=params)


def _as_call_of(replacement: Replacement, equation: core.JaxprEqn) -> core.JaxprEqn:
    """One `jit` operation, with the operands and the result of `equation`."""
    types = _types(equation.invars)
    # Inside `shard_map` the current mesh is another one, which the operands' types carry.
    meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
    with jax.sharding.use_abstract_mesh(next(meshes, jax.sharding.get_abstract_mesh())):
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*types).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _is_optimizer(equation: core.JaxprEqn) -> bool:
    return UPDATE_SCOPE in str(equation.source_info.name_stack)


def _types(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def in_bfloat16(equation: core.JaxprEqn) -> Replacement | None:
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


def for_cpu(equation: core.JaxprEqn) -> Replacement | None:
    """The same arithmetic, in the forms that XLA's CPU backend runs fastest."""
    if equation.primitive.name == _CONVOLUTION:
        return functools.partial(_channels_last, equation)
    if equation.primitive.name == "dot_general":
        return _faster_matmul(equation)
    if equation.primitive.name == "reduce_sum":
        return _faster_sum(equation)
    return None


def _faster_matmul(equation: core.JaxprEqn) -> Replacement | None:
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    if batched or not _may_be_rearranged(equation):
        return None
    if len(contracted) > 1:
        return functools.partial(_summed_over_rows, equation)
    left, right = _types(equation.invars)
    if len(contracted) == 1 and left.ndim == 2 and right.ndim > 2:
        return functools.partial(_features_last, equation)
    return None


def _faster_sum(equation: core.JaxprEqn) -> Replacement | None:
    (operand,) = _types(equation.invars)
    axes = tuple(equation.params["axes"])
    terms = math.prod(operand.shape[axis] for axis in axes)
    has_several_results = operand.size > terms
    is_wide = operand.dtype.itemsize >= _FLOAT32_BYTES  # Else each addition would lose bits.
    if 0 < terms <= _FEW_TERMS and has_several_results and is_wide:
        return functools.partial(_added_one_by_one, axes)
    return None


def _may_be_rearranged(product: core.JaxprEqn) -> bool:
    """Unless it names a sharding for its result, or a precision for only one of its operands."""
    alike_for_both = [None, *((precision, precision) for precision in lax.Precision)]
    return product.params["precision"] in alike_for_both and product.params["out_sharding"] is None


def _channels_last(equation: core.JaxprEqn, images: Array, kernel: Array) -> Array:
    """XLA's fast kernels need this layout. It transposes to it by itself only outside loops."""
    given = equation.params["dimension_numbers"]
    batch, feature, *space = given.lhs_spec
    outputs, inputs, *window = given.rhs_spec
    last = images.ndim - 1
    image_layout = (0, last, *range(1, last))  # Where the batch, the features and space are.
    kernel_layout = (last, last - 1, *range(last - 1))  # The outputs, the inputs and the window.
    wanted = lax.ConvDimensionNumbers(image_layout, kernel_layout, image_layout)
    convolved = equation.primitive.bind(
        images.transpose(batch, *space, feature),
        kernel.transpose(*window, inputs, outputs),
        **equation.params | {"dimension_numbers": wanted},
    )
    return jnp.moveaxis(convolved, image_layout, given.out_spec)


def _features_last(equation: core.JaxprEqn, weight: Array, inputs: Array) -> Array:
    """`weight @ x` under two `vmap`s puts the features first, and then transposes them back."""
    (weight_axes, input_axes), _ = equation.params["dimension_numbers"]
    product = _matmul_like(equation, inputs, weight, (input_axes, weight_axes))
    return jnp.moveaxis(product, -1, 0)


def _summed_over_rows(equation: core.JaxprEqn, left: Array, right: Array) -> Array:
    """The gradient of a weight under two `vmap`s, as a product of two matrices.

    XLA copies an operand to transpose it, unless it is a matrix.
    """
    (left_axes, right_axes), _ = equation.params["dimension_numbers"]
    left_rows = _as_rows(left, left_axes)
    right_rows = _as_rows(right, right_axes)
    product = _matmul_like(equation, left_rows, right_rows, ((0,), (0,)))
    (result,) = _types(equation.outvars)
    return product.reshape(result.shape)


def _as_rows(array: Array, axes: Sequence[int]) -> Array:
    """A matrix with a row for each index into `axes`."""
    count = len(axes)
    leading = jnp.moveaxis(array, axes, range(count))
    return leading.reshape(math.prod(leading.shape[:count]), math.prod(leading.shape[count:]))


def _matmul_like(
    equation: core.JaxprEqn,
    left: Array,
    right: Array,
    contracted: tuple[Sequence[int], Sequence[int]],
) -> Array:
    """A matmul over other axes, with the precision and the result's dtype of `equation`."""
    no_batch_axes = ((), ())
    params = equation.params | {"dimension_numbers": (contracted, no_batch_axes)}
    return equation.primitive.bind(left, right, **params)


def _added_one_by_one(axes: tuple[int, ...], operand: Array) -> Array:
    """Higher derivatives are full of such sums. XLA fuses additions, but calls a library to sum."""
    leading = jnp.moveaxis(operand, axes, range(len(axes)))
    terms = (leading[index] for index in np.ndindex(leading.shape[: len(axes)]))
    return functools.reduce(operator.add, terms)
