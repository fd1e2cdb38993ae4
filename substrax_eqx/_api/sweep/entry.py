"""Training the members of a grid: in turn, or in stacks."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from ..._core.errors import SetupError, carrying
from ..._core.numbers import is_count
from ..._data.validation import set_names
from ..._experiment.chosen import choose_settings
from ..._experiment.experiment import Experiment, Model
from ..._experiment.settings import Settings
from ..._progress.monitor import Monitor
from ..._progress.snapshot import Snapshot
from ..assembly.loop import Session
from ..assembly.plan import Plan, check_experiment
from ..run import Run, Training
from .grid import Grid
from .result import Sweep, on_host
from .stack import train_stacked
from .stacking import obstacle_to_stacking, results_fit, stack_size


def sweep(
    experiment: Experiment[Model],
    loader: object = None,
    over: Mapping[str, Any] | None = None,
    *,
    parallel: int | None = None,
    **settings: Unpack[Settings],
) -> Sweep[Model]:
    """Trains every combination of the values in `over`. A member that diverges stops alone.

    Args:
        experiment: What each member varies.
        loader: As for `train`.
        over: Lists of values, for `seed` or for any key that a schedule could have. A
            `learning_rate` rescales a scheduled curve by `value / base rate`.
        parallel: How many members train at once, under `vmap`. By default it is chosen from the
            size of the step and of the device's memory.
        **settings: As for `train`. Each member writes to a folder of `run_dir` that is named by
            its values, such as `learning_rate=0.01,seed=0`.

    Returns:
        The runs, with the last key of `over` varying fastest.

    Raises:
        SetupError: For a key or value that cannot be swept, before any member trains.
        BaseException: As for `train`. It carries the members that had finished as `.runs`.

    Example:
        ```python
        runs = sx.sweep(Digits(), loader, {"learning_rate": [1e-3, 1e-2], "seed": range(3)})
        print(runs, runs.best())
        ```
    """
    check_experiment(experiment)
    chosen = choose_settings(experiment, settings)
    grid = Grid(experiment, loader, chosen, over)
    if chosen.values["loggers"]:
        raise SetupError(
            "A logger records one run. For a sweep, pass run_dir= and read each log there."
        )
    if parallel is not None and not is_count(parallel):
        raise SetupError(f"parallel must be an integer > 0, not {parallel!r}.")

    monitor = None
    if chosen.values["val"] is not None or chosen.values["monitor"] is not None:
        monitor = Monitor.of(chosen.values["monitor"], set_names(chosen.values["val"]))
    points = [{str(key): key.value for key in point} for point in grid.points]
    is_chosen = chosen.values["monitor"] is not None
    runs: list[Run[Model]] = []
    try:
        runs.extend(_trained(grid, parallel))
    except BaseException as error:
        carrying(error, runs=Sweep(runs, points, monitor, is_chosen))
        raise
    return Sweep(runs, points, monitor, is_chosen)


def _trained(grid: Grid, parallel: int | None) -> Iterator[Run[Any]]:
    """The members in order. Each part is set up only when its turn comes."""
    started = time.monotonic()
    count = len(grid.points)
    waiting = [grid.member(0)]
    size = _part_size(waiting[0][0], count, parallel)
    stay_on_device = results_fit(waiting[0][0], count)
    done = 0
    while done < count:
        waiting += map(grid.member, range(done + len(waiting), min(count, done + size)))
        together = len(waiting) if _are_alike(waiting) else 1
        while waiting:
            done += together
            title = f"{type(grid.experiment).__name__} {done} of {count}"
            session = Session.of(waiting[0][0], title=title, started=started)
            if together > 1:
                runs = train_stacked(waiting, size, session)
            else:
                runs = [Training(*waiting[0], session).finish(may_diverge=True)]
            del waiting[:together]
            yield from runs if stay_on_device else map(on_host, runs)


def _part_size(plan: Plan, count: int, parallel: int | None) -> int:
    obstacle = obstacle_to_stacking(plan)
    if obstacle and (parallel or 1) > 1:
        raise SetupError(f"parallel={parallel} cannot be combined with {obstacle}. Leave it out.")
    size = 1 if obstacle else min(count, parallel or stack_size(plan, count))
    if size < count and not plan.data.source.rewinds:
        raise SetupError("This sweep reads the loader several times, so it cannot be one-shot.")
    return size


def _are_alike(starts: Sequence[tuple[Plan, Snapshot]]) -> bool:
    """Whether they have one program, and stand at one step."""
    programs = {plan.training.for_block(plan.data.source.first).key for plan, _ in starts}
    places = {(start.progress.step, start.progress.offset) for _, start in starts}
    return len(programs) == 1 and len(places) == 1
