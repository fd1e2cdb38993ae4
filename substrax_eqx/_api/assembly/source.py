"""A run as `replace` and `save` take it."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._experiment.chosen import ChosenSettings
from ..._experiment.experiment import Experiment
from ..._experiment.settings import SETTINGS
from ..._loop.evaluation import Evaluator
from ..._progress.snapshot import Snapshot
from ..._store.description import ArrayLayout
from .continuing import Past
from .description import array_layout, run_description
from .loading import Loaded
from .plan import (
    Plan,
)


class Source(NamedTuple):
    """All that there is to a run, whether it was trained here or loaded.

    Attributes:
        past: Where it stands.
        layout: The names of its arrays.
        evaluator: Its experiment, its model's structure and its frozen arrays.
        settings: Those that it hands on, unless they are named.
        plan: Its plan. A loaded run has none.
    """

    past: Past
    layout: ArrayLayout
    evaluator: Evaluator
    settings: Mapping[str, object]
    plan: Plan | None

    @classmethod
    def of_planned(cls, plan: Plan, snapshot: Snapshot) -> "Source":
        past = Past(run_description(plan), snapshot)
        layout = array_layout(plan.task, plan.optimizers)
        return cls(past, layout, plan.evaluator, _own_settings(plan.chosen), plan)

    @classmethod
    def of_loaded(cls, loaded: Loaded, evaluator: Evaluator) -> "Source":
        settings = _saved_settings(loaded, evaluator.experiment)
        return cls(loaded.past, loaded.layout, evaluator, settings, None)


def _own_settings(chosen: ChosenSettings) -> dict[str, object]:
    """The settings that a run hands on. Those from fields come with the experiment."""
    return {
        name: chosen.get(name)
        for name, setting in SETTINGS.items()
        if chosen.origins.get(name) == "keyword"
        or (name not in chosen.origins and chosen.get(name) is not setting.default)
    }


def _saved_settings(loaded: Loaded, experiment: Experiment) -> dict[str, object]:
    """Those that a loaded run hands on: what its checkpoint could hold, and where it was loaded."""
    before = loaded.past.description
    settings: dict[str, object] = {}
    for name in SETTINGS.keys() & before.keywords & before.settings.keys():
        value = before.settings[name]
        is_own_field = name in vars(experiment) and vars(experiment)[name] == value
        if not is_own_field and (not isinstance(value, str) or name == "on_nonfinite"):
            settings[name] = value
    if "monitor" in before.keywords and before.settings["monitor"] is not None:
        settings["monitor"] = tuple(before.monitor)
    given = {name: loaded.chosen.get(name) for name in ("seed", "precision", "mesh", "fsdp")}
    return {**settings, **given, "run_dir": None}
