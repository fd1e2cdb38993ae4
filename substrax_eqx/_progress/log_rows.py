"""The rows of a log, read from a history."""

import collections

import numpy as np

from .._core.names import is_of_each_step
from .history import History


def rows_of(
    history: History, after: int, every: int, last_step: int | None = None
) -> dict[int, dict[str, float]]:
    """By step, those beyond `after`: each `every`-th step, each rarer value, and `last_step`."""
    rows: dict[int, dict[str, float]] = collections.defaultdict(dict)
    for name, series in history.series.items():
        start = np.searchsorted(series.steps, after, side="right")
        steps = series.steps[start:]
        values = series.values[start:]
        if values.ndim == 1 and values.dtype.kind != "c":
            wanted = slice(None)
            if is_of_each_step(name):
                wanted = (steps % every == 0) | (steps == last_step)
            numbers = values[wanted].astype(float).tolist()
            for step, value in zip(steps[wanted].tolist(), numbers, strict=True):
                rows[step][name] = value
    return rows
