"""The three field markers, and reading them from a class's annotations."""

import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, Union

from .._core.errors import SetupError


class Marker(enum.Enum):
    """The part that a field plays in the compiled program."""

    DEVICE = "Device"
    GRAPH_CONST = "GraphConst"
    HOST = "Host"


_T = TypeVar("_T")

Device: TypeAlias = Annotated[_T, Marker.DEVICE]
"""An input of the compiled program. A new value of the same shape never compiles."""

GraphConst: TypeAlias = Annotated[_T, Marker.GRAPH_CONST]
"""A Python value that shapes the program. A new value compiles again."""

Host: TypeAlias = Annotated[_T, Marker.HOST]
"""A value that traced code never sees. An unmarked field is a Host field."""


class Field(NamedTuple):
    """What the annotation of an experiment's field says."""

    marker: Marker
    hint: Any


def remember_local_names(cls: type) -> None:
    """Keeps what string annotations need from the function that is defining `cls`."""
    words = set(re.findall(r"\w+", repr(inspect.get_annotations(cls))))
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != cls.__module__:
        frame = frame.f_back
    scope = {}
    if frame is not None:
        scope = frame.f_locals
    cls.__local_names__ = {word: scope[word] for word in words if word in scope}


def fields_of(cls: type) -> dict[str, Field]:
    """Each field by name. They are resolved on first use, by when the names they refer to exist.

    Raises:
        SetupError: An annotation has several markers, or one inside its type, or an unknown name.
    """
    if "__marked_fields__" not in vars(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        cls.__marked_fields__ = {name: _field(cls, name) for name in names}
    return cls.__marked_fields__


def names_marked(cls: type, marker: Marker) -> list[str]:
    """The fields that have this marker, in the order of their declaration."""
    return [name for name, field in fields_of(cls).items() if field.marker is marker]


def _field(cls: type, name: str) -> Field:
    """A subclass that annotates a field again without a marker keeps the inherited one."""
    field = Field(Marker.HOST, Any)
    for owner in reversed(cls.__mro__):
        if name in inspect.get_annotations(owner):
            hint = _evaluated(owner, name)
            markers = _outer_markers(hint)
            if len(markers) > 1 or _all_markers(hint) != markers:
                raise SetupError(
                    f"{owner.__name__}.{name} must carry one marker, around its whole type, "
                    "as in sx.Device[float | None]."
                )
            field = Field(next(iter(markers), field.marker), hint)
    return field


def _evaluated(owner: type, name: str) -> Any:
    """One annotation as a type, even if it was written as a string."""
    holder = types.SimpleNamespace(__annotations__={name: inspect.get_annotations(owner)[name]})
    scope = {}
    if owner.__module__ in sys.modules:
        scope = vars(sys.modules[owner.__module__])
    local_names = vars(owner).get("__local_names__")
    try:
        return typing.get_type_hints(holder, scope, local_names, include_extras=True)[name]
    except NameError as error:
        raise SetupError(
            f"The annotation of {owner.__name__}.{name} is checked at run time, but {error}. "
            "Import it outside `if TYPE_CHECKING`."
        ) from None


def _outer_markers(hint: Any) -> set[Marker]:
    """Those around the whole type, or around a member of its union."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is Annotated:
        return {item for item in arguments if isinstance(item, Marker)}
    if origin in (Union, types.UnionType):
        return set().union(*map(_outer_markers, arguments))
    return set()


def mentioned(hint: Any) -> list[Any]:
    """The hint and everything nested in it."""
    return [hint, *(item for argument in typing.get_args(hint) for item in mentioned(argument))]


def _all_markers(hint: Any) -> set[Marker]:
    return {item for item in mentioned(hint) if isinstance(item, Marker)}
