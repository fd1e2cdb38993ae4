"""What a run has recorded: named series of values, each with its steps."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._core.errors import did_you_mean, import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(eq=False)
class _Buffer:
    steps: np.ndarray
    values: Any
    used: int


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """An immutable prefix of a buffer that grows by doubling, so extending it is cheap."""

    buffer: _Buffer
    length: int

    @classmethod
    def of(cls, steps: np.ndarray, values: Any) -> "Series":
        return cls(_Buffer(steps, values, len(steps)), len(steps))

    @property
    def steps(self) -> np.ndarray:
        return self._prefix(self.buffer.steps)

    @property
    def values(self) -> np.ndarray:
        return self._prefix(self.buffer.values)

    def _prefix(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray) or array.shape[:1] != self.buffer.steps.shape:
            return array  # The result of a `jax.tree.map` over the history.
        view = array[: self.length]
        view.flags.writeable = False
        return view

    def extended(self, steps: np.ndarray, values: np.ndarray) -> "Series":
        buffer, end = self.buffer, self.length + len(steps)
        # A buffer that was extended past this prefix belongs to a later run.
        if buffer.used != self.length or end > len(buffer.steps):
            shape = (2 * end, *values.shape[1:])
            buffer = _Buffer(np.empty(2 * end, np.int64), np.empty(shape, values.dtype), 0)
            buffer.steps[: self.length], buffer.values[: self.length] = self.steps, self.values
        buffer.steps[self.length : end], buffer.values[self.length : end] = steps, values
        buffer.used = end
        return Series(buffer, end)


@jax.tree_util.register_pytree_with_keys_class
class History(Mapping[str, np.ndarray]):
    """A read-only mapping from a name to its values, and a pytree of those arrays."""

    def __init__(self, series: Mapping[str, Series] | None = None) -> None:
        self.series = dict(series or {})

    def __getitem__(self, name: str) -> np.ndarray:
        return self._find(name).values

    def __contains__(self, name: object) -> bool:
        return name in self.series

    def __iter__(self) -> Iterator[str]:
        return iter(self.series)

    def __len__(self) -> int:
        return len(self.series)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return NotImplemented
        return self.keys() == other.keys() and all(
            np.array_equal(self.steps(name), other.steps(name))
            and np.array_equal(self[name], other[name], equal_nan=True)
            for name in self
        )

    def __repr__(self) -> str:
        return f"History({', '.join(f'{k}: {v.length}' for k, v in self.series.items())})"

    def steps(self, name: str) -> np.ndarray:
        """The step of each entry of `history[name]`."""
        return self._find(name).steps

    def plot(self, *names: str) -> "Figure":
        """Draws these series, or all of them. It needs the extra `plot`."""
        return import_extra("substrax_eqx._progress.plots", "plot").plot_history(
            self, names or tuple(self)
        )

    def extended(self, steps: np.ndarray, columns: Mapping[str, np.ndarray]) -> "History":
        series = dict(self.series)
        for name, values in columns.items():
            known = series.get(name) or Series.of(steps[:0], values[:0])
            series[name] = known.extended(steps, values)
        return History(series)

    def ends_at(self, name: str, step: int) -> bool:
        """Whether the last entry of this name is that step's."""
        series = self.series.get(name)
        return series is not None and series.length > 0 and series.steps[-1] == step

    def at(self, step: int) -> dict[str, np.ndarray]:
        """The entries recorded at one step."""
        found = {name: (s, np.searchsorted(s.steps, step)) for name, s in self.series.items()}
        return {
            k: s.values[i] for k, (s, i) in found.items() if i < s.length and s.steps[i] == step
        }

    def _find(self, name: str) -> Series:
        if name not in self.series:
            raise KeyError(f"No {name!r} among {list(self)}.{did_you_mean(str(name), self)}")
        return self.series[name]

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = sorted(self)
        children = [(jax.tree_util.DictKey(name), self[name]) for name in names]
        return children, tuple((name, _compact(self.steps(name))) for name in names)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "History":
        pairs = zip(static, children, strict=True)
        return cls({name: Series.of(np.asarray(steps, np.int64), v) for (name, steps), v in pairs})


def _compact(steps: np.ndarray) -> range | tuple[int, ...]:
    if len(steps) and steps[-1] - steps[0] == len(steps) - 1:
        return range(steps[0], steps[-1] + 1)
    return tuple(steps.tolist())
