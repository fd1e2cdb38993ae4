"""Figures, on matplotlib. This module is imported only when one is asked for."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from ._history import History

_MOST_POINTS = 2000


def plot_history(history: History, names: Sequence[str]) -> Figure:
    panels = collections.defaultdict(list)
    for name in names:
        if history[name].ndim == 1:
            title = name.removeprefix("val/")
            panels["learning_rate" if title.startswith("learning_rate") else title].append(name)
    columns = min(3, len(panels)) or 1
    rows = math.ceil(len(panels) / columns) or 1
    figure = pyplot.figure(figsize=(3.8 * columns, 2.8 * rows), layout="constrained")
    for i, (title, members) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, i, xlabel="step")
        axes.set_title(title, parse_math=False)
        for name in members:
            steps, values = _thinned(history.steps(name)), _thinned(np.real(history[name]))
            axes.plot(steps, values, marker="." if len(steps) < 50 else None, linewidth=1.2)
        drawn = np.concatenate([np.real(history[name]) for name in members]).astype(float)
        drawn = drawn[np.isfinite(drawn)]
        if title.startswith("loss") and drawn.size and drawn.max() > 30 * drawn.min() > 0:
            axes.set_yscale("log")
        if len(members) > 1:
            for text in axes.legend(members, frameon=False, fontsize="small").get_texts():
                text.set_parse_math(False)
    return _shown_once(figure)


def plot_range_test(rates: np.ndarray, losses: np.ndarray, suggestion: float) -> Figure:
    figure = pyplot.figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="smoothed loss")
    axes.plot(rates, losses)
    axes.axvline(suggestion, color="C1", linestyle="--", label=f"suggestion: {suggestion:.2g}")
    span = losses[0] - losses.min()
    if span > 0:
        axes.set_ylim(losses.min() - span / 10, losses[0] + span / 2)
    axes.legend(frameon=False)
    return _shown_once(figure)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Means over equal stretches, where there are more points than a panel can show."""
    starts = np.arange(0, len(values), len(values) // _MOST_POINTS + 1)
    sizes = np.diff(starts, append=len(values))
    return np.add.reduceat(values.astype(float), starts) / sizes if len(values) else values


def _shown_once(figure: Figure) -> Figure:
    """A notebook shows the returned figure, and would show it again if pyplot still held it."""
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    return figure
