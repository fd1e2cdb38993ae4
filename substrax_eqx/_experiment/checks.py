"""Checks of an experiment's values against its annotations and markers."""

import reprlib
import types
import typing
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import jaxtyped

from .._core.arrays import as_array, is_key
from .._core.errors import SetupError
from .._core.secrets import redacted
from .markers import Marker, fields_of, mentioned


def check_values(experiment: Any) -> None:
    cls = type(experiment)
    with jaxtyped("context"):  # pyright: ignore[reportGeneralTypeIssues]
        for name, (marker, hint) in fields_of(cls).items():
            value, where = vars(experiment)[name], f"{cls.__name__}.{name}"
            if not conforms(value, hint):
                raise SetupError(
                    f"{where} must be {_wanted(hint)}, not {_shown(value, name, cls)}."
                )
            if marker is Marker.GRAPH_CONST and not _hashed_by_content(value):
                raise SetupError(
                    f"{where} is a GraphConst, so it must be hashable by content, and "
                    f"{_shown(value, name, cls)} is not. Use a tuple or a frozen dataclass, or "
                    "mark an array sx.Device."
                )
            if marker is Marker.DEVICE and any(map(np.ma.is_masked, jax.tree.leaves(value))):
                raise SetupError(
                    f"{where} has masked entries, and JAX has no masks. Give its .filled(0), and "
                    "np.ma.getmaskarray of it as a field of its own."
                )
            if marker is Marker.DEVICE and not _holds_numbers(value):
                raise SetupError(
                    f"{where} is a Device field, which holds numbers, arrays and Modules, not "
                    f"{_shown(value, name, cls)}. Mark it sx.GraphConst."
                )


def is_module(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def conforms(value: Any, hint: Any) -> bool:
    """Whether the value, or what it stands for, has this type."""
    has_validators = any(not isinstance(x, Marker) for x in getattr(hint, "__metadata__", ()))
    if _is_plainly(value, _unmarked(hint)) and not has_validators:
        return True  # The common case, which then does not wait for beartype's slow import.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeDecorHintException

    conf = BeartypeConf(is_pep484_tower=True)
    try:
        return any(is_bearable(form, hint, conf=conf) for form in _ordinary_forms(value))
    except BeartypeDecorHintException:  # A type that only static checkers know, as a Protocol.
        return True


def _is_plainly(value: object, hint: object) -> bool:
    """A test that needs no beartype. Where it fails, the value may still have the type."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_is_plainly(value, option) for option in typing.get_args(hint))
    if origin is typing.Literal:
        return isinstance(value, str) and value in typing.get_args(hint)
    return type(value) is hint


def _unmarked(hint: Any) -> Any:
    return hint.__origin__ if hasattr(hint, "__metadata__") else hint


def _ordinary_forms(value: Any) -> Iterator[Any]:
    """The value, then what it stands for: NumPy and torch for JAX, a scalar for a number."""

    def as_jax(leaf: Any) -> Any:
        array = as_array(leaf)
        return leaf if array is None else jnp.asarray(array)

    def as_python(leaf: Any) -> Any:
        array = as_array(leaf)
        if array is None or array.ndim or is_key(array):
            return as_jax(leaf)
        return array.item()

    yield value
    yield jax.tree.map(as_python, value, is_leaf=is_module)
    yield jax.tree.map(as_jax, value, is_leaf=is_module)
    if isinstance(value, int | float | complex):
        yield jnp.asarray(np.asarray(value))


def _hashed_by_content(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_hashed_by_content, value))
    try:
        hash(value)
    except TypeError:
        return False
    is_constant = value is None or callable(value) or isinstance(value, types.ModuleType)
    return is_constant or type(value).__hash__ is not object.__hash__


def _holds_numbers(value: Any) -> bool:
    return all(
        isinstance(leaf, int | float | complex | eqx.Module) or as_array(leaf) is not None
        for leaf in jax.tree.leaves(value, is_leaf=is_module)
    )


def _wanted(hint: Any) -> str:
    plain = _unmarked(hint)
    name = plain.__name__ if isinstance(plain, type) else str(plain)
    has_shape = any(hasattr(item, "dim_str") for item in mentioned(hint))
    return f"{name} (a dimension name has one size in all fields)" if has_shape else name


def _shown(value: Any, name: str, owner: type) -> str:
    array = as_array(value)
    if array is not None and array.ndim:
        return f"a {array.dtype} array of shape {array.shape}"
    return f"the {type(value).__name__} {reprlib.repr(redacted(value, name, owner))}"
