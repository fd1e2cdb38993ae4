"""Programs, and the process-wide cache of their executables.

The key is the lowered text, never the Python objects that led to it. So fresh lambdas and new
input values reuse an executable, and any edit that changes the computation does not.
"""

import collections
import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jaxtyping import PyTree

from .._arrays import total_bytes
from .._errors import SetupError, differences
from .._placement import Placement
from .options import default_options

_CACHE_SIZE = 64
DONATED_BYTES = 1 << 19
_COMPILER_FLAG = re.compile("optimization|memory_fitting")  # JAX's, which the text leaves out.
_executables: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_latest: dict[str, "Origin"] = {}
compile_listeners: list[Callable[[str], None]] = []
"""Each is told why, whenever a program compiles."""
_log = logging.getLogger("substrax_eqx")


def abstract(tree: PyTree) -> PyTree:
    """Shapes, dtypes and shardings. An array that was never placed leaves its device open."""

    def describe(x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x
        sharding = x.sharding if isinstance(x, jax.Array) and x.committed else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(describe, tree)


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def calls_host(equations: Iterable[core.JaxprEqn]) -> bool:
    return any("callback" in e.params or e.primitive.name == "debug_print" for e in equations)


@contextlib.contextmanager
def _constants_embedded() -> Iterator[None]:
    """Newer JAX passes large constants as hidden arguments, which the text would not tell apart."""
    name = "jax_embedded_constants_max_bytes"
    if (before := jax.config.values.get(name)) is None:
        yield
        return
    jax.config.update(name, 1 << 62)
    try:
        yield
    finally:
        jax.config.update(name, before)


class Origin(NamedTuple):
    """What went into a program, in the user's terms."""

    kind: str
    facts: Mapping[str, str]

    def explained(self, before: "Origin | None") -> str:
        if before is None:
            return f"{self.kind}: the first of its kind"
        changed = differences(before.facts, self.facts)
        rest = "a hook, a global that it reads, the model's structure or the optimizer changed"
        return f"{self.kind}: {'; '.join(changed[:4]) or rest}"


class Program:
    """A function of arrays, traced and lowered now, and compiled when first called.

    With `carries`, its first result is the update of its first argument, which it may donate.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        placement: Placement,
        options: Mapping[str, Any],
        origin: Origin,
        carries: bool = False,
    ) -> None:
        self._origin = origin
        arguments = abstract(arguments)
        if placement.replicated is None:
            arguments = jax.tree.map(lambda x: x.update(sharding=None), arguments)
        results: Any = placement.replicated
        if carries and placement.mesh is not None:
            results = jax.tree.map(lambda x: x.sharding, arguments[0]), results

        # A small state is cheaper to copy inside the program than to protect outside it.
        self.donates = carries and total_bytes(arguments[0]) > DONATED_BYTES

        def traced(donates: bool) -> Any:
            # Unused arguments are kept: the text would not say which ones had been dropped.
            donated = (0,) if donates else ()
            jitted = jax.jit(
                function, donate_argnums=donated, keep_unused=True, out_shardings=results
            )
            return jitted.trace(*arguments)

        with placement.tracing(), _constants_embedded():
            program = traced(self.donates)
            self.equations = list(equations(program.jaxpr.jaxpr))
            has_callbacks = calls_host(self.equations)
            if self.donates and has_callbacks:  # One can raise, which would lose donated inputs.
                program, self.donates = traced(False), False
            self._lowered = program.lower()

        self.results = self._lowered.out_info
        self._user_options = dict(options)
        self._own_options = default_options(self.equations, placement.platform)
        self._executable: Any = None
        # The text holds neither callbacks nor constants that JAX passes as hidden arguments.
        text = self._lowered.as_text()
        hides_constants = "jax.const" in text
        self._is_shared = not (has_callbacks or hides_constants)
        self.key: Any = object()
        if self._is_shared:
            flags = {k: v for k, v in jax.config.values.items() if _COMPILER_FLAG.search(k)}
            self.key = (
                hashlib.sha256(text.encode()).digest(),
                jax.tree.structure((arguments, self.results)),
                repr(sorted((flags | self._own_options | self._user_options).items())),
                placement.devices,
            )

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled()(*arguments)

    def compiled(self) -> Any:
        if self._executable is None:
            self._executable = _executables.pop(self.key, None)
            before, _latest[self._origin.kind] = _latest.get(self._origin.kind), self._origin
            if self._executable is None:
                for listener in compile_listeners:
                    listener(self._origin.explained(before))
                self._executable = self._compile()
            self._lowered = None
            if self._is_shared:
                _executables[self.key] = self._executable
                while len(_executables) > _CACHE_SIZE:
                    _executables.popitem(last=False)
        return self._executable

    def _compile(self) -> Any:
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
