"""The progress bar."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..._core.names import validation_losses
from ..._progress.history import History
from ..._progress.snapshot import Progress
from ...loggers import Outcome
from ..live_run import LiveRun
from ..observer import Observer

Advance: TypeAlias = Callable[[Progress], None]
_REFRESH_SECONDS = 0.2
_SMOOTHED_STEPS = 20


class Bar(Observer):
    """Shows how far training is. The members of a stack share one, which follows the furthest.

    Args:
        title: The text before the bar.
        is_shown: `None` shows it in terminals and notebooks.
    """

    def __init__(self, title: str, is_shown: bool | None) -> None:
        self._title = title
        self._is_shown = is_shown
        self._advance: Advance | None = None
        self._step = -1

    def open(self, run: LiveRun, resources: contextlib.ExitStack) -> None:
        if self._advance is None:
            bar = _progress_bar(self._title, run.step, run.total_steps, self._is_shown)
            self._advance = resources.enter_context(bar)

    def meanwhile(self, run: LiveRun) -> None:
        if self._advance is not None and run.step > self._step:
            self._step = run.step
            self._advance(run.progress)

    def close(self, run: LiveRun, outcome: Outcome) -> None:
        self.meanwhile(run)


@contextlib.contextmanager
def _progress_bar(title: str, done: int, total: int, shown: bool | None) -> Iterator[Advance]:
    if shown is None:
        shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not shown:
        yield lambda progress: None
        return

    from rich import progress as rich  # Slow to import.
    from rich.console import Console
    from rich.table import Column

    # In a narrow terminal the title and the bar give way, and the numbers stay whole.
    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False, table_column=Column()),
        rich.BarColumn(),
        rich.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        rich.TimeRemainingColumn(
            compact=True, elapsed_when_finished=True, table_column=Column(no_wrap=True)
        ),
        rich.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # Its thread would compete with the loop for the interpreter.
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    latest = None
    drawn_at = 0.0

    def draw() -> None:
        if latest is not None and "loss" in latest.history:
            bar.update(task, completed=latest.step)
            bar.update(task, status=status(latest.history, bar.tasks[0].speed))
            refresh()

    def advance(progress: Progress) -> None:
        nonlocal latest, drawn_at
        latest = progress
        if progress.step > done and time.monotonic() > drawn_at + _REFRESH_SECONDS:
            draw()
            drawn_at = time.monotonic()

    with _on_screen(bar) as refresh:
        try:
            yield advance
        finally:
            draw()


@contextlib.contextmanager
def _on_screen(bar: Any) -> Iterator[Callable[[], None]]:
    """In a notebook rich would use a widget, which needs ipywidgets and is blank once saved."""
    if bar.console.is_jupyter:
        display = importlib.import_module("IPython.display").display
        handle = display(bar.make_tasks_table(bar.tasks), display_id=True)
        yield lambda: handle.update(bar.make_tasks_table(bar.tasks))
    else:
        with bar:
            yield bar.refresh


def status(history: History, steps_per_second: float | None) -> str:
    parts = [_rate(steps_per_second)] if steps_per_second else []
    recent = history["loss"][-_SMOOTHED_STEPS:]
    if len(finite := recent[np.isfinite(recent)]):  # Skipped steps do not blank it.
        parts.append(f"loss {finite.mean(dtype=float):.3g}")
    if losses := validation_losses(history):
        parts.append(f"val {history[losses[0]][-1]:.3g}")
    return "  ".join(parts)


def _rate(steps_per_second: float) -> str:
    if steps_per_second < 1:
        return f"{1 / steps_per_second:.1f} s/step"
    if steps_per_second >= 10_000:
        return f"{steps_per_second / 1000:.0f}k steps/s"
    return f"{steps_per_second:.{0 if steps_per_second >= 100 else 1}f} steps/s"
