"""The plan as JSON values: what a resume must find unchanged, and what it may change."""

import re
import types
import zlib
from typing import Any

import jax
import numpy as np

from .._arrays import as_array, bits_of
from .._experiment.describe import graph_constants, shown
from .._experiment.experiment import Experiment
from .._experiment.markers import Marker, fields_of, names_marked
from .._step.modes import named_optimizers
from .bindings import Binding
from .plan import Plan
from .settings import FIELD_NAMES


def identity(plan: Plan) -> dict[str, str]:
    settings, mode = plan.settings, plan.training.mode
    optimizers = mode.optimizers.fill([0] * len(mode.optimizers.holes))
    kinds = {
        " ".join(("the rule of", ".".join(site.path))): site.group.rule.name
        for site in plan.sites
        if site.group is not None and not site.frozen
    }
    for owner, optimizer in named_optimizers(optimizers).items():
        if optimizer.blueprint.recipe is None:
            states = re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(optimizer)))
            kinds[" ".join(("the optimizer", *owner))] = ", ".join(states)
    return (
        graph_constants(plan.task.experiment)
        | kinds
        | {
            "seed": str(settings.seed),
            "accum": str(settings.accum),
        }
    )


def choices(plan: Plan) -> dict[str, str]:
    experiment = plan.task.experiment
    described = {
        "the horizon": str(plan.horizon.total),
        "batches per epoch": str(plan.horizon.batches),
        "precision": plan.settings.precision or "float32",
        "ema": str(plan.settings.ema),
    }
    for name in names_marked(type(experiment), Marker.DEVICE):
        described[f"Device {name}"] = _contents(getattr(experiment, name))
    for binding in plan.bindings:
        described[f"schedule {binding.key}"] = _schedule(binding)
    for owner, recipe in plan.recipes.items():
        described |= {".".join((*owner, name)): repr(v) for name, v in recipe.clip.items()}
        for name, group in recipe.active.items():
            fields = {**group.rule.fields, "ratio": group.ratio, "decayed": len(group.decayed)}
            described |= {".".join((*owner, name, k)): _contents(v) for k, v in fields.items()}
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
    """Covers arrays, and a function's code and the values that it closes over."""
    parts: list[Any] = []
    if isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__]
        parts += [
            cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)
        ]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif (array := as_array(value)) is not None:
        is_readable = not isinstance(array, jax.Array) or array.is_fully_addressable
        return zlib.crc32(np.asarray(bits_of(array)).tobytes()) if is_readable else 0
    elif isinstance(value, int | float | complex | str | bytes):
        return zlib.crc32(repr(value).encode())
    elif not jax.tree_util.all_leaves([value]) and not isinstance(value, Experiment):
        parts = jax.tree.leaves(value)
    return zlib.crc32(repr([_checksum(part, depth - 1) for part in parts if depth]).encode())


def settings_used(plan: Plan) -> dict[str, Any]:
    """Every setting that a field could give, and every field."""

    def plain(value: Any) -> Any:
        is_plain = isinstance(value, int | str | None) or (
            isinstance(value, float) and np.isfinite(value)
        )
        return value if is_plain else str(value) if hasattr(value, "__fspath__") else shown(value)

    experiment = plan.task.experiment
    fields = {name: getattr(experiment, name) for name in fields_of(type(experiment))}
    names = [name for name in FIELD_NAMES if name not in ("loggers", "callbacks")]
    settings = {name: getattr(plan.settings, name) for name in names}
    given = {name: value for name, value in settings.items() if name in plan.sources}
    return {name: plain(value) for name, value in (settings | fields | given).items()}
