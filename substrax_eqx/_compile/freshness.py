"""Keeping JAX's caches from serving the user's code as it was before an edit.

JAX remembers the trace of each function given to `jit`, `scan` or `checkpoint`, and serves it again
after a global that the function reads has changed. Its caches are keyed by a context too, so under
a new context they miss, and what the user has cached outside it stays as it is.

A new context has a price. JAX traces its own functions again, compiles each eager operation again,
and never drops all that it stored. So a context is kept until code that could be edited has been
traced under it.
"""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Literal, TypeAlias

import jax
import numpy as np
import optax
from jax.extend import core
from jaxtyping import PyTree

from .jaxprs import constants, evaluated, traced_as_one_call

Purpose: TypeAlias = Literal[
    "program", "hooks", "model", "optimizer", "schedule", "schedule factory"
]

_UNEDITED_FOLDERS = {
    Path(jax.__file__).parent,
    Path(optax.__file__).parent,
    Path(__file__).parents[1],
}
_OUR_PACKAGE = __name__.partition(".")[0]
_PLUMBING = {"jax", "jaxlib", "numpy", "optax", *sys.stdlib_module_names}
_TRACING_FUNCTIONS = "trace_to_jaxpr"  # How the names of JAX's functions that trace begin.

_context = jax.make_user_context()
_generations: dict[Purpose, "Generation"] = {}


class Generation:
    """A value of the context, which notices when JAX may have cached editable code under it."""

    def __init__(self) -> None:
        self.is_spent = False

    @staticmethod
    def unspent(purpose: Purpose) -> "Generation":
        """One under which JAX holds no trace of the user's code.

        Each purpose has its own, so that a helper in one place costs the others nothing.
        """
        if purpose not in _generations or _generations[purpose].is_spent:
            _generations[purpose] = Generation()
        return _generations[purpose]

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return _context(self)

    def __hash__(self) -> int:
        # JAX has no event for "a function is being traced". But each operation in that function
        # looks into a cache, and so comes here with the function on the stack.
        if not self.is_spent and _is_tracing_editable_code(inspect.currentframe()):
            self.is_spent = True
        return id(self)


def current_code(purpose: Purpose) -> contextlib.AbstractContextManager[None]:
    """Inside, no function of the user's is served a trace from before this call."""
    return Generation.unspent(purpose).entered()


def trace_afresh(trace: Callable[[], jax.stages.Traced]) -> jax.stages.Traced:
    """The result of `trace`, which must jit a new function each time, on today's code and data."""

    def trace_once() -> jax.stages.Traced:
        with current_code("program"):
            traced = trace()
            _spend_if_editable(traced.jaxpr.jaxpr)
        return traced

    traced = trace_once()
    if _forget_conversions(traced.jaxpr):
        # They may have been made before an array changed. Those of a second trace are new.
        traced = trace_once()
        _forget_conversions(traced.jaxpr)
    return traced


def afresh(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A function of arrays that calls hooks, made to run on today's code and data when traced."""

    def trace_once(arguments: PyTree) -> tuple[core.ClosedJaxpr, PyTree]:
        with current_code("hooks"):
            traced, outputs = traced_as_one_call(function, arguments)
            _spend_if_editable(traced.jaxpr)
        return traced, outputs

    def hooks(*arguments: PyTree) -> PyTree:
        traced, outputs = trace_once(arguments)
        is_in_program = _context.value is not None  # Then `trace_afresh` sees to conversions.
        if not is_in_program and _forget_conversions(traced):
            traced, outputs = trace_once(arguments)
            _forget_conversions(traced)
        return evaluated(traced, arguments, outputs)

    return hooks


def _spend_if_editable(jaxpr: core.Jaxpr) -> None:
    """Finds a traced function that only returns a global, and so never showed on the stack."""
    files = set(_files_of_traced_functions(jaxpr))
    if any(_UNEDITED_FOLDERS.isdisjoint(Path(file).parents) for file in files):
        _context.value.is_spent = True


def _files_of_traced_functions(jaxpr: core.Jaxpr) -> Iterator[str]:
    for inner in core.subjaxprs(jaxpr):
        file = inner.debug_info.func_filename
        if file == __file__:  # The hooks, which have a context of their own.
            continue
        if file is not None:
            yield file
        yield from _files_of_traced_functions(inner)


def _is_tracing_editable_code(frame: FrameType | None) -> bool:
    """Whether a function on the stack was handed to JAX for tracing, and may be handed again."""
    is_editable = False  # Of the outermost function so far that is not plumbing.
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "jax" and frame.f_code.co_name.startswith(_TRACING_FUNCTIONS):
            if is_editable:
                return True
        elif package == _OUR_PACKAGE:
            # The trainer's closures and bound methods are made anew for each trace.
            if "." in frame.f_code.co_qualname:
                is_editable = False
        elif package not in _PLUMBING:
            is_editable = True
        frame = frame.f_back
    return False


def _forget_conversions(traced: core.ClosedJaxpr) -> bool:
    """Makes JAX convert anew each 64-bit NumPy array that was read. False if there is none.

    JAX reuses an array's 32-bit copy for as long as anything holds that copy, under any context,
    and even if the array has changed since. It learns of the copy's end by a weak reference, and
    calling that reference back has the same effect.
    """
    found = False
    for constant in constants(traced):
        if isinstance(constant, np.ndarray) and not _is_view_of_original(constant):
            for reference in weakref.getweakrefs(constant):
                if reference.__callback__ is not None:
                    reference.__callback__(reference)
                    found = True
    return found


def _is_view_of_original(constant: np.ndarray) -> bool:
    """Such a view follows every change. JAX refers weakly to an original, never to a copy."""
    return isinstance(constant.base, np.ndarray) and weakref.getweakrefcount(constant.base) > 0
