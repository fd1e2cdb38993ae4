"""Tracing a function, looking inside the trace, and running it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval
from jaxtyping import Array, PyTree


def traced_as_one_call(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...]
) -> tuple[core.ClosedJaxpr, PyTree]:
    """The trace and its results' types. It is a single `jit`, so evaluating it costs nothing."""

    def unseen(*given: PyTree) -> PyTree:  # A new function, of which JAX holds no trace.
        return function(*given)

    return jax.make_jaxpr(jax.jit(unseen), return_shape=True)(*arguments)


def evaluated(traced: core.ClosedJaxpr, arguments: tuple[PyTree, ...], like: PyTree) -> PyTree:
    """The results of a trace on these arguments, in the structure of `like`."""
    results = core.jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(like), results)


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, also those inside `jit`, `scan`, `cond` and the like."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def calls_host(equations: Iterable[core.JaxprEqn]) -> bool:
    """Whether any of these operations calls back into Python."""
    return any("callback" in e.params or e.primitive.name == "debug_print" for e in equations)


def used_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """For each argument, whether a result or an effect depends on it."""
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return used


def constants(traced: core.ClosedJaxpr) -> list[object]:
    """The values that the function read from outside its arguments, at any depth. Each once."""
    found: list[object] = [*traced.consts, *_literals(traced.jaxpr.outvars)]
    for equation in equations(traced.jaxpr):
        found += _literals(equation.invars)
        for inner in core.jaxprs_in_params(equation.params):
            found += _literals(inner.outvars)
        for parameter in equation.params.values():
            found += _closed_over(parameter)
    return list({id(value): value for value in found}.values())


def _literals(variables: Iterable[object]) -> list[object]:
    return [variable.val for variable in variables if isinstance(variable, core.Literal)]


def _closed_over(parameter: object) -> list[object]:
    if type(parameter) is tuple:  # The branches of a `cond`.
        return [value for branch in parameter for value in _closed_over(branch)]
    if isinstance(parameter, core.ClosedJaxpr):
        return list(parameter.consts)
    return []


def constant_results(traced: core.ClosedJaxpr, indices: Sequence[int]) -> dict[int, Array]:
    """The values of these results, which must not depend on any argument. No other is computed."""
    wanted = [i in set(indices) for i in range(len(traced.out_avals))]
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, wanted)
    values = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, traced.consts))()
    return dict(zip(sorted(set(indices)), map(jnp.asarray, values), strict=True))
