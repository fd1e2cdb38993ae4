"""The plan as JSON values: what a resume must find unchanged, and what it may change."""

import contextlib
import functools
import re
import types
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._arrays import as_array, bits_of
from .._experiment.describe import graph_constants, publishable, shown, stable
from .._experiment.experiment import Experiment
from .._experiment.markers import Marker, fields_of, names_marked
from .._secrets import HIDDEN, fingerprint, has_fingerprint, holds_a_secret, redacted
from .._step.rule import named_optimizers
from .bindings import Binding
from .plan import Plan
from .settings import FIELD_NAMES


def _optimizers(plan: Plan) -> dict[tuple[str, ...], Any]:
    skeleton = plan.training.mode.optimizers
    return named_optimizers(skeleton.fill([0] * len(skeleton.holes)))


def identity(plan: Plan) -> dict[str, str]:
    kinds = {
        " ".join(("the rule of", ".".join(site.path))): site.group.rule.name
        for site in plan.sites
        if site.group is not None and not site.frozen
    }
    for owner, optimizer in _optimizers(plan).items():
        if optimizer.blueprint.recipe is None:
            states = re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(optimizer)))
            kinds[" ".join(("the optimizer", *owner))] = ", ".join(states)
    settings = {name: str(getattr(plan.settings, name)) for name in ("seed", "accum")}
    return graph_constants(plan.task.experiment, plan.run_id) | kinds | settings


def choices(plan: Plan) -> dict[str, str]:
    experiment = plan.task.experiment
    described = {
        "the horizon": str(plan.horizon.total),
        "batches per epoch": str(plan.horizon.batches),
        "precision": plan.settings.precision or "float32",
        "ema": str(plan.settings.ema),
    }
    for name in names_marked(type(experiment), Marker.DEVICE):
        text = _contents(getattr(experiment, name))
        described[f"Device {name}"] = publishable(experiment, name, text, plan.run_id)
    for binding in plan.bindings:
        described[f"schedule {binding.key}"] = _schedule(binding)
    for owner, optimizer in _optimizers(plan).items():
        if optimizer.blueprint.recipe is None:  # Its numbers are hidden in closures.
            checksum = _checksum(optimizer.blueprint.transformation, depth=12)
            described[" ".join(("the optimizer", *owner))] = f"optax #{checksum:08x}"
    for owner, recipe in plan.recipes.items():
        described |= {".".join((*owner, name)): repr(v) for name, v in recipe.clip.items()}
        for name, group in recipe.active.items():
            fields = {**group.rule.fields, "ratio": group.ratio, "decayed": len(group.decayed)}
            described |= {".".join((*owner, name, k)): _contents(v) for k, v in fields.items()}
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
        whole = stable(value) if marker == "GraphConst" else _contents(value)
        is_same = text == whole or (
            has_fingerprint(text) and text.endswith(fingerprint(whole, salt))
        )
        if is_same and name in fields_of(type(experiment)):
            described[key] = publishable(experiment, name, whole, salt)
        elif not has_fingerprint(text) and (
            holds_a_secret(value, name, experiment) or holds_a_secret(text, name)
        ):
            described[key] = HIDDEN
    return described


def _schedule(binding: Binding) -> str:
    text = _contents(binding.constant if binding.curve is None else binding.curve)
    plateau = binding.plateau
    return f"{text} on plateau ({plateau.factor}, {plateau.patience})" if plateau else text


def _contents(value: Any) -> str:
    """A number as it is; anything else as a summary and a checksum."""
    array = as_array(value)
    if array is not None and not array.ndim and bits_of(array) is array:
        return repr(array.item())
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    is_function = isinstance(value, types.FunctionType)
    return f"{'curve' if is_function else shown(value)} #{_checksum(value, depth=4):08x}"


def _checksum(value: Any, depth: int) -> int:
    """Covers arrays, and a function's code and the values that it reads."""
    parts: list[Any] = []
    if isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__, *_read_by(value)]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif (array := as_array(value)) is not None:
        is_readable = not isinstance(array, jax.Array) or array.is_fully_addressable
        return zlib.crc32(np.asarray(bits_of(array)).tobytes()) if is_readable else 0
    elif isinstance(value, int | float | complex | str | bytes):
        return zlib.crc32(repr(value).encode())
    elif not isinstance(value, Experiment):
        with contextlib.suppress(TypeError, ValueError):  # A dict whose keys cannot be sorted.
            parts = [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
    return zlib.crc32(repr([_checksum(part, depth - 1) for part in parts if depth]).encode())


def _read_by(function: types.FunctionType) -> list[Any]:
    """What it closes over, and the numbers that it names among globals and experiment fields."""
    held = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    scopes = [function.__globals__, *(vars(x) for x in held if isinstance(x, Experiment))]
    named = [scope.get(name) for scope in scopes for name in function.__code__.co_names]
    return held + [value for value in named if isinstance(value, int | float)]


def settings_used(plan: Plan) -> dict[str, Any]:
    """Every setting that a field could give, and every field."""

    def plain(name: str, value: Any) -> Any:
        if not isinstance(value, list | tuple) and holds_a_secret(value, name, experiment):
            clean = redacted(value, name, experiment)
            return clean if isinstance(clean, str) else shown(value, name, experiment)
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, int | str | None) or (isinstance(value, float) and np.isfinite(value)):
            return value
        return str(value) if hasattr(value, "__fspath__") else shown(value, name, experiment)

    experiment = plan.task.experiment
    fields = {name: getattr(experiment, name) for name in fields_of(type(experiment))}
    names = [name for name in FIELD_NAMES if name not in ("loggers", "callbacks")]
    settings = {name: getattr(plan.settings, name) for name in names}
    given = {name: value for name, value in settings.items() if name in plan.sources}
    return {name: plain(name, value) for name, value in (settings | fields | given).items()}
