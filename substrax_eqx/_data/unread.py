"""What a hook gets in place of an entry of a batch that cannot be an array."""

import contextlib
import dataclasses
import enum
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jaxtyping import PyTree

from .._core.errors import SetupError


class Obstacle(enum.Enum):
    """Why an entry is no array, and what would make it one."""

    TEXT = "holds text. Encode or parse it as numbers in the loader"
    MASKED = (
        "has masked entries, and JAX has no masks. Pass its .filled(0), and "
        "np.ma.getmaskarray of it as an entry of its own"
    )
    MISSING = (
        "has missing values. Drop those rows, or fill them in and pass a mask as an entry of "
        "its own"
    )
    RAGGED = "holds rows of different lengths. Pad them to one length, and pass a mask beside them"
    DATES = "holds dates or times. Convert them to numbers, such as days since a start"
    SPARSE = (
        "is sparse. Make each batch dense, with .toarray() or .to_dense(), or pass its indices "
        "and values as arrays"
    )
    EMPTY = "is empty, so its type and shape are unknown. Pass an empty NumPy array"
    RECORDS = "is a list of records. Pass a dict with one array for each field"
    OBJECTS = "holds objects that are not numbers. Convert it to a NumPy array in the loader"


@dataclasses.dataclass(frozen=True)
class Label:
    """Which entry was left unread. The obstacle may vary by batch, which must not compile."""

    name: str
    obstacle: Obstacle = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name} {self.obstacle.value}."

    @property
    def complaint(self) -> str:
        return f"A hook cannot compute with {self.name}: it {self.obstacle.value}."


class _NoSuchAttribute(SetupError, AttributeError):
    """A hook's use of `.shape` or `.astype`, which still lets `hasattr` answer."""


@jax.tree_util.register_pytree_node_class
class Unread:
    """Stands for text, or for whatever else cannot be an array without loss.

    Like `None` it is a pytree without leaves, so a hook can map over a whole batch. Unlike `None`,
    which optax reads as a target of zero and `where=` as no mask, it refuses every use.
    """

    def __init__(self, label: Label) -> None:
        self.label = label

    def tree_flatten(self) -> tuple[tuple[()], Label]:
        return (), self.label

    @classmethod
    def tree_unflatten(cls, label: Label, children: tuple[()]) -> "Unread":
        return cls(label)

    def __repr__(self) -> str:
        return f"Unread({self.label.name})"

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # Copying and pickling ask before there is a label.
            raise AttributeError(attribute)
        raise _NoSuchAttribute(self.label.complaint)


def _refuse(self: Unread, *arguments: Any, **keywords: Any) -> NoReturn:
    raise SetupError(self.label.complaint)


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_USES = (
    "eq ne lt le gt ge hash neg pos abs invert round bool int float complex index "
    "len iter contains getitem call array jax_array"
)
for _use in _OPERATORS.split():
    setattr(Unread, f"__{_use}__", _refuse)
    setattr(Unread, f"__r{_use}__", _refuse)
for _use in _OTHER_USES.split():
    setattr(Unread, f"__{_use}__", _refuse)


def labels_in(tree: PyTree) -> list[Label]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Unread))
    return [node.label for node in nodes if isinstance(node, Unread)]


# What `vmap`, `filter_vmap` and `scan` say when they are given a pytree without leaves, and
# what `lax` and indexing say to an object that is no array yet.
_TURNED_AWAY = re.compile(
    "at least one non-None value|at least one argument containing an array"
    "|Cannot resolve batch dimension|no values to scan over|__jax_array__"
)


@contextlib.contextmanager
def explaining_unread(arguments: PyTree) -> Iterator[None]:
    """Names the unread entry, where a library turned it away without touching it.

    Args:
        arguments: Those of the hook that is called inside.
    """
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        labels = labels_in(arguments)
        text = str(error)
        named = [label for label in labels if f"Unread({label.name})" in text]
        if labels and (Unread.__name__ in text or _TURNED_AWAY.search(text)):
            raise SetupError(" ".join(label.complaint for label in named or labels)) from error
        for label in labels:
            error.add_note(f"In case the hook used it: {label}")
        raise
