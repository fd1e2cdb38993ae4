"""How each result of a traced step descends from the argument that it replaces."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend import core

from .control_flow import Atom, called_program, loop_of, opened, type_of

PARTIAL_WRITES = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul"}
    | {"scatter-min", "scatter-max"}
)
_COPIES = frozenset({"copy", "name", "stop_gradient", "sharding_constraint"})
# An entry that is not finite in an operand is not finite in the result.
_SPREADING = frozenset({"add", "add_any", "sub", "mul", "neg", "conj", "convert_element_type"})


class Change(enum.Enum):
    """What a step does to one array."""

    NONE = enum.auto()
    PARTIAL = enum.auto()  # It overwrites some entries, as in a replay buffer.
    ADDITIVE = enum.auto()  # It scales and adds, so a NaN or an infinity would stay for good.
    OTHER = enum.auto()


class Link(NamedTuple):
    """An operation that passes an array on, from one of its operands to one of its results."""

    equation: core.JaxprEqn
    operand: int
    result: int
    writes: bool


class Chain(NamedTuple):
    """The operations, in order, through which an argument becomes a result with few changes."""

    argument: int
    links: list[Link]

    @property
    def writes(self) -> bool:
        return any(link.writes for link in self.links)


class Lineage:
    """Traces results back to arguments. It remembers the programs that it has read."""

    def __init__(self) -> None:
        self._makers: dict[core.Jaxpr, dict[core.Var, tuple[core.JaxprEqn, int]]] = {}
        self._arguments: dict[core.Jaxpr, dict[core.Var, int]] = {}
        self._spread: dict[core.Jaxpr, list[frozenset[int]]] = {}

    def change(self, jaxpr: core.Jaxpr, index: int) -> Change:
        """How result `index` differs from argument `index`."""
        chain = self.chain(jaxpr, index)
        if chain is not None and chain.argument == index:
            return Change.PARTIAL if chain.writes else Change.NONE
        if index in self._spreading_arguments(jaxpr)[index]:
            return Change.ADDITIVE
        return Change.OTHER

    def chain(self, jaxpr: core.Jaxpr, result: int) -> Chain | None:
        """`None` unless that result is an argument, with at most some entries overwritten."""
        if jaxpr not in self._makers:
            self._arguments[jaxpr] = {variable: i for i, variable in enumerate(jaxpr.invars)}
            self._makers[jaxpr] = {
                variable: (equation, i)
                for equation in jaxpr.eqns
                for i, variable in enumerate(equation.outvars)
            }
        links: list[Link] = []
        atom = jaxpr.outvars[result]
        while isinstance(atom, core.Var) and atom in self._makers[jaxpr]:
            link = self._link(*self._makers[jaxpr][atom])
            if link is None:
                return None
            links.insert(0, link)
            atom = link.equation.invars[link.operand]
        if isinstance(atom, core.Var) and atom in self._arguments[jaxpr]:
            return Chain(self._arguments[jaxpr][atom], links)
        return None

    def _link(self, equation: core.JaxprEqn, result: int) -> Link | None:
        name = equation.primitive.name
        if name in PARTIAL_WRITES:
            return Link(equation, 0, result, writes=True)
        if name in _COPIES or (name == "convert_element_type" and _keeps_dtype(equation)):
            return Link(equation, 0, result, writes=False)
        if (called := called_program(equation)) is not None:
            return self._link_through(equation, [called], result, first_operand=0)
        if name == "cond":
            branches = [opened(branch) for branch in equation.params["branches"]]
            return self._link_through(equation, branches, result, first_operand=1)
        loop = loop_of(equation)
        if name == "scan" and loop is not None and result < loop.carried:
            link = self._link_through(equation, [loop.body], result, first_operand=0)
            if link is not None and link.operand == loop.constants + result:
                return link
        return None

    def _link_through(
        self,
        equation: core.JaxprEqn,
        programs: Sequence[core.Jaxpr],
        result: int,
        first_operand: int,
    ) -> Link | None:
        """All of the operation's inner programs must take the result from one operand."""
        chains = [chain for p in programs if (chain := self.chain(p, result)) is not None]
        if len(chains) < len(programs) or len({chain.argument for chain in chains}) > 1:
            return None
        writes = any(chain.writes for chain in chains)
        return Link(equation, first_operand + chains[0].argument, result, writes)

    def _spreading_arguments(self, jaxpr: core.Jaxpr) -> list[frozenset[int]]:
        """For each result, the arguments whose non-finite entries it is sure to have too."""
        if jaxpr in self._spread:
            return self._spread[jaxpr]
        sources = {variable: frozenset([i]) for i, variable in enumerate(jaxpr.invars)}

        def sources_of(atom: Atom) -> frozenset[int]:
            if isinstance(atom, core.Literal):
                return frozenset()
            return sources.get(atom, frozenset())

        for equation in jaxpr.eqns:
            operands = [sources_of(atom) for atom in equation.invars]
            if (called := called_program(equation)) is not None:
                inner = self._spreading_arguments(called)
                for variable, indices in zip(equation.outvars, inner, strict=True):
                    sources[variable] = frozenset().union(*(operands[i] for i in indices))
            elif equation.primitive.name in _SPREADING | _COPIES:
                (variable,) = equation.outvars
                if jnp.issubdtype(type_of(variable).dtype, jnp.inexact):
                    sources[variable] = frozenset().union(*operands)
        self._spread[jaxpr] = [sources_of(atom) for atom in jaxpr.outvars]
        return self._spread[jaxpr]


def _keeps_dtype(conversion: core.JaxprEqn) -> bool:
    return type_of(conversion.invars[0]).dtype == type_of(conversion.outvars[0]).dtype
