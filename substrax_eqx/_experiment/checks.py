"""Checks of an experiment's values against its annotations and markers."""

import reprlib
import types
import typing
from collections.abc import Iterator
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, jaxtyped

from .._core.arrays import as_array, is_key
from .._core.errors import SetupError
from .._core.secrets import redacted
from .markers import Marker, fields_of, mentioned

Hint: TypeAlias = Any
"""An annotation, such as `int`, `Literal["a"]` or `Device[float]`. Python has no type for these."""


def check_values(experiment: object) -> None:
    """Checks each field of a new experiment.

    Raises:
        SetupError: A value does not have its declared type, or does not suit its marker.
    """
    owner = type(experiment)
    # Inside this context, a dimension's name has one size in all fields.
    with jaxtyped("context"):  # pyright: ignore[reportGeneralTypeIssues]
        for name, field in fields_of(owner).items():
            value = vars(experiment)[name]
            if not conforms(value, field.hint):
                raise SetupError(
                    f"{owner.__name__}.{name} must be {_wanted(field.hint)}, "
                    f"not {_shown(value, name, owner)}."
                )
            if field.marker is Marker.GRAPH_CONST:
                _check_graph_const(value, name, owner)
            if field.marker is Marker.DEVICE:
                _check_device(value, name, owner)


def _check_graph_const(value: object, name: str, owner: type) -> None:
    if not _hashed_by_content(value):
        raise SetupError(
            f"{owner.__name__}.{name} is a GraphConst, so it must be hashable by content, and "
            f"{_shown(value, name, owner)} is not. Use a tuple or a frozen dataclass, or "
            "mark an array sx.Device."
        )


def _check_device(value: object, name: str, owner: type) -> None:
    if any(map(np.ma.is_masked, jax.tree.leaves(value))):
        raise SetupError(
            f"{owner.__name__}.{name} has masked entries, and JAX has no masks. Give its "
            ".filled(0), and np.ma.getmaskarray of it as a field of its own."
        )
    if not _holds_numbers(value):
        raise SetupError(
            f"{owner.__name__}.{name} is a Device field, which holds numbers, arrays and Modules, "
            f"not {_shown(value, name, owner)}. Mark it sx.GraphConst."
        )


def is_module(node: object) -> bool:
    """As `is_leaf=`, it keeps JAX from looking inside a Module."""
    return isinstance(node, eqx.Module)


def conforms(value: object, hint: Hint) -> bool:
    """Whether the value has this type, or stands for something that has.

    An int stands for a float, a NumPy array or a tensor for a JAX array, and an array of rank 0
    for a number. Any value passes for a type that cannot be checked while the program runs.
    """
    has_validators = any(not isinstance(x, Marker) for x in getattr(hint, "__metadata__", ()))
    if _is_plainly(value, _unmarked(hint)) and not has_validators:
        return True  # The common case, which then does not wait for beartype's slow import.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeDecorHintException

    ints_are_floats = BeartypeConf(is_pep484_tower=True)
    try:
        return any(is_bearable(form, hint, conf=ints_are_floats) for form in _ordinary_forms(value))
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


def _unmarked(hint: Hint) -> Hint:
    """The type inside `Annotated`, and so inside a marker."""
    if hasattr(hint, "__metadata__"):
        return hint.__origin__
    return hint


def _ordinary_forms(value: object) -> Iterator[PyTree]:
    """The value, then what it stands for: NumPy and torch for JAX, a scalar for a number."""

    def as_jax(leaf: object) -> object:
        array = as_array(leaf)
        if array is None:
            return leaf
        return jnp.asarray(array)

    def as_python(leaf: object) -> object:
        array = as_array(leaf)
        if array is None or array.ndim or is_key(array):
            return as_jax(leaf)
        return array.item()

    yield value
    yield jax.tree.map(as_python, value, is_leaf=is_module)
    yield jax.tree.map(as_jax, value, is_leaf=is_module)
    if isinstance(value, int | float | complex):
        yield jnp.asarray(np.asarray(value))


def _hashed_by_content(value: object) -> bool:
    """Whether an equal value finds the same program, and a changed one cannot."""
    if isinstance(value, tuple | frozenset):
        return all(map(_hashed_by_content, value))
    try:
        hash(value)
    except TypeError:
        return False
    # For these, identity is all the content that there is.
    is_constant = value is None or callable(value) or isinstance(value, types.ModuleType)
    return is_constant or type(value).__hash__ is not object.__hash__


def _holds_numbers(value: object) -> bool:
    return all(
        isinstance(leaf, int | float | complex | eqx.Module) or as_array(leaf) is not None
        for leaf in jax.tree.leaves(value, is_leaf=is_module)
    )


def _wanted(hint: Hint) -> str:
    """The type in the words of an error."""
    plain = _unmarked(hint)
    name = str(plain)
    if isinstance(plain, type):
        name = plain.__name__
    has_jaxtyping_shape = any(hasattr(item, "dim_str") for item in mentioned(hint))
    if has_jaxtyping_shape:
        return f"{name} (a dimension name has one size in all fields)"
    return name


def _shown(value: object, name: str, owner: type) -> str:
    """The value in the words of an error: short, and without secrets."""
    array = as_array(value)
    if array is not None and array.ndim:
        return f"a {array.dtype} array of shape {array.shape}"
    return f"the {type(value).__name__} {reprlib.repr(redacted(value, name, owner))}"
