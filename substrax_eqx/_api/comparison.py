"""Several runs side by side."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._core.errors import SetupError, did_you_mean, import_extra
from .._core.text import table
from .._experiment.describe import shown
from .._experiment.markers import fields_of
from .._experiment.settings import SETTINGS
from .._progress.history import History
from .._store.fields import plain_value, record_of
from .run import Run, as_html
from .saved import read

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Runs differ in these as a matter of course, and their results do not depend on them.
_INCIDENTAL = ("run_dir", "resume", "progress", "log_every", "checkpoint_every", "keep")
_ABSENT = "-"


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One run, whether it is in memory or on the disk."""

    label: str
    step: int
    values: Mapping[str, str]  # Its fields, its settings and its optimizer's numbers, as text.
    history: History


class Comparison:
    """A table of runs, with the fields in which they differ and their last scores."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = entries

    def table(self) -> str:
        """A row for each run. This is also what printing gives."""
        entries = self._entries
        names = dict.fromkeys(name for entry in entries for name in entry.values)
        differing = [n for n in names if len({entry.values.get(n) for entry in entries}) > 1]
        series = dict.fromkeys(name for entry in entries for name in entry.history)
        scores = [name for name in series if name == "loss" or name.startswith(("val/", "train/"))]
        rows = []
        for entry in entries:
            values = [entry.values.get(name, _ABSENT) for name in differing]
            last = [_last(entry.history, name) for name in scores]
            rows.append([entry.label, *values, f"{entry.step:,}", *last])
        return table(["run", *differing, "step", *scores], rows)

    __repr__ = table

    def _repr_html_(self) -> str:
        return as_html(self.table())

    def plot(self, name: str = "loss") -> "Figure":
        """Draws one series of every run that has it. It needs the extra `plot`.

        Args:
            name: A name in the histories, such as `"val/loss"`.

        Raises:
            KeyError: No run has that series.
        """
        histories = {e.label: e.history for e in self._entries if name in e.history}
        if not histories:
            known = {series for entry in self._entries for series in entry.history}
            raise KeyError(f"No run has {name!r}.{did_you_mean(name, known)}")
        plots = import_extra("substrax_eqx._progress.plots", "plot")
        return plots.plot_runs(histories, name)


def compare(runs: Iterable[Run[Any] | str | os.PathLike[str]]) -> Comparison:
    """Puts runs side by side.

    Args:
        runs: `Run`s, run directories, or both. A `Sweep` is such a list.

    Returns:
        What prints as one row for each, and can plot a series of all.

    Raises:
        SetupError: There are none, or a directory holds no run.

    Example:
        ```python
        print(sx.compare(glob.glob("runs/*")))
        ```
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given:
        raise SetupError("compare was given no run. Check the pattern or the list.")
    entries = [
        _of_run(run, i) if isinstance(run, Run) else _of_directory(run)
        for i, run in enumerate(given)
    ]
    counts = collections.Counter(entry.label for entry in entries)
    for i, entry in enumerate(entries):
        if counts[entry.label] > 1:
            entries[i] = dataclasses.replace(entry, label=f"{entry.label} ({i})")
    return Comparison(entries)


def _of_run(run: Run[Any], index: int) -> _Entry:
    description = run._source.past.description
    experiment = run._evaluator.experiment
    names = fields_of(type(experiment))
    fields = {name: plain_value(record_of(experiment, name, description.run_id)) for name in names}
    settings = {name: value for name, value in description.settings.items() if name in SETTINGS}
    return _Entry(
        str(index), run.step, _as_text(fields | settings, description.choices), run.history
    )


def _of_directory(directory: str | os.PathLike[str]) -> _Entry:
    saved = read(directory)
    choices = saved._latest.description.choices if saved._latest else {}
    values = _as_text(saved.fields | saved.settings, choices)
    return _Entry(os.fspath(directory), saved.step, values, saved.history)


def _as_text(values: Mapping[str, object], choices: Mapping[str, str]) -> dict[str, str]:
    text = {
        name: value if isinstance(value, str) else shown(value)
        for name, value in values.items()
        if name not in _INCIDENTAL
    }
    for name, value in choices.items():
        if "." in name or name.startswith(("schedule ", "the optimizer")):
            text[name.removeprefix("default.")] = value
    return text


def _last(history: History, name: str) -> str:
    if name not in history or not len(history[name]):
        return _ABSENT
    return f"{history[name][-1]:.4g}"
