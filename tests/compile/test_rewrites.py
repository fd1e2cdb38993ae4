"""The rewrites for CPU, against the same functions left alone."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import substrax_eqx as sx
from substrax_eqx._compile.jaxprs import equations
from substrax_eqx._compile.rewrites import for_cpu, rewritten
from tests.common import Regression, batches


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_gradients(function):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(jnp.cos(result))

    return both


def operations(name, function, *arguments):
    found = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return [equation for equation in found if equation.primitive.name == name]


def assert_unchanged(function, *arguments):
    results = [jax.jit(f)(*arguments) for f in (rewritten(function, for_cpu), function)]
    chex.assert_trees_all_equal_shapes_and_dtypes(*results)
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-4)


def assert_channels_last(function, *arguments):
    assert_unchanged(function, *arguments)
    found = operations("conv_general_dilated", rewritten(function, for_cpu), *arguments)
    assert len(found) == 3
    for equation in found:
        images, _, result = equation.params["dimension_numbers"]
        assert images[1] == result[1] == len(images) - 1


def test_the_rewrites_can_be_turned_off():
    for is_on in (True, False):
        task = sx.setup(Regression(), batches(), cpu_rewrites=is_on)._plan.task
        hooks = task.around_hooks(lambda x: x.sum(0))
        assert len(operations("reduce_sum", hooks, normal(2, 3))) == (not is_on)


def conv(strides, padding="SAME", **options):
    return functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )


CONVOLUTIONS = {
    "rank 1": (conv((1,)), (2, 3, 7), (4, 3, 2)),
    "rank 2, strided": (conv((2, 3), [(1, 0), (-1, 2)]), (2, 3, 7, 8), (4, 3, 3, 2)),
    "rank 3": (conv((1, 2, 1), "VALID"), (2, 3, 4, 5, 6), (4, 3, 2, 3, 1)),
    "dilated": (conv((1, 1), rhs_dilation=(2, 3)), (2, 3, 7, 8), (4, 3, 3, 2)),
    "grouped": (conv((1, 2), feature_group_count=2), (3, 4, 5, 6), (6, 2, 3, 2)),
    "batch groups": (conv((1,), batch_group_count=2), (4, 3, 5), (6, 3, 2)),
    "transposed": (conv((1, 1), [(2, 1), (1, 1)], lhs_dilation=(2, 3)), (2, 3, 4, 5), (4, 3, 3, 2)),
    "odd layout": (
        conv((2, 1), dimension_numbers=("WCNH", "HOWI", "CHWN")),
        (7, 3, 2, 6),
        (3, 4, 2, 3),
    ),
    "vmap over weights": (jax.vmap(conv((1, 2)), (None, 0)), (2, 3, 5, 6), (5, 4, 3, 3, 2)),
    "vmap over both": (jax.vmap(conv((2,))), (5, 2, 3, 7), (5, 4, 3, 2)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    function, images, kernel = CONVOLUTIONS[name]
    assert_channels_last(with_gradients(function), normal(*images), normal(*kernel))


def dot(left, right, **options):
    return functools.partial(
        lax.dot_general, dimension_numbers=((left, right), ((), ())), **options
    )


def tokenwise(function):
    return jax.vmap(jax.vmap(function, (None, 0)), (None, 0))


PRODUCTS = {
    "a layer on each token": (tokenwise(lambda w, x: w @ x), (5, 3), (2, 4, 3)),
    "the weight on the right": (tokenwise(lambda w, x: x @ w), (3, 5), (2, 4, 3)),
    "square": (tokenwise(lambda w, x: w @ x), (3, 3), (3, 3, 3)),
    "a middle axis": (dot((0,), (1,)), (3, 5), (2, 3, 4, 6)),
    "crossed axes": (dot((2, 0), (0, 2)), (3, 2, 3, 4), (3, 5, 3)),
    "to a scalar": (dot((0, 1), (1, 0)), (3, 4), (4, 3)),
    "no rows": (tokenwise(lambda w, x: w @ x), (5, 3), (2, 0, 3)),
    "no features": (tokenwise(lambda w, x: w @ x), (0, 3), (2, 4, 3)),
    "a narrower result": (dot((1,), (2,), preferred_element_type=jnp.float16), (5, 3), (2, 4, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    function, *shapes = PRODUCTS[name]
    function, arguments = with_gradients(function), [normal(*shape) for shape in shapes]
    assert_unchanged(function, *arguments)
    for equation in operations("dot_general", rewritten(function, for_cpu), *arguments):
        (contracted, _), _ = equation.params["dimension_numbers"]
        left, right = (variable.aval.ndim for variable in equation.invars)
        assert not contracted or (len(contracted) == 1 and not left == 2 < right)


def test_each_operand_keeps_its_precision_and_dtype():
    precision = lax.Precision.HIGHEST, lax.Precision.DEFAULT
    function = dot((1,), (2,), precision=precision, preferred_element_type=jnp.float32)
    arguments = normal(5, 3), normal(2, 4, 3).astype(jnp.bfloat16)
    assert_unchanged(function, *arguments)
    (equation,) = operations("dot_general", rewritten(function, for_cpu), *arguments)
    asked = zip(equation.invars, equation.params["precision"], strict=True)
    assert {v.aval.dtype.name: p for v, p in asked} == dict(
        zip(["float32", "bfloat16"], precision, strict=True)
    )


@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P(None, None, "data")])
def test_products_on_explicit_axes(spec):
    def layer(weight, tokens):
        return jnp.einsum("oi,bti->obt", weight, tokens, out_sharding=P() if spec[-1] else None)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))):
        weight, tokens = jax.device_put((normal(5, 8), normal(4, 12, 8)), (P(), spec))
        assert_unchanged(with_gradients(layer), weight, tokens)
        assert_unchanged(
            with_gradients(tokenwise(jnp.dot)), weight, jax.device_put(tokens, P("data"))
        )


def test_products_inside_shard_map():
    mesh, layer = Mesh(jax.devices(), "data"), tokenwise(lambda w, x: w @ x)
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    assert_unchanged(with_gradients(sharded), normal(5, 3), normal(8, 2, 3))


def test_convolutions_inside_shard_map():
    @jax.shard_map(mesh=Mesh(jax.devices(), "data"), in_specs=(P("data"), P()), out_specs=P("data"))
    def sharded(images, kernel):
        return conv((1, 2))(images, kernel).sum(1)

    assert_channels_last(with_gradients(sharded), normal(8, 3, 5, 6), normal(2, 3, 3, 2))


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "is_rewritten"),
    [
        ((5, 3), (1,), np.float32, True),
        ((2, 5, 2), (2, 0), np.float32, True),
        ((5, 1), (1,), np.float32, True),
        ((4, 3), (0,), np.int32, True),
        ((2, 3), (0,), np.complex64, True),
        ((3, 5), (1,), np.float32, False),
        ((3, 0), (1,), np.float32, False),
        ((3,), (0,), np.float32, False),
        ((5, 3), (1,), jnp.bfloat16, False),  # Each partial sum would be rounded.
    ],
)
def test_short_sums(shape, axes, dtype, is_rewritten):
    function, operand = functools.partial(lax.reduce_sum, axes=axes), 9 * normal(*shape)
    assert_unchanged(function, operand := operand.astype(dtype))
    assert is_rewritten != bool(operations("reduce_sum", rewritten(function, for_cpu), operand))


def test_a_laplacian_in_every_kind_of_control_flow():
    def function(weights, points):
        def laplacian(point):
            return jnp.diag(jax.hessian(lambda x: jnp.tanh(weights @ x).prod())(point)).sum()

        def body(total, chunk):
            values = jax.checkpoint(jax.vmap(laplacian))(chunk)
            return total + lax.cond(
                total > 0, jnp.sum, lambda v: v.reshape(3, 2).sum(1)[0], values
            ), None

        return lax.scan(body, 0.0, points)[0]

    assert_unchanged(with_gradients(function), normal(3, 2), normal(2, 6, 2))
