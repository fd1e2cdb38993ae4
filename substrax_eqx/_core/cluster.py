"""The processes that train one run together, and how they agree on what to do next."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from .checksums import digest
from .errors import SetupError

Record = TypeVar("Record")

_MOST_INTEGERS = 31  # In one record.
_KNOWN_TO_ALL = "_known_to_all_processes"


class Cluster:
    """A run in one process, which agrees with itself at no cost.

    Every process of a run must call the same methods in the same order.

    Attributes:
        is_alone: Whether there is no other process to keep in step with.
        is_leader: Whether this is the process that writes logs and files.
    """

    is_alone = True
    is_leader = True

    def agree(self, record: Record) -> list[Record]:
        """Each process's record: an integer or a bool, or a tuple of them, best a named one."""
        return [record]

    def any(self, flag: bool) -> bool:
        """Whether the flag is true in any process."""
        return any(self.agree(flag))

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If the block fails in one process, it fails in the others when they next agree."""
        return contextlib.nullcontext()

    def check_same(self, facts: Mapping[str, PyTree]) -> None:
        """Refuses processes that differ in any of these, where they would hang or drift apart."""


class Processes(Cluster):
    """A run in all of JAX's processes."""

    is_alone = False

    def __init__(self) -> None:
        self.is_leader = jax.process_index() == 0

    def agree(self, record: Record) -> list[Record]:
        values, structure = jax.tree.flatten(record)
        rows, failures = _exchanged(values, has_failed=False)
        if any(failures):
            raise _known_to_all(failed_elsewhere(failures))
        return [structure.unflatten(row[: len(values)]) for row in rows]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if _KNOWN_TO_ALL not in vars(error):
                _exchanged([], has_failed=True)
                _known_to_all(error)
            raise
        self.agree(())

    def check_same(self, facts: Mapping[str, PyTree]) -> None:
        first, *others = self.agree([digest(tree) for tree in facts.values()])
        for i, name in enumerate(facts):
            for number, other in enumerate(others, start=1):
                if other[i] != first[i]:
                    raise SetupError(f"Processes 0 and {number} differ in {name}, and must not.")


def failed_elsewhere(failures: Sequence[bool]) -> RuntimeError:
    """The error of a process that stops because of another. `failures` has a flag for each."""
    culprit = list(failures).index(True)
    return RuntimeError(f"Process {culprit} failed, so this one stops too. See its error.")


def _exchanged(values: Sequence[int], *, has_failed: bool) -> tuple[list[list[int]], list[bool]]:
    """All rows have one length, so that a failure can answer whichever exchange comes next."""
    padding = [0] * (_MOST_INTEGERS - len(values))
    rows = multihost_utils.process_allgather(np.array([*values, *padding, has_failed], np.int32))
    return rows[:, :-1].tolist(), rows[:, -1].astype(bool).tolist()


def _known_to_all(error: BaseException) -> BaseException:
    vars(error)[_KNOWN_TO_ALL] = True
    return error
