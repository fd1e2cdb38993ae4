"""A program: a function of arrays that is traced at setup and compiled when first called.

Executables are looked up by their lowered text, never by the Python objects that led to it. So
fresh lambdas and new input values reuse one, and any edit that changes the computation does not.
"""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import PyTree

from .._core.arrays import abstract, total_bytes
from .._core.errors import SetupError, differences
from .._core.placement import Placement
from .debugging import (
    NEEDS_VALUES,
    checking_hooks_alone,
    checks_values,
    is_eager,
    tracing_unseen,
    would_raise_at,
)
from .executables import Executable, ExecutableCache
from .freshness import trace_afresh
from .jaxprs import calls_host, constants, equations, used_inputs
from .options import Arithmetic, arithmetic, default_options

DONATED_BYTES = 1 << 19
"""A state up to this size is cheaper to copy inside the program than to protect outside it."""

compile_listeners: list[Callable[[str], None]] = []
"""Each is told why, whenever a program compiles."""

_COMPILER_FLAG = re.compile("optimization|memory_fitting")  # JAX's, which the text leaves out.
_SYMBOL = re.compile(r'@([\w.$]+|"[^"]*")')  # A function's name in the lowered text.
_MOST_CHANGES_SHOWN = 4
_executables = ExecutableCache()
_latest_origins: dict[str, "Origin"] = {}
_log = logging.getLogger("substrax_eqx")


class Origin(NamedTuple):
    """What went into a program, in the user's terms."""

    kind: str
    facts: Mapping[str, str]
    is_announced: bool = True  # Whether the listeners hear of its compile.

    def explained(self, before: "Origin | None") -> str:
        """Why this program differs from the one of its kind that came before."""
        if before is None:
            return f"{self.kind}: the first of its kind"
        changed = differences(before.facts, self.facts)[:_MOST_CHANGES_SHOWN]
        rest = "a hook, a global that it reads, the model's structure or the optimizer changed"
        return f"{self.kind}: {'; '.join(changed) or rest}"


class Program:
    """A function of arrays, traced and lowered now, and compiled when first called.

    Under `jax.disable_jit` a call runs the function itself, on concrete arrays.

    Args:
        function: What to trace. It must build anew whatever it hands to `jit` or `scan`.
        arguments: Its arguments, as arrays or as their types.
        placement: Where it runs.
        options: The user's options for XLA.
        origin: Explains a compile to the user.
        carries: Whether its first result is the update of its first argument, which it may donate.
        eager_form: From the types of the results to the function to run under `jax.disable_jit`,
            if that is another one.

    Attributes:
        arithmetic: How much work one pass through it is.
        key: Equal for programs that share an executable.

    Raises:
        SetupError: If the function writes to a `jax.Ref` from outside it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        placement: Placement,
        options: Mapping[str, Any],
        origin: Origin,
        carries: bool = False,
        eager_form: Callable[[PyTree], Callable[..., Any]] | None = None,
    ) -> None:
        self._function = function
        self._eager_form = eager_form
        self._carries = carries
        self._placement = placement
        self._origin = origin
        self._arguments = abstract(arguments)
        if placement.replicated is None:
            self._arguments = jax.tree.map(lambda x: x.update(sharding=None), self._arguments)
        self._result_shardings: PyTree = placement.replicated
        if carries and placement.mesh is not None:
            carried = jax.tree.map(lambda x: x.sharding, self._arguments[0])
            self._result_shardings = (carried, placement.replicated)

        self._donates = carries and total_bytes(self._arguments[0]) > DONATED_BYTES
        self._user_options = dict(options)
        self._results: PyTree = None
        self._used: list[bool] = []
        self._lowered: jax.stages.Lowered | None = None
        self._executable: Executable | None = None
        self.arithmetic = Arithmetic(flops=0, result_bytes=0)
        self.key: Hashable = object()
        try:
            self._lower()
        except NEEDS_VALUES:
            if not is_eager():
                raise

    @property
    def donates(self) -> bool:
        """Whether a call deletes its first argument."""
        return self._donates and not is_eager()

    @property
    def results(self) -> PyTree:
        """The types of its results. `None` under `jax.disable_jit`, if it cannot be traced."""
        if self._results is None and not is_eager():
            self._lower()
        return self._results

    @property
    def used_arguments(self) -> PyTree:
        """For each array among its arguments, whether the results may depend on it."""
        structure = jax.tree.structure(self._arguments)
        return structure.unflatten(self._used or [True] * structure.num_leaves)

    def _lower(self) -> None:
        placement = self._placement
        with placement.tracing(), _constants_embedded(), tracing_unseen():
            traced = trace_afresh(self._trace)
            # The equations are not kept, as they hold every array that the hooks read.
            operations = list(equations(traced.jaxpr.jaxpr))
            has_callbacks = calls_host(operations)
            if self._donates and has_callbacks:  # One can raise, which would lose donated inputs.
                self._donates = False
                traced = trace_afresh(self._trace)
            _refuse_writes_to_refs(traced.jaxpr)
            lowered = traced.lower()

        text = lowered.as_text()
        self._results = traced.out_info
        self.arithmetic = arithmetic(operations)
        self._lowered = lowered
        self._used = used_inputs(traced.jaxpr.jaxpr)
        self._digest = _digest(self._used, text)
        self._size = len(text)
        self._own_options = default_options(operations, placement.platform)

        # The text does not say which callback, which `Ref` or which hidden constant is meant.
        reads_refs = any(isinstance(value, jax.Ref) for value in constants(traced.jaxpr))
        self._is_shared = not (has_callbacks or reads_refs or "jax.const" in text)
        if self._is_shared:
            self.key = self._shared_key()

    def __call__(self, *arguments: Any) -> Any:
        if is_eager():
            return self._run_eagerly(arguments)
        if not checks_values():
            return self.compiled()(*arguments)
        with checking_hooks_alone():
            results = self.compiled()(*arguments)
        # A step that is not finite is refused, and the trainer then runs that one step again.
        if not self._carries and would_raise_at(results):
            self._run_eagerly(arguments)
        return results

    def _run_eagerly(self, arguments: tuple[Any, ...]) -> Any:
        function = self._function
        if self._eager_form is not None:
            function = self._eager_form(self._results)
        with checking_hooks_alone(), jax.disable_jit():
            arrays = jax.tree.map(jnp.asarray, arguments)
            with self._placement.tracing():
                return function(*arrays)

    def compiled(self) -> jax.stages.Compiled:
        """The executable: this program's own, an equal program's, or a new one."""
        if self._executable is None:
            if self._lowered is None:
                self._lower()
            self._executable = self._find_or_compile()
            self._lowered = None
        return self._executable.compiled

    def is_outdated(self) -> bool:
        """Whether the code, traced again now, computes something else."""
        if is_eager():  # Every call runs the code as it is then.
            return False
        with self._placement.tracing(), _constants_embedded():
            traced = trace_afresh(self._trace)
            text = traced.lower().as_text()
        return _digest(used_inputs(traced.jaxpr.jaxpr), text) != self._digest

    def _trace(self) -> jax.stages.Traced:
        function = self._function

        @functools.wraps(function, updated=())
        def unseen(*arguments: Any) -> Any:  # A new function, of which JAX holds no trace.
            return function(*arguments)

        jitted = jax.jit(
            unseen,
            donate_argnums=(0,) if self._donates else (),
            out_shardings=self._result_shardings,
        )
        return jitted.trace(*self._arguments)

    def _shared_key(self) -> Hashable:
        flags = {k: v for k, v in jax.config.values.items() if _COMPILER_FLAG.search(k)}
        options = flags | self._own_options | self._user_options
        structure = jax.tree.structure((self._arguments, self.results))
        return self._digest, structure, repr(sorted(options.items())), self._placement.devices

    def _find_or_compile(self) -> Executable:
        kind = self._origin.kind
        before = _latest_origins.get(kind)
        _latest_origins[kind] = self._origin
        executable = _executables.find(self.key)
        if executable is None:
            if self._origin.is_announced:
                for listener in compile_listeners:
                    listener(self._origin.explained(before))
            executable = Executable(self._compile(), kind, self._size)
        if self._is_shared:
            _executables.keep(self.key, executable)
        return executable

    def _compile(self) -> jax.stages.Compiled:
        assert self._lowered is not None
        try:
            return self._lowered.compile(self._own_options | self._user_options)
        except jax.errors.JaxRuntimeError as error:
            if any(name in str(error) for name in self._user_options):
                raise SetupError(f"XLA refused compiler_options: {error}") from error
            refused = [name for name in self._own_options if name in str(error)]
            if not refused:
                raise
            _log.info("This version of XLA has no option %s, so it is left out.", refused[0])
            del self._own_options[refused[0]]
            return self._compile()


@contextlib.contextmanager
def _constants_embedded() -> Iterator[None]:
    """Newer JAX passes large constants as hidden arguments, which the text would not tell apart."""
    name = "jax_embedded_constants_max_bytes"
    before = jax.config.values.get(name)
    if before is None:
        yield
        return
    jax.config.update(name, 1 << 62)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _digest(used: list[bool], text: str) -> str:
    """A checksum of lowered text, in which a call stands for the body of the function called.

    Whether two equal functions are written once or twice depends on what JAX happened to have
    cached, and so do the numbers in their names.
    """
    header, *functions = text.removesuffix("}\n").split("func.func ")
    bodies = {}
    for function in functions:
        name = _SYMBOL.search(function)
        assert name is not None
        bodies[name[0]] = function[name.end() :].rstrip()
    digests: dict[str, str] = {}
    _digest_function("@main", bodies, digests)
    # The text does not say which arguments were dropped as unused. `keep_unused=True` would, but
    # with it JAX 0.12 never frees the trace, nor the arrays in it.
    whole = f"{used}{header}{digests['@main']}"
    return hashlib.sha256(whole.encode()).hexdigest()


def _digest_function(name: str, bodies: Mapping[str, str], digests: dict[str, str]) -> str:
    if name not in bodies:  # A mesh, or the target of a custom call.
        return name
    if name not in digests:
        body = _SYMBOL.sub(lambda call: _digest_function(call[0], bodies, digests), bodies[name])
        digests[name] = hashlib.sha256(body.encode()).hexdigest()
    return digests[name]


def _refuse_writes_to_refs(traced: core.ClosedJaxpr) -> None:
    # Effects on a `Ref` that the function makes itself do not reach its outermost level.
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in traced.effects):
        raise SetupError(
            "A hook writes to a jax.Ref from outside it. A step can be skipped or repeated, and "
            "neither a Run nor a checkpoint would hold that value. Keep it in an eqx.nn.State, or "
            "write to the Ref from a callback."
        )
