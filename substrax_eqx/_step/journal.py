"""Checking and undoing a step's writes into a large array, at the cost of those writes alone.

A step that adds one row to a replay buffer must not pay for a pass over the buffer, nor for a copy
of it. So the traced step is rewritten to note, before each write, where it goes and what it covers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array, ArrayLike, Bool

from .._compile.control_flow import called_program, loop_of, opened, type_of
from .._compile.lineage import PARTIAL_WRITES, Lineage, Link
from .._core.arrays import is_key
from .finite import stays_finite


class _Region(NamedTuple):
    """The entries of an array that one write covered, and what they held before."""

    write: core.JaxprEqn
    indices: Sequence[Array]
    before: Array
    happened: Bool[ArrayLike, ""] = True  # False in a branch that was not taken.

    def read(self, array: Array) -> Array:
        return _read_in_branch(self.write, array, self.indices)[1]

    def overwritten(self, array: Array, values: Array) -> Array:
        if self.write.primitive.name == "dynamic_update_slice":
            return self.write.primitive.bind(array, values, *self.indices)
        params = self.write.params
        numbers = params["dimension_numbers"]
        return lax.scatter(array, self.indices[0], values, numbers, mode=params["mode"])


_Visit: TypeAlias = Callable[[Array, _Region], Array]


class _Fold(Protocol):
    """Passes a value through `visit` with each region in the notes, the last write first."""

    def __call__(self, visit: _Visit, value: Array, notes: Sequence[Array]) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Journal:
    """What one step wrote into one array."""

    _fold: _Fold
    _notes: Sequence[Array]

    def is_finite(self, array: Array) -> Bool[Array, ""]:
        """Whether the writes that led to `array` put no NaN or infinity into it."""

        def visit(is_finite: Array, region: _Region) -> Array:
            is_fine = stays_finite(region.read(array), region.before)
            return is_finite & jnp.where(region.happened, is_fine, True)

        return self._fold(visit, jnp.bool_(True), self._notes)

    def undone(self, array: Array, *, unless: Bool[Array, ""]) -> Array:
        """The array before the writes. A branch would copy it, so it is always written again."""

        def visit(array: Array, region: _Region) -> Array:
            is_undone = ~unless & region.happened
            values = lax.select(is_undone, region.before, region.read(array))
            return region.overwritten(array, values)

        return self._fold(visit, array, self._notes)


def fenced(array: Array, *, after: Bool[Array, ""]) -> Array:
    """The same array, into which nothing is written until `after` has been computed.

    XLA copies the whole array unless each read is sure to end before the next write starts. This
    write is out of bounds, and so is dropped, but XLA cannot know that and must wait for it.
    """
    if is_key(array):
        return array
    outside = [size + after.astype(jnp.int32) for size in array.shape]
    return array.at[tuple(outside)].set(jnp.zeros((), array.dtype), mode="drop")


def call_with_journals(
    program: core.ClosedJaxpr, arguments: Sequence[Array], indices: Sequence[int]
) -> tuple[list[Array], dict[int, Journal]]:
    """Runs the program, and keeps a journal for each result whose change is `Change.PARTIAL`."""
    count = len(program.out_avals)
    sections: dict[int, tuple[_Fold, slice]] = {}
    for index in indices:
        start = len(program.out_avals)
        program, fold = _noting(program, index)
        sections[index] = (fold, slice(start, len(program.out_avals)))
    results = core.jaxpr_as_fun(program)(*arguments)
    journals = {index: Journal(fold, results[notes]) for index, (fold, notes) in sections.items()}
    return results[:count], journals


def _noting(program: core.ClosedJaxpr, result: int) -> tuple[core.ClosedJaxpr, _Fold]:
    """The program with more results: its notes on the writes that lead to that result."""
    jaxpr = opened(program)
    chain = Lineage().chain(jaxpr, result)
    assert chain is not None
    replacements: dict[int, core.JaxprEqn] = {}
    sections: list[tuple[_Fold, slice]] = []
    notes: list[core.Var] = []
    for link in chain.links:
        if link.writes:
            equation = link.equation
            function, fold = _noting_operation(link)
            (call,) = jax.make_jaxpr(jax.jit(function))(*map(type_of, equation.invars)).eqns
            added = call.outvars[len(equation.outvars) :]
            outvars = [*equation.outvars, *added]
            replacements[id(equation)] = call.replace(invars=equation.invars, outvars=outvars)
            sections.append((fold, slice(len(notes), len(notes) + len(added))))
            notes += added

    def fold_all(visit: _Visit, value: Array, notes: Sequence[Array]) -> Array:
        for fold, section in reversed(sections):
            value = fold(visit, value, notes[section])
        return value

    noting = jaxpr.replace(
        eqns=[replacements.get(id(equation), equation) for equation in jaxpr.eqns],
        outvars=[*jaxpr.outvars, *notes],
        debug_info=jaxpr.debug_info._replace(result_paths=None),
    )
    return core.ClosedJaxpr(noting, program.consts), fold_all


_Noting: TypeAlias = tuple[Callable[..., list[Array]], _Fold]
"""A function that does what an operation does and then returns its notes, and their reader."""


def _noting_operation(link: Link) -> _Noting:
    equation = link.equation
    if equation.primitive.name in PARTIAL_WRITES:
        return _noting_write(equation)
    if called_program(equation) is not None:
        called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        if not isinstance(called, core.ClosedJaxpr):
            called = core.ClosedJaxpr(called, [])
        program, fold = _noting(called, link.result)
        return core.jaxpr_as_fun(program), fold
    if equation.primitive.name == "cond":
        return _noting_cond(equation, link.result)
    return _noting_scan(equation, link.result)


def _noting_write(write: core.JaxprEqn) -> _Noting:
    def function(array: Array, *rest: Array) -> list[Array]:
        if write.primitive.name == "dynamic_update_slice":
            values, *indices = rest
        else:
            *indices, values = rest
        indices[0], before = _read_in_branch(write, array, indices)
        operands = [values, *indices]
        if write.primitive.name != "dynamic_update_slice":
            operands.reverse()
        return [write.primitive.bind(array, *operands, **write.params), before, *indices]

    def fold(visit: _Visit, value: Array, notes: Sequence[Array]) -> Array:
        return visit(value, _Region(write, indices=notes[1:], before=notes[0]))

    return function, fold


def _read_in_branch(
    write: core.JaxprEqn, array: Array, indices: Sequence[Array]
) -> tuple[Array, Array]:
    """The first index again, and the entries that the write covers.

    XLA copies the whole array unless each read is sure to end before the next write starts, and it
    moves a plain read into whatever uses it. A branch keeps the read in its place, and a write that
    takes its index from the branch waits for it. The two sides give the same result.
    """
    first, *others = indices
    largest = jnp.full_like(first, jnp.iinfo(first.dtype).max)
    return lax.cond(
        jnp.all(first == largest),
        lambda: (largest, _read(write, array, [largest, *others])),
        lambda: (first, _read(write, array, indices)),
    )


def _read(write: core.JaxprEqn, array: Array, indices: Sequence[Array]) -> Array:
    """The entries that this write covers at these indices."""
    if write.primitive.name == "dynamic_update_slice":
        shape = type_of(write.invars[1]).shape
        return lax.dynamic_slice(array, indices, shape, allow_negative_indices=False)
    numbers = write.params["dimension_numbers"]
    window = iter(type_of(write.invars[2]).shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(window) for axis in range(array.ndim)]
    mirrored = lax.GatherDimensionNumbers(
        offset_dims=numbers.update_window_dims,
        collapsed_slice_dims=numbers.inserted_window_dims,
        start_index_map=numbers.scatter_dims_to_operand_dims,
        operand_batching_dims=numbers.operand_batching_dims,
        start_indices_batching_dims=numbers.scatter_indices_batching_dims,
    )
    # A write out of bounds is dropped, and so is its undoing, so it does not matter what is read.
    return lax.gather(array, indices[0], mirrored, sizes, mode="clip")


def _noting_cond(equation: core.JaxprEqn, result: int) -> _Noting:
    """Every branch returns the notes of all branches, with zeros for those not taken."""
    count = len(equation.outvars)
    programs, folds = zip(*(_noting(b, result) for b in equation.params["branches"]), strict=True)
    sections: list[slice] = []
    types = []
    for program in programs:
        own = program.out_avals[count:]
        sections.append(slice(len(types), len(types) + len(own)))
        types += own

    def run_branch(number: int, *operands: Array) -> list[Array]:
        results = core.jaxpr_as_fun(programs[number])(*operands)
        notes = [jnp.zeros(type_.shape, type_.dtype) for type_ in types]
        notes[sections[number]] = results[count:]
        return [*results[:count], *notes]

    def function(taken: Array, *operands: Array) -> list[Array]:
        branches = [functools.partial(run_branch, number) for number in range(len(programs))]
        return [*lax.switch(taken, branches, *operands), taken + 0]

    def fold(visit: _Visit, value: Array, notes: Sequence[Array]) -> Array:
        def visit_if(is_taken: Array, value: Array, region: _Region) -> Array:
            return visit(value, region._replace(happened=is_taken & region.happened))

        for number, (fold_branch, section) in enumerate(zip(folds, sections, strict=True)):
            guarded = functools.partial(visit_if, notes[-1] == number)
            value = fold_branch(guarded, value, notes[section])
        return value

    return function, fold


def _noting_scan(equation: core.JaxprEqn, result: int) -> _Noting:
    """The notes of the iterations are stacked, and read back in the opposite direction."""
    loop = loop_of(equation)
    assert loop is not None
    body, fold_body = _noting(equation.params["jaxpr"], result)
    length = equation.params["length"]
    reverse = equation.params["reverse"]

    def function(*operands: Array) -> list[Array]:
        def iterate(carry: list[Array], slices: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            results = core.jaxpr_as_fun(body)(*operands[: loop.constants], *carry, *slices)
            return results[: loop.carried], results[loop.carried :]

        start = list(operands[loop.carry])
        sliced = operands[loop.carry.stop :]
        unroll = equation.params["unroll"]
        carry, stacked = lax.scan(iterate, start, sliced, length, reverse, unroll)
        return [*carry, *stacked]

    def fold(visit: _Visit, value: Array, notes: Sequence[Array]) -> Array:
        def iterate(value: Array, own_notes: Sequence[Array]) -> tuple[Array, None]:
            return fold_body(visit, value, own_notes), None

        return lax.scan(iterate, value, notes, length, not reverse)[0]

    return function, fold
