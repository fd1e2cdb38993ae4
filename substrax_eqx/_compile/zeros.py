"""Finding the gradients that are zero by construction, from the traced program alone.

Differentiation writes a constant zero for a leaf that is unused or behind `stop_gradient`. This
follows such constants through the program. A gradient that is a product with zero, as under a loss
weight of 0 or behind a dead ReLU, merely happens to be zero, and is not found.
"""

import enum
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .control_flow import Atom, Loop, called_program, loop_of, opened, type_of

# The result is zero if all floating-point operands are. The others are indices and predicates.
_KEEP_ZERO = frozenset(
    {
        *("add", "add_any", "sub", "neg", "conj", "real", "imag", "complex", "reduce_sum"),
        *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad", "concatenate"),
        *("slice", "split", "stack", "unstack", "dynamic_slice", "dynamic_update_slice"),
        *("gather", "scatter", "scatter-add", "select_n", "convert_element_type", "copy"),
        *("name", "stop_gradient", "sharding_constraint", "reduce_precision", "device_put"),
        *("select_if_vmap", "nonbatchable", "maybe_set"),  # Equinox's, in its checkpointed loops.
    }
)
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})


class _Zero(enum.IntEnum):
    """What is known of a value. Where two paths meet, the lesser holds."""

    UNKNOWN = 0
    CONSTANT = 1
    # A loop's derivative spells out the zeros that it would leave out elsewhere, and multiplies
    # with them. So a zero that enters a loop's carry or slices also survives products.
    IN_LOOP = 2


class ZeroAnalysis:
    """Which results of a program, and which values that it names, are zero by construction.

    Args:
        program: What to read.
        through_products: Whether a product with such a zero counts too, for a program that scales
            its gradients after it has taken them.

    Attributes:
        results: A flag for each result.
        names: The names, given by `jax.ad_checkpoint.checkpoint_name`, of values that are zero.
    """

    def __init__(
        self, program: core.Jaxpr | core.ClosedJaxpr, through_products: bool = False
    ) -> None:
        self._literal = _Zero.IN_LOOP if through_products else _Zero.CONSTANT
        self._seen: dict[tuple[int, tuple[_Zero, ...]], list[_Zero]] = {}
        self._named: dict[int, tuple[str, _Zero]] = {}
        jaxpr = opened(program)
        facts = self._of_program(jaxpr, [_Zero.UNKNOWN] * len(jaxpr.invars))
        self.results = [fact != _Zero.UNKNOWN for fact in facts]
        self.names = {name for name, fact in self._named.values() if fact != _Zero.UNKNOWN}

    def _of_program(self, jaxpr: core.Jaxpr, arguments: Sequence[_Zero]) -> list[_Zero]:
        key = (id(jaxpr), tuple(arguments))
        if key in self._seen:
            return self._seen[key]
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def fact_of(atom: Atom) -> _Zero:
            if isinstance(atom, core.Var):
                return known.get(atom, _Zero.UNKNOWN)
            if _is_float(atom) and not type_of(atom).ndim and not np.any(atom.val):
                return self._literal
            return _Zero.UNKNOWN

        for equation in jaxpr.eqns:
            facts = self._of_equation(equation, [fact_of(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, facts, strict=True))
        self._seen[key] = [fact_of(atom) for atom in jaxpr.outvars]
        return self._seen[key]

    def _of_equation(self, equation: core.JaxprEqn, operands: list[_Zero]) -> list[_Zero]:
        if (called := called_program(equation)) is not None:
            return self._of_program(called, operands)
        if (loop := loop_of(equation)) is not None:
            return self._of_loop(loop, operands[len(operands) - len(loop.operands) :])
        if equation.primitive.name == "cond":
            branches = equation.params["branches"]
            results = [self._of_program(opened(branch), operands[1:]) for branch in branches]
            return [min(facts) for facts in zip(*results, strict=True)]
        if equation.primitive.name == "optimization_barrier":
            return operands
        if equation.primitive.name == "name":
            # A loop is read again until nothing changes, and its last reading is the true one.
            self._named[id(equation)] = (equation.params["name"], operands[0])
        return [_of_arithmetic(equation, operands)] * len(equation.outvars)

    def _of_loop(self, loop: Loop, operands: list[_Zero]) -> list[_Zero]:
        def in_loop(fact: _Zero) -> _Zero:
            return _Zero.IN_LOOP if fact else _Zero.UNKNOWN

        arguments = [*operands[: loop.constants], *map(in_loop, operands[loop.constants :])]
        while True:
            results = self._of_program(loop.body, arguments)
            before = arguments[loop.carry]
            carry = [min(a, in_loop(b)) for a, b in zip(before, results, strict=False)]
            if carry == before:
                return [*carry, *results[loop.carried :]]
            arguments[loop.carry] = carry


def _of_arithmetic(equation: core.JaxprEqn, operands: list[_Zero]) -> _Zero:
    name = equation.primitive.name
    if name in _PRODUCTS and _Zero.IN_LOOP in operands:
        return _Zero.IN_LOOP
    if name == "div" and operands[0] == _Zero.IN_LOOP:
        return _Zero.IN_LOOP
    floats = [fact for fact, atom in zip(operands, equation.invars, strict=True) if _is_float(atom)]
    if name in _KEEP_ZERO and floats and all(floats):
        return max(floats)
    return _Zero.UNKNOWN


def _is_float(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
