"""The binding report: the plan as plain text."""

import collections
import re
from collections.abc import Iterator, Sequence

from .._experiment.describe import shown, shown_field
from .._experiment.markers import Marker, names_marked
from .._step.task import Task
from .._text import labelled, table
from .bindings import Binding
from .optimizers import Site
from .plan import Plan

_WIDTH = 80
_INDENT = 17
_LISTED = 12
_NOT_SHOWN = ("val", "model", "optimizer", "schedules", "loggers", "callbacks")


def report(plan: Plan) -> str:
    source = "hook" if plan.settings.schedules is None else "keyword"
    schedules = [[str(b.key), _reaches(b), _kind(b, plan), source] for b in plan.bindings]
    groups = [_group_row(site, plan) for site in plan.sites if site.path != site.owner]
    settings = [
        f"{_setting(plan, name)} ({origin})"
        for name, origin in sorted(plan.sources.items())
        if name not in _NOT_SHOWN or getattr(plan.settings, name) is not None
    ]
    clips = [
        " ".join((*site.owner, f"{field}={_value(site, field, plan)}"))
        for site in plan.sites
        if site.path == site.owner
        for field in site.positions
    ]
    facts = [
        _fact("Horizon", [_horizon(plan)]),
        _fact("Clipping", clips),
        _fact("Settings", settings),
        *field_lines(plan.task),
        _fact("Kept from decay", _summarised(_kept_from_decay(plan))),
        _fact("No gradient", _summarised(list(plan.buffers))),
        *(_fact("Changed", [change]) for change in plan.changes),
    ]
    schedule_header = ["Schedule", "resolves to", "kind", "from"]
    group_header = ["Group", "rate", "ratio", "anchor", "decay", "rule", "parameters"]
    sections = [
        table(schedule_header, schedules, _WIDTH) if schedules else "No schedules.",
        table(group_header, groups, _WIDTH) if groups else "No optimizers.",
        "\n".join(filter(None, facts)),
    ]
    return "\n\n".join(sections)


def field_lines(task: Task) -> Iterator[str]:
    experiment = task.experiment
    for marker in Marker:
        names = names_marked(type(experiment), marker)
        yield _fact(marker.value, [f"{n}={shown_field(experiment, n)}" for n in names])


def _fact(label: str, items: Sequence[str]) -> str:
    return labelled(label, items, _INDENT, _WIDTH)


def _setting(plan: Plan, name: str) -> str:
    if name in _NOT_SHOWN:
        return name
    return f"{name}={shown(getattr(plan.settings, name), name, plan.task.experiment)}"


def _name(site: Site) -> str:
    if site.path == site.owner:
        return " ".join((*site.owner, "clip"))
    return ".".join(site.path).removesuffix(".default")


def _reaches(binding: Binding) -> str:
    if binding.target.sites is None:
        return "Device field"
    names = list(map(_name, binding.target.sites)) or ["nothing (overridden)"]
    return f"opt: {', '.join(names)}" if len(names) <= 4 else f"opt: {len(names)} groups"


def _kind(binding: Binding, plan: Plan) -> str:
    if binding.curve is None:
        field = binding.key.name if binding.target.sites is None else None
        kind = f"constant {shown(binding.constant, field, plan.task.experiment)}"
    else:
        kind = "varying (optax, t - 1)" if binding.counts_from_zero else "varying"
    return f"{kind}, on plateau" if binding.plateau else kind


def _group_row(site: Site, plan: Plan) -> list[str]:
    group, size = site.group, "-" if site.size is None else f"{site.size:,}"
    rate, decay = _value(site, "learning_rate", plan), _value(site, "weight_decay", plan)
    if group is None:
        return [_name(site), rate, "-", "-", decay, "optax", size]
    if group.frozen:
        return [_name(site), "frozen", "0", "-", "-", "-", size]
    anchor = "-" if decay == "-" else group.anchor if isinstance(group.anchor, str) else "model"
    return [_name(site), rate, f"{group.ratio:g}", anchor, decay, group.rule.name, size]


def _value(site: Site, field: str, plan: Plan) -> str:
    if field in site.positions:
        value = plan.hyperparameters[site.positions[field][0]]
        return "varying" if value is None else f"{value:g}"
    value = site.group.rule.argument(field) if site.group else None
    return "-" if value is None else "varying" if callable(value) else shown(value)


def _horizon(plan: Plan) -> str:
    horizon = plan.horizon
    text = _counted(horizon.total, "step", "steps")
    if horizon.batches is not None:
        epochs = horizon.total * horizon.accum / horizon.batches
        text += f": {_counted(round(epochs, 3), 'epoch', 'epochs')}"
        text += f" of {_counted(horizon.batches, 'batch', 'batches')}"
        if plan.feed.left_out:
            text += f", each leaving out {_counted(plan.feed.left_out, 'row', 'rows')}"
    elif plan.settings.max_epochs is not None:
        text += " (max_epochs has no effect without a loader that has a length)"
    return text + (f", {horizon.accum} batches a step" if horizon.accum > 1 else "")


def _counted(count: float, one: str, many: str) -> str:
    return f"{count:,.12g} {one if count == 1 else many}"


def _kept_from_decay(plan: Plan) -> list[str]:
    return [
        ":".join((*owner, recipe.paths[i]))
        for owner, recipe in plan.recipes.items()
        for group in recipe.active.values()
        if group.rule.mask_argument is not None
        for i in group.members
        if i not in group.decayed
    ]


def _summarised(paths: list[str]) -> list[str]:
    if len(paths) <= _LISTED:
        return paths
    counts = collections.Counter(re.sub(r"\d+", "*", path) for path in paths).most_common()
    listed = [f"{pattern} ({count})" for pattern, count in counts[:_LISTED]]
    rest = sum(count for _, count in counts[_LISTED:])
    return [*listed, f"and {rest} more"] if rest else listed
