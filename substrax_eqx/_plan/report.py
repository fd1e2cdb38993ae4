"""The binding report: the plan as plain text."""

import collections
import re
import textwrap
from collections.abc import Iterator, Sequence

from .._experiment.describe import shown
from .._experiment.markers import Marker, names_marked
from .._step.task import Task
from .bindings import Binding
from .optimizers import Site
from .plan import Plan

_WIDTH = 80
_LISTED = 12
_NOT_SHOWN = ("val", "model", "optimizer", "schedules", "loggers", "callbacks")


def report(plan: Plan) -> str:
    source = "hook" if plan.settings.schedules is None else "keyword"
    schedules = [[str(b.key), _reaches(b), _kind(b), source] for b in plan.bindings]
    groups = [_group_row(site, plan) for site in plan.sites if site.path != site.owner]
    settings = [f"{_setting(plan, name)} ({origin})" for name, origin in plan.sources.items()]
    clips = [
        " ".join((*owner, f"{field}={value:g}"))
        for owner, recipe in plan.recipes.items()
        for field, value in recipe.clip.items()
    ]
    facts = [
        _fact("Horizon", [_horizon(plan)]),
        _fact("Clipping", clips),
        _fact("Settings", settings),
        *field_lines(plan.task),
        _fact("Kept from decay", _summarised(_kept_from_decay(plan))),
        *(_fact("Changed", [change]) for change in plan.changes),
    ]
    sections = [
        table(["Schedule", "resolves to", "kind", "from"], schedules)
        if schedules
        else "No schedules.",
        table(["Group", "rate", "ratio", "anchor", "decay", "rule", "parameters"], groups),
        "\n".join(filter(None, facts)),
    ]
    return "\n\n".join(sections)


def field_lines(task: Task) -> Iterator[str]:
    experiment = task.experiment
    for marker in Marker:
        names = names_marked(type(experiment), marker)
        yield _fact(marker.value, [f"{n}={shown(getattr(experiment, n))}" for n in names])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, rule, *rows)
    )


def _fact(label: str, items: Sequence[str]) -> str:
    # Lines break between items, never inside one that fits.
    glued = [item.replace(" ", "\0") if len(item) < _WIDTH - 18 else item for item in items]
    text = textwrap.fill(
        ", ".join(glued),
        _WIDTH,
        initial_indent=label.ljust(17),
        subsequent_indent=" " * 17,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return text.replace("\0", " ")


def _setting(plan: Plan, name: str) -> str:
    return name if name in _NOT_SHOWN else f"{name}={shown(getattr(plan.settings, name))}"


def _reaches(binding: Binding) -> str:
    sites = binding.target.sites
    if sites is None:
        return "Device field"
    names = [".".join(site.path) or "the clip" for site in sites]
    names = list(dict.fromkeys(name.removesuffix(".default") for name in names))
    joined = ", ".join(names) or "nothing (overridden)"
    return f"opt: {joined}" if len(joined) <= 22 else f"opt: {len(names)} groups"


def _kind(binding: Binding) -> str:
    if binding.curve is None:
        kind = f"constant {shown(binding.constant)}"
    else:
        kind = "varying (optax, t - 1)" if binding.counts_from_zero else "varying"
    return f"{kind}, on plateau" if binding.plateau else kind


def _group_row(site: Site, plan: Plan) -> list[str]:
    name = ".".join(site.path).removesuffix(".default")
    group = site.group
    if group is None:
        rate = _value(site, "learning_rate", plan) if "learning_rate" in site.positions else "-"
        return [name, rate, "-", "-", "-", "optax", f"{site.size:,}"]
    if group.frozen:
        return [name, "frozen", "0", "-", "-", "-", f"{site.size:,}"]
    return [
        name,
        _value(site, "learning_rate", plan),
        f"{group.ratio:g}",
        group.anchor if isinstance(group.anchor, str) else "model",
        _value(site, "weight_decay", plan),
        group.rule.name,
        f"{site.size:,}",
    ]


def _value(site: Site, field: str, plan: Plan) -> str:
    if field in site.positions:
        value = plan.hyperparameters[site.positions[field][0]]
        return "varying" if value is None else f"{value:g}"
    value = site.group.rule.fields.get(field) if site.group else None
    return "-" if value is None else shown(value)


def _horizon(plan: Plan) -> str:
    horizon = plan.horizon
    text = f"{horizon.total:,} steps"
    if horizon.batches is not None:
        epochs = horizon.total * horizon.accum / horizon.batches
        text += f": {epochs:.4g} epoch{'s' * (epochs != 1)} of {horizon.batches:,} batches"
    elif plan.settings.max_epochs is not None:
        text += " (max_epochs has no effect without a loader that has a length)"
    return text + (f", {horizon.accum} batches a step" if horizon.accum > 1 else "")


def _kept_from_decay(plan: Plan) -> list[str]:
    return [
        ":".join((*owner, recipe.paths[i]))
        for owner, recipe in plan.recipes.items()
        for group in recipe.active.values()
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
