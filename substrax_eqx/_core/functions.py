"""A description of a function that is the same in another process, and under another Python."""

import ast
import contextlib
import functools
import inspect
import linecache
import types
import zlib

import jax

from .arrays import as_array
from .checksums import checksum, is_readable

_DEEPEST = 12  # optax nests its closures about ten deep.
_LIBRARIES = ("jax", "optax", "equinox", "substrax_eqx")
_PLAIN = (int, float, complex, str, bytes)


def fingerprint_of(value: object, depth: int = _DEEPEST) -> int:
    """A checksum of a value's numbers and arrays, and of its functions' source and data.

    It shows that something was changed. An equal checksum does not prove that nothing was.
    """
    if (array := as_array(value)) is not None:
        return checksum([array]) if is_readable(array) else 0
    if isinstance(value, _PLAIN):
        return zlib.crc32(repr(value).encode())
    parts = _parts_of(value) if depth else []
    return zlib.crc32(repr([fingerprint_of(part, depth - 1) for part in parts]).encode())


def _parts_of(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__]
    if isinstance(value, types.FunctionType):
        return [source_of(value), value.__defaults__, *_data_of(value)]
    with contextlib.suppress(TypeError, ValueError):  # A dict whose keys cannot be sorted.
        return [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
    return []


def _data_of(function: types.FunctionType) -> list[object]:
    """What it closes over, and the numbers that its source names among globals and attributes."""
    held = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    # Of a class's instance, such as the experiment, only what the function names can matter.
    owners = [item for item in held if hasattr(item, "__dataclass_fields__") and not callable(item)]
    scopes = [function.__globals__, *(getattr(owner, "__dict__", {}) for owner in owners)]
    named = [scope.get(name) for scope in scopes for name in _names_in(function)]
    whole = [item for item in held if not any(item is owner for owner in owners)]
    return whole + [item for item in named if isinstance(item, int | float)]


def is_from_library(function: object) -> bool:
    """Whether it is JAX's or a neighbour's, whose source changes while its meaning does not."""
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES and not getattr(function, "__closure__", None)


def has_source(function: types.FunctionType) -> bool:
    return bool(_definitions_of(function))


def source_of(function: types.FunctionType) -> str:
    """Its source without layout or comments. Its name, if it is a library's or has no source."""
    return " ".join(map(ast.unparse, _definitions_of(function))) or function.__name__


def _names_in(function: types.FunctionType) -> list[str]:
    nodes = (node for definition in _definitions_of(function) for node in ast.walk(definition))
    return sorted({getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes})


def _definitions_of(function: types.FunctionType) -> list[ast.Lambda | ast.FunctionDef]:
    """Those that start on its line and have its parameters. Two lambdas on one line may tie."""
    if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return []  # Their source changes with their version, and their meaning does not.
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    parameters = inspect.getargs(code).args[: code.co_argcount]
    return [
        node
        for node in _definitions_by_line(text).get(code.co_firstlineno, [])
        if [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)] == parameters
    ]


@functools.lru_cache(maxsize=8)
def _definitions_by_line(text: str) -> dict[int, list[ast.Lambda | ast.FunctionDef]]:
    found: dict[int, list[ast.Lambda | ast.FunctionDef]] = {}
    with contextlib.suppress(SyntaxError):  # A notebook's cell, or a file that was edited since.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Lambda | ast.FunctionDef):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                found.setdefault(first, []).append(node)
    return found
