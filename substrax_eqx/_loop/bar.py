"""The progress bar."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from .._snapshot import Progress

Advance: TypeAlias = Callable[[Progress], None]
_REFRESH_SECONDS = 0.2


@contextlib.contextmanager
def progress_bar(title: str, done: int, total: int, shown: bool | None) -> Iterator[Advance]:
    if shown is None:
        shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not shown:
        yield lambda progress: None
        return

    from rich import progress as rich  # Slow to import.
    from rich.console import Console

    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        rich.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # Its thread would compete with the loop for the interpreter.
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    latest, drawn_at = None, 0.0

    def draw() -> None:
        if latest is not None and "loss" in latest.history:
            bar.update(task, completed=latest.step)
            speed = bar.tasks[0].speed
            parts = [f"{speed:,.{0 if speed > 100 else 1}f} steps/s"] if speed else []
            parts.append(f"loss {latest.history['loss'][-20:].mean():.3g}")
            if "val/loss" in latest.history:
                parts.append(f"val {latest.history['val/loss'][-1]:.3g}")
            bar.update(task, status="  ".join(parts), refresh=True)

    def advance(progress: Progress) -> None:
        nonlocal latest, drawn_at
        latest = progress
        if progress.step > done and time.monotonic() > drawn_at + _REFRESH_SECONDS:
            draw()
            drawn_at = time.monotonic()

    with bar:
        try:
            yield advance
        finally:
            draw()
