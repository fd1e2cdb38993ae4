"""A grid of runs on one compiled program."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from ._data.array_loader import is_count
from ._errors import SetupError, carrying
from ._experiment.describe import shown
from ._experiment.experiment import Experiment
from ._loop.driver import Driver
from ._plan.grid import Grid, obstacle_to_stacking, results_fit, stack_size
from ._plan.plan import Plan, check_experiment
from ._plan.settings import read_settings
from ._run import Run, as_html, as_run
from ._snapshot import Snapshot
from ._store.resume import open_directory
from ._text import table


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep(Sequence[Run]):
    """The runs of a sweep, in `itertools.product` order. Printing it gives a table."""

    _runs: Sequence[Run]
    points: Sequence[Mapping[str, Any]]
    """Each run's value for each swept key."""
    _ranked_by: tuple[str, str]

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | Sequence[Run]:
        if isinstance(index, slice):
            return list(map(_on_device, self._runs[index]))
        return _on_device(self._runs[index])

    def __len__(self) -> int:
        return len(self._runs)

    def best(self) -> Run:
        """The member whose `monitor` ended best, or without `val` its training loss.

        A member that diverged is never the best.
        """
        if (index := self._best_index()) is None:
            raise SetupError(f"No member of this sweep has a finite {self._ranked_by[0]}.")
        return self[index]

    def table(self) -> str:
        """A row for each member: its values, its result, and why it stopped."""
        best = self._best_index()
        rows = [
            [
                f"{i}{' *' * (i == best)}",
                *(shown(value, key, run._task.experiment) for key, value in point.items()),
                f"{self._score(run):.4g}",
                f"{run.step:,}",
                str(run.stop_reason),
            ]
            for i, (point, run) in enumerate(zip(self.points, self._runs, strict=False))
        ]
        return table(["run", *self.points[0], self._ranked_by[0], "step", "stopped"], rows)

    __repr__ = table

    def _repr_html_(self) -> str:
        return as_html(self.table())

    def _score(self, run: Run) -> float:
        name = self._ranked_by[0]
        values = run.history.get(name, np.empty(0))
        if run.stop_reason == "diverged" or not len(values):
            return math.nan
        # One batch's loss is noise, so the last twentieth of the run stands for it.
        return float(values[-(len(values) // 20 + 1) :].mean() if name == "loss" else values[-1])

    def _best_index(self) -> int | None:
        sign = 1 if self._ranked_by[1] == "min" else -1
        scores = {i: sign * self._score(run) for i, run in enumerate(self._runs)}
        return min(
            (i for i in scores if math.isfinite(scores[i])), key=scores.__getitem__, default=None
        )


def sweep(
    experiment: Experiment,
    loader: Any = None,
    over: Mapping[str, Any] | None = None,
    *,
    parallel: int | None = None,
    **settings: Any,
) -> Sweep:
    """Trains every combination of the values in `over`. A member that diverges stops alone.

    Args:
        over: Lists of values, for `seed` or for any key that a schedule could have. A
            `learning_rate` rescales a scheduled curve by `value / base rate`.
        parallel: How many members train at once, under `vmap`. By default it is chosen from the
            size of the step and of the device's memory.
        **settings: As for `train`. Each member writes to a folder of `run_dir` that is named by
            its values, such as `learning_rate=0.01,seed=0`.

    An exception, Ctrl-C's too, carries the members that had finished as `.runs`.
    """
    check_experiment(experiment)
    grid = Grid(experiment, loader, *read_settings(experiment, settings), Grid.points_of(over))
    if grid.settings.loggers:
        raise SetupError(
            "A logger records one run. For a sweep, pass run_dir= and read each log there."
        )
    if parallel is not None and not is_count(parallel):
        raise SetupError(f"parallel must be an integer > 0, not {parallel!r}.")

    name, mode = grid.settings.monitored
    ranked_by = ("loss", "min") if grid.settings.val is None else (f"val/{name}", mode)
    points = [{str(key): key.value for key in point} for point in grid.points]
    runs: list[Run] = []
    try:
        runs.extend(_trained(grid, parallel))
    except BaseException as error:
        carrying(error, runs=Sweep(runs, points, ranked_by))
        raise
    return Sweep(runs, points, ranked_by)


def _trained(grid: Grid, parallel: int | None) -> Iterator[Run]:
    """The members in order. Each part is set up only when its turn comes."""
    count, starts = len(grid.points), [grid.member(0)]
    size, stay = _part_size(*starts[0], count, parallel), results_fit(*starts[0], count)

    def trained(part: list[tuple[Plan, Snapshot]], title: str) -> list[Run]:
        driver = Driver(part, as_run, stacked=size if len(part) > 1 else None)
        runs = driver.train(title=title, may_diverge=True)
        return runs if stay else list(map(_on_host, runs))

    for done in range(0, count, size):
        starts += map(grid.member, range(done + len(starts), min(count, done + size)))
        starts = [open_directory(*start) for start in starts]
        together = len(starts) if size > 1 and _are_alike(starts) else 1
        while starts:
            done += together
            title = f"{type(grid.experiment).__name__} {done} of {count}"
            yield from trained(starts[:together], title)
            del starts[:together]


def _part_size(plan: Plan, start: Snapshot, count: int, parallel: int | None) -> int:
    if (obstacle := obstacle_to_stacking(plan, start)) and (parallel or 1) > 1:
        raise SetupError(f"parallel={parallel} cannot be combined with {obstacle}. Leave it out.")
    size = 1 if obstacle else min(count, parallel or stack_size(plan, start, count))
    if size < count and not plan.feed.rewinds:
        raise SetupError("This sweep reads the loader several times, so it cannot be one-shot.")
    return size


def _on_host(run: Run) -> Run:
    def offloaded(snapshot: Snapshot) -> Snapshot:
        best = snapshot.progress.best and offloaded(snapshot.progress.best)
        state = run._task.placement.offloaded(snapshot.state)
        return Snapshot(state, dataclasses.replace(snapshot.progress, best=best))

    return dataclasses.replace(run, _snapshot=offloaded(run._snapshot))


def _on_device(run: Run) -> Run:
    state, progress = run._snapshot
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(state)):
        return run
    state = run._task.placement.restored(state, run._trainable.training.carry_types.state)
    return dataclasses.replace(run, _snapshot=Snapshot(state, progress))


def _are_alike(starts: Sequence[tuple[Plan, Snapshot]]) -> bool:
    """Whether they have one program, and stand at one step."""
    kinds = {(plan.training.for_block(plan.feed.first).key, s.progress.step) for plan, s in starts}
    return len(kinds) == 1
