"""Going on from where a run stood, under a new plan. A resume and `replace` both end here."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._core.errors import SetupError, differences
from ..._data.sources import BatchSource
from ..._data.stream import Bookmark
from ..._progress.monitor import Standing
from ..._progress.position import DataShape
from ..._progress.snapshot import Progress, Snapshot
from ..._step.state import TrainState
from ..._store import tagged_json
from ..._store.description import RunDescription
from ..._store.migration import UNKNOWN
from .description import data_shape, in_todays_terms, run_description
from .plan import Plan, RunData

_MOST_CHANGES_SHOWN = 5
_OF_NO_STEP = ("the horizon", "the validation data")  # A change of these alters no gradient.


class Past(NamedTuple):
    """A run at one step, apart from the plan that it had."""

    description: RunDescription
    snapshot: Snapshot


def refuse_changes(subject: str, changes: Sequence[str], advice: str) -> None:
    """Raises `SetupError` if there are any."""
    if changes:
        left = len(changes) - _MOST_CHANGES_SHOWN
        more = f" And {left} more." if left > 0 else ""
        raise SetupError(f"{subject}: {'; '.join(changes[:_MOST_CHANGES_SHOWN])}.{more} {advice}")


def placed_in_data(
    progress: Progress, old: DataShape, data: RunData, accum: int, *, is_new_loader: bool = False
) -> Progress:
    """The progress with its place in terms of this data.

    Args:
        progress: Where the run stood.
        old: How it cut its data then.
        data: What it reads now.
        accum: Batches in a step now.
        is_new_loader: Whether a loader that starts with another batch holds other data. Otherwise
            it may be the same one, with a shuffle that is yet to be put back.
    """
    new = data_shape(data, accum)
    offset = progress.offset.converted(progress.step, old, new)
    saved = progress.bookmark
    start = data.source.start
    if start is None:
        return dataclasses.replace(progress, offset=offset, bookmark=None)

    is_told_by_start = is_new_loader or isinstance(data.loader, list | tuple)
    starts_alike = saved is not None and saved.origin_digest == start.origin_digest
    if saved is not None and old.has_batches_of(new) and (starts_alike or not is_told_by_start):
        return dataclasses.replace(progress, offset=offset, bookmark=_with_secrets(saved, start))
    if saved is None and old.has_batches_of(new) and not (is_new_loader or old.is_indexed):
        # The processes differ in number, and the shares still add up to the same batches.
        return dataclasses.replace(progress, offset=offset, bookmark=None)

    is_recut = saved is not None and old.rows != new.rows
    if new.batches is not None:
        epoch = offset.position(progress.step, accum) // new.batches
        opening = epoch * new.batches
    elif saved is not None and is_recut and old.rows and new.rows:
        epoch = opening = saved.epoch  # Without a length, any count that grows will do.
        served = saved.served + progress.offset.position(progress.step, old.accum) - saved.position
        offset = offset.moved(progress.step, accum, opening + served * old.rows // new.rows)
    else:  # Other data that has no epochs starts at its beginning.
        epoch = opening = 0
        offset = offset.moved(progress.step, accum, position=0)
    bookmark = _epoch_start(data.source, epoch, opening, saved if is_recut else None)
    return dataclasses.replace(progress, offset=offset, bookmark=bookmark)


def _with_secrets(saved: Bookmark, start: Bookmark) -> Bookmark:
    """A stored loader's state lacks its secrets, which the loader given now has."""
    return saved._replace(
        loader_state=tagged_json.with_secrets_of(start.loader_state, saved.loader_state),
        iterator_state=tagged_json.with_secrets_of(start.iterator_state, saved.iterator_state),
    )


def _epoch_start(
    source: BatchSource, epoch: int, position: int, same_rows: Bookmark | None
) -> Bookmark | None:
    """With `same_rows`, a bookmark in the same data, that epoch is shuffled as it was there."""
    start = source.start
    assert start is not None
    if same_rows is not None and same_rows.epoch == epoch:
        start = start._replace(generator_states=same_rows.generator_states)
    elif not epoch:
        return start
    return start._replace(
        position=position, epoch=epoch, opening_digest=None, loader_state=None, iterator_state=None
    )


def continued(
    past: Past,
    plan: Plan,
    fresh: Snapshot,
    other_changes: Sequence[str] = (),
    *,
    doubts_scores: bool,
) -> tuple[Plan, Snapshot]:
    """The past under this plan, which then lists what has changed.

    Args:
        past: Its arrays must have the structure of `fresh`, and its place be in the plan's data.
        plan: The new one.
        fresh: That plan's own step 0, of which only the injected numbers need be arrays.
        other_changes: Those that the descriptions do not show.
        doubts_scores: Whether one that they do not show may bear on the monitored value.

    Raises:
        SetupError: The past lies beyond the plan's horizon.
    """
    state, progress = past.snapshot
    if progress.step > plan.horizon.total:
        raise SetupError(
            f"The run is at step {progress.step}, past this run's horizon of {plan.horizon.total} "
            "steps. A horizon counts from step 0: lengthen it, or read the run with sx.load."
        )
    now = run_description(plan)
    changes = [*_changed_choices(past.description, now, plan), *other_changes]
    is_other_step = any(not change.startswith(_OF_NO_STEP) for change in changes)
    # A field that no longer varies takes the value that it is given now.
    varying = plan.schedules.varying_device_fields
    applied = {name: value for name, value in progress.device_values.items() if name in varying}
    progress = dataclasses.replace(
        progress,
        device_values={**fresh.progress.device_values, **applied},
        standing=_standing_now(past, now, plan, doubts_scores),
        changed_at=progress.step if is_other_step else progress.changed_at,
    )
    state = with_todays_numbers(state, past.description.hyperparameters, plan, fresh.state)
    return dataclasses.replace(plan, changes=changes), Snapshot(state, progress)


def with_todays_numbers(
    state: TrainState, before: Mapping[int, float | None], plan: Plan, fresh: TrainState
) -> TrainState:
    """An injected number that was given anew applies. One that was not keeps what steps made it."""
    optimizer = list(state.optimizer)
    for i, value in plan.schedules.hyperparameters.items():
        if value is not None and value != before.get(i):
            optimizer[i] = fresh.optimizer[i]
    return state._replace(optimizer=optimizer)


def _changed_choices(before: RunDescription, now: RunDescription, plan: Plan) -> list[str]:
    stored = in_todays_terms(before.choices, plan.experiment, plan.run_id)
    stored |= {name: now.choices[name] for name in now.choices if stored.get(name) == UNKNOWN}
    return differences({k: v for k, v in stored.items() if v != UNKNOWN}, now.choices)


def _standing_now(past: Past, now: RunDescription, plan: Plan, is_in_doubt: bool) -> Standing:
    """Scores from before a change of what they depend on must be measured again to count."""
    standing = past.snapshot.progress.standing
    before = past.description
    if standing.best_step is None:
        return standing
    if plan.is_monitored and before.monitor != now.monitor:
        return standing.restarted(since=standing.judged + 1)
    if is_in_doubt or not plan.is_monitored or before.basis not in (None, now.basis):
        return dataclasses.replace(standing, is_outdated=True)
    return standing
