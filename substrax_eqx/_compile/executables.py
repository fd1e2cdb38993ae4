"""The process-wide cache of executables, bounded in number and in bytes."""

import collections
import dataclasses
import weakref
from collections.abc import Hashable

import jax

MOST_EXECUTABLES = 64
MOST_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Executable:
    """A compiled program, with what the cache must know of it."""

    compiled: jax.stages.Compiled
    kind: str  # Such as "the training step".
    size: int  # The bytes of its lowered text, which holds every array that is built into it.


class ExecutableCache:
    """Finds any executable that a run still holds, and keeps those used last for later runs."""

    def __init__(self) -> None:
        self._alive = weakref.WeakValueDictionary[Hashable, Executable]()
        self._kept = collections.OrderedDict[Hashable, Executable]()  # The oldest comes first.

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, key: Hashable) -> Executable | None:
        return self._alive.get(key)

    def keep(self, key: Hashable, executable: Executable) -> None:
        """Notes it as the one used last, and lets go of what no longer fits."""
        self._alive[key] = executable
        self._kept[key] = executable
        self._kept.move_to_end(key)
        while len(self._kept) > MOST_EXECUTABLES:
            self._kept.popitem(last=False)

        # The last of each kind stays however large it is, so a repeated run compiles nothing.
        last_of_kind = {kept.kind: kept for kept in self._kept.values()}
        room = MOST_BYTES
        for kept_key, kept in reversed(list(self._kept.items())):
            if kept is last_of_kind[kept.kind]:
                continue
            if kept.size <= room:
                room -= kept.size
            else:
                del self._kept[kept_key]
