"""Figures, on matplotlib. This module is imported only when one is asked for."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._core.names import TRAINING, VALIDATION, validation_losses
from .history import History

_MOST_POINTS = 2000
_MOST_LINES = 10  # Of one series of arrays, such as scheduled class weights.


def plot_history(history: History, names: Sequence[str]) -> Figure:
    panels = collections.defaultdict(list)
    sets = [loss.removesuffix("loss") for loss in validation_losses(history)]
    for name in names:
        panels[_quantity(name, sets)].append(name)
    columns = 2 if len(panels) == 4 else min(3, len(panels)) or 1
    rows = math.ceil(len(panels) / columns) or 1
    figure = pyplot.figure(figsize=(3.8 * columns, 2.8 * rows), layout="constrained")
    for i, (title, members) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, i, xlabel="step")
        axes.set_title(title if len(members) > 1 else members[0], parse_math=False)
        _draw(axes, history, members, may_be_log=title.startswith("loss"))
    return _shown_once(figure)


def _quantity(name: str, sets: Sequence[str]) -> str:
    """Series share a panel if they measure one thing: on several sets, or in several groups."""
    if name.startswith("learning_rate/"):
        return "learning_rate"
    for prefix in (*sets, VALIDATION, TRAINING):
        if name.startswith(prefix):
            return name.removeprefix(prefix)
    return name


def _draw(axes: Axes, history: History, names: Sequence[str], may_be_log: bool) -> None:
    handles = [_line(axes, history, name) for name in names]
    if may_be_log:
        _use_log_if_wide(axes)
    if len(names) > 1:
        groups = {"learning_rate": "default"}
        labels = [groups.get(name, name.removeprefix("learning_rate/")) for name in names]
        _legend(axes, handles, labels)


def _line(axes: Axes, history: History, name: str) -> Line2D:
    steps = history.steps(name)
    values = np.real(history[name]).reshape(len(steps), -1)[:, :_MOST_LINES]
    marker = "." if len(steps) < 50 else None
    return axes.plot(_thinned(steps), _thinned(values), marker=marker, lw=1.2)[0]


def _use_log_if_wide(axes: Axes) -> None:
    if axes.dataLim.y1 > 30 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")


def _legend(axes: Axes, handles: Sequence[Line2D], labels: Sequence[str]) -> None:
    for text in axes.legend(handles, labels, frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)


def plot_runs(histories: Mapping[str, History], name: str) -> Figure:
    """One series of several runs, by their labels."""
    figure = pyplot.figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.set_title(name, parse_math=False)
    handles = [_line(axes, history, name) for history in histories.values()]
    if "loss" in name.split("/"):
        _use_log_if_wide(axes)
    _legend(axes, handles[:_MOST_LINES], list(histories)[:_MOST_LINES])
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
    """Means of the finite values in equal stretches, where a panel cannot show every point."""
    starts = np.arange(0, len(values), len(values) // _MOST_POINTS + 1)
    finite = np.isfinite(values := values.astype(float))
    totals = np.add.reduceat(np.where(finite, values, 0), starts)
    with np.errstate(invalid="ignore"):  # A stretch with none is a gap.
        return totals / np.add.reduceat(finite.astype(int), starts)


def _shown_once(figure: Figure) -> Figure:
    """A notebook shows the returned figure, and would show it again if pyplot still held it."""
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    return figure
