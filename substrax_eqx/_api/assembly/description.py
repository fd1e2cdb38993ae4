"""The plan as JSON values: what a resume must find unchanged, and what it may change."""

import os
import types
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._core.arrays import as_array, is_key
from ..._core.functions import fingerprint_of
from ..._core.names import TRAINING
from ..._core.secrets import HIDDEN, fingerprint, has_fingerprint, holds_a_secret, redacted
from ..._data.fingerprint import data_checksum
from ..._data.sources import IndexedSource
from ..._experiment.describe import graph_constants, publishable, shown, stable
from ..._experiment.experiment import Experiment
from ..._experiment.markers import Marker, fields_of, names_marked
from ..._experiment.parts import Part, parts_of
from ..._experiment.settings import SETTINGS
from ..._progress.position import DataShape
from ..._schedules.bindings import Binding
from ..._step.optimizers import Optimizers, Owner
from ..._step.task import Task
from ..._store.description import ArrayLayout, Provenance, RunDescription
from ..._store.fields import arrays_of, record_of
from .plan import Plan, RunData, unchanged

NO_DATA = "none"
# A plan never changes, and `replace` needs each one's description twice.
_descriptions: "weakref.WeakKeyDictionary[Plan, RunDescription]" = weakref.WeakKeyDictionary()


def run_description(plan: Plan) -> RunDescription:
    """What the store and the loggers are told of the run."""
    if plan not in _descriptions:
        _descriptions[plan] = _described(plan)
    return _descriptions[plan]


def _described(plan: Plan) -> RunDescription:
    fixed = identity(plan)
    chosen = choices(plan)
    origins = plan.chosen.origins
    keywords = [n for n in origins if origins[n] == "keyword" and plan.chosen.get(n) is not None]
    if plan.rebind is not unchanged:  # A sweep's values act as schedules do.
        keywords.append("schedules")
    return RunDescription(
        run_id=plan.run_id,
        experiment=type(plan.experiment).__qualname__,
        total_steps=plan.horizon.total,
        monitor=plan.monitor,
        identity=fixed,
        choices=chosen,
        hyperparameters=plan.schedules.hyperparameters,
        settings=settings_used(plan),
        keywords=keywords,
        data=data_shape(plan.data, plan.horizon.accum),
        basis=_basis(plan, {**fixed, **chosen}),
    )


def _basis(plan: Plan, described: Mapping[str, str]) -> str:
    """A checksum of those facts that the monitored value depends on."""
    names = [name for name in described if name.startswith(("Device ", "GraphConst "))]
    names += [f"schedule {b.key}" for b in plan.schedules.bindings if b.target.device_field]
    names += ["precision", "ema"]
    names += ["the data"] if plan.monitor.series.startswith(TRAINING) else ["the validation data"]
    return f"{zlib.crc32(repr([described[name] for name in sorted(names)]).encode()):08x}"


def data_shape(data: RunData, accum: int) -> DataShape:
    source = data.source
    is_indexed = isinstance(source, IndexedSource)
    return DataShape(accum, source.length, source.first.form.rows, source.cycle, is_indexed)


def provenance(task: Task, salt: str, report: str) -> Provenance:
    """What a checkpoint needs, beside its weights, to give the same function again."""
    experiment = task.experiment
    records = {name: record_of(experiment, name, salt) for name in fields_of(type(experiment))}
    return Provenance(records, arrays_of(experiment, records), parts(task), report)


def parts(task: Task) -> dict[str, Part]:
    """What the model and the GraphConsts hold that is not an array."""
    experiment = task.experiment
    placeholder = np.empty(0)
    found = parts_of(task.model.fill([placeholder] * len(task.model.holes)), "model")
    for name in names_marked(type(experiment), Marker.GRAPH_CONST):
        value = getattr(experiment, name)
        if not holds_a_secret(value, name, experiment):
            own = parts_of(value, name)
            found |= {path: part for path, part in own.items() if not isinstance(part, str)}
    return found


def array_layout(task: Task, optimizers: Optimizers | None) -> ArrayLayout:
    """The names of the run's arrays. Without `optimizers`, those that inference needs."""
    if optimizers is None:
        return ArrayLayout(task.model.names, task.layer_state.names, None, task.placement)
    return ArrayLayout(
        model=task.model.names,
        layer_state=task.layer_state.names,
        optimizer=optimizers.skeleton.names,
        placement=task.placement,
        prescribed=optimizers.prescribed_params if optimizers.prescribe_weights else None,
    )


def identity(plan: Plan) -> dict[str, str]:
    """What a resume must find unchanged."""
    described = graph_constants(plan.experiment, plan.run_id)
    for site in plan.schedules.sites:
        if site.rule.rule is not None and not site.rule.is_frozen:
            described[f"the rule of {'.'.join(site.path)}"] = site.rule.name
    for owner, optimizer in plan.optimizers.numbered.items():
        if optimizer.is_raw:
            described[_optimizer_name(owner)] = ", ".join(optimizer.state_types)
    return described | {"seed": str(plan.settings["seed"])}


def choices(plan: Plan) -> dict[str, str]:
    """What a resume may change, and then reports."""
    experiment = plan.experiment
    described = {
        "the horizon": str(plan.horizon.total),
        "batches per epoch": str(plan.horizon.batches),
        "rows in a batch": str(plan.data.source.first.form.rows),
        "accum": str(plan.horizon.accum),
        "the data": _data(plan.data.loader),
        "the validation data": _data(plan.settings["val"]),
        "precision": plan.settings["precision"] or "float32",
        "ema": str(plan.settings["ema"]),
    }
    for name in names_marked(type(experiment), Marker.DEVICE):
        text = contents(getattr(experiment, name))
        described[f"Device {name}"] = publishable(experiment, name, text, plan.run_id)
    for binding in plan.schedules.bindings:
        described[f"schedule {binding.key}"] = _schedule(binding)
    for owner, optimizer in plan.optimizers.numbered.items():
        if optimizer.is_raw:
            checksum = fingerprint_of(optimizer.given_transformation)
            described[_optimizer_name(owner)] = f"optax #{checksum:08x}"
        for name, threshold in optimizer.clip.items():
            described[".".join((*owner, name))] = repr(threshold)
    for site in plan.schedules.sites:
        if site.rule.rule is not None and not site.rule.is_frozen:
            facts = {
                **site.rule.rule.fields,
                "ratio": site.rule.ratio,
                "decayed": site.rule.decayed,
            }
            if site.rule.maximize:
                facts["maximize"] = True
            described |= {".".join((*site.path, k)): contents(v) for k, v in facts.items()}
    return described


def in_todays_terms(stored: Mapping[str, str], experiment: Experiment, salt: str) -> dict[str, str]:
    """A checkpoint's `identity` or `choices`, fit to compare with this run's and to be shown.

    A field that is secret now may have been stored in the clear, or the other way round.
    """
    described = dict(stored)
    for key, text in stored.items():
        marker, _, name = key.partition(" ")
        if marker not in ("GraphConst", "Device"):
            continue
        value = getattr(experiment, name, None)
        whole = stable(value) if marker == "GraphConst" else contents(value)
        is_hidden = has_fingerprint(text)
        is_same = text == whole or (is_hidden and text.endswith(fingerprint(whole, salt)))
        is_secret = holds_a_secret(value, name, experiment) or holds_a_secret(text, name)
        if is_same and name in fields_of(type(experiment)):
            described[key] = publishable(experiment, name, whole, salt)
        elif is_secret and not is_hidden:
            described[key] = HIDDEN
    return described


def settings_used(plan: Plan) -> dict[str, Any]:
    """Every plain setting and every field, as JSON values without secrets."""
    experiment = plan.experiment
    fields = {name: getattr(experiment, name) for name in fields_of(type(experiment))}
    settings = {name: plan.chosen.get(name) for name in SETTINGS if SETTINGS[name].is_plain}
    given = {name: value for name, value in settings.items() if name in plan.chosen.origins}
    values = settings | fields | given
    return {name: _as_json(value, name, experiment) for name, value in values.items()}


def _as_json(value: object, name: str, experiment: Experiment) -> object:
    if not isinstance(value, list | tuple) and holds_a_secret(value, name, experiment):
        clean = redacted(value, name, experiment)
        return clean if isinstance(clean, str) else shown(value, name, experiment)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | str | None) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    return shown(value, name, experiment)


def _data(loader: object) -> str:
    if loader is None:
        return NO_DATA
    return data_checksum(loader) or "a loader"


def _optimizer_name(owner: Owner) -> str:
    return " ".join(("the optimizer", *owner))


def _schedule(binding: Binding) -> str:
    text = contents(binding.constant if binding.curve is None else binding.curve)
    if binding.plateau is None:
        return text
    return f"{text} on plateau ({binding.plateau.factor}, {binding.plateau.patience})"


def contents(value: object) -> str:
    """A number as it is; anything else as a summary and a checksum."""
    array = as_array(value)
    if array is not None and not array.ndim and not is_key(array):
        return repr(array.item())
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    summary = "curve" if isinstance(value, types.FunctionType) else shown(value)
    return f"{summary} #{fingerprint_of(value):08x}"
