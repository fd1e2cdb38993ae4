"""Reading the operations of a traced program that hold programs of their own."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.core
from jax.extend import core

Atom: TypeAlias = core.Var | core.Literal

# Each of these runs one inner program once, on its own arguments.
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")


def opened(program: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr:
    """The program without the values of its constants."""
    if isinstance(program, core.Jaxpr):
        return program
    return program.jaxpr


def type_of(atom: Atom) -> jax.core.ShapedArray:
    return atom.aval  # pyright: ignore[reportReturnType]


def called_program(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """The program that a plain call runs. `None` for any other operation."""
    if equation.primitive.name not in _CALLS:
        return None
    return opened(equation.params.get("jaxpr") or equation.params["call_jaxpr"])


class Loop(NamedTuple):
    """The body of a `scan` or `while`, which takes constants, the carry, then slices of arrays."""

    body: core.Jaxpr
    operands: Sequence[Atom]  # One for each argument of the body.
    constants: int
    carried: int

    @property
    def carry(self) -> slice:
        """Where the carry is among the operands."""
        return slice(self.constants, self.constants + self.carried)


def loop_of(equation: core.JaxprEqn) -> Loop | None:
    """`None` unless this operation is a loop."""
    params = equation.params
    if equation.primitive.name == "while":
        operands = equation.invars[params["cond_nconsts"] :]
        body = opened(params["body_jaxpr"])
        return Loop(body, operands, params["body_nconsts"], len(equation.outvars))
    if equation.primitive.name != "scan":
        return None
    body = opened(params["jaxpr"])
    if len(body.invars) != len(equation.invars) or len(body.outvars) != len(equation.outvars):
        return None
    # Versions of JAX state these counts differently. What is not sliced or stacked keeps its rank.
    carried = _count_same_rank(equation.outvars, body.outvars)
    constants = _count_same_rank(equation.invars, body.invars) - carried
    return Loop(body, equation.invars, constants, carried)


def _count_same_rank(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    pairs = zip(outer, inner, strict=True)
    return sum(type_of(a).ndim == type_of(b).ndim for a, b in pairs)
