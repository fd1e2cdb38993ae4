"""The binding report: the plan as plain text."""

import collections
import re
from collections.abc import Sequence

from ..._core.text import labelled, table
from ..._experiment.describe import shown, shown_field
from ..._experiment.experiment import Experiment
from ..._experiment.markers import Marker, names_marked
from ..._experiment.settings import SETTINGS
from ..._schedules.bindings import Binding
from ..._schedules.sites import Site
from ..._schedules.stepwise import is_optax_schedule
from .plan import Plan

_WIDTH = 80
_INDENT = 17
_MOST_PATHS = 12
_SHORT_EPOCH_STEPS = 10
_VALIDATIONS_ADVISED = 20
_ABSENT = "-"


def report(plan: Plan) -> str:
    """What each schedule key and parameter group resolved to, then the run's other facts."""
    sites = plan.schedules.sites
    undecayed = [":".join((*s.owner, path)) for s in sites for path in s.rule.kept_from_decay]
    facts = [
        _fact("Horizon", [_horizon(plan)]),
        _fact("Validation", _validation_advice(plan)),
        _fact("Clipping", _clips(plan)),
        _fact("Settings", _settings(plan)),
        *field_lines(plan.experiment),
        _fact("No gradient", _summarised(plan.buffers)),
        _fact("Kept from decay", _summarised(undecayed)),
        *change_lines(plan.changes),
    ]
    return "\n\n".join([_schedules(plan), _groups(plan), "\n".join(filter(None, facts))])


def field_lines(experiment: Experiment) -> list[str]:
    """A line of fields for each marker. It is empty for a marker that has none."""
    lines = []
    for marker in Marker:
        names = names_marked(type(experiment), marker)
        lines.append(_fact(marker.value, [f"{n}={shown_field(experiment, n)}" for n in names]))
    return lines


def change_lines(changes: Sequence[str]) -> list[str]:
    return [_fact("Changed", [change]) for change in changes]


def _fact(label: str, items: Sequence[str]) -> str:
    return labelled(label, items, _INDENT, _WIDTH)


def _schedules(plan: Plan) -> str:
    origin = "hook" if plan.settings["schedules"] is None else "keyword"
    rows = [
        [str(binding.key), binding.target.label, _kind(binding, plan.experiment), origin]
        for binding in plan.schedules.bindings
    ]
    if not rows:
        return "No schedules."
    return table(["Schedule", "resolves to", "kind", "from"], rows, _WIDTH)


def _kind(binding: Binding, experiment: Experiment) -> str:
    if binding.curve is None:
        kind = f"constant {shown(binding.constant, binding.target.device_field, experiment)}"
    elif is_optax_schedule(binding.curve):
        kind = "varying (optax, t - 1)"
    else:
        kind = "varying"
    return f"{kind}, on plateau" if binding.plateau else kind


def _groups(plan: Plan) -> str:
    rows = [_group_row(site, plan) for site in plan.schedules.sites if not site.is_clip]
    if not rows:
        return "No optimizers."
    header = ["Group", "rate", "ratio", "anchor", "decay", "rule", "parameters"]
    return table(header, [[row.get(name, _ABSENT) for name in header] for row in rows], _WIDTH)


def _group_row(site: Site, plan: Plan) -> dict[str, str]:
    rule = site.rule
    row = {"Group": site.label}
    if rule.size is not None:
        row["parameters"] = f"{rule.size:,}"
    if rule.is_frozen:
        return row | {"rate": "frozen", "ratio": "0"}
    row["rate"] = _value(site, "learning_rate", plan)
    row["decay"] = _value(site, "weight_decay", plan)
    if rule.rule is None:
        return row | {"rule": "optax"}
    if row["decay"] != _ABSENT:
        row["anchor"] = rule.anchor
    return row | {"ratio": f"{rule.ratio:g}", "rule": rule.name + ", ascending" * rule.maximize}


def _value(site: Site, field: str, plan: Plan) -> str:
    """As the step applies it, after keys and ratios."""
    if field in site.positions:
        number = plan.schedules.hyperparameters[site.positions[field][0]]
        return "varying" if number is None else f"{number:g}"
    value = site.rule.rule.argument(field) if site.rule.rule else None
    if value is None:
        return _ABSENT
    return "varying" if callable(value) else shown(value)


def _clips(plan: Plan) -> list[str]:
    return [
        " ".join((*site.owner, f"{field}={_value(site, field, plan)}"))
        for site in plan.schedules.sites
        if site.is_clip
        for field in site.positions
    ]


def _settings(plan: Plan) -> list[str]:
    items = []
    for name, origin in sorted(plan.chosen.origins.items()):
        value = plan.chosen.get(name)
        if SETTINGS[name].is_plain:
            items.append(f"{name}={shown(value, name, plan.experiment)} ({origin})")
        elif value is not None:
            items.append(f"{name} ({origin})")
    return items


def _horizon(plan: Plan) -> str:
    horizon = plan.horizon
    text = _counted(horizon.total, "step", "steps")
    if horizon.batches is not None:
        epochs = (horizon.total * horizon.accum + horizon.shift) / horizon.batches
        text += f": {_counted(round(epochs, 3), 'epoch', 'epochs')}"
        text += f" of {_counted(horizon.batches, 'batch', 'batches')}"
        if left_out := plan.data.source.left_out:
            text += f", each leaving out {_counted(left_out, 'row', 'rows')}"
    elif plan.settings["max_epochs"] is not None:
        text += " (max_epochs has no effect without a loader that has a length)"
    if horizon.accum > 1:
        text += f", {horizon.accum} batches a step"
    return text


def _validation_advice(plan: Plan) -> list[str]:
    """Validating after each of many short epochs can take longer than training."""
    horizon = plan.horizon
    if plan.data.validation is None or plan.settings["val_every"] is not None:
        return []
    epoch = horizon.validation_after(0, every=None)
    if epoch >= _SHORT_EPOCH_STEPS or horizon.total <= 2 * epoch:
        return []
    every = max(2 * epoch, horizon.total // _VALIDATIONS_ADVISED)
    steps = _counted(epoch, "step", "steps")
    return [f"after each epoch of only {steps}. To validate less often, pass val_every={every}"]


def _counted(count: float, one: str, many: str) -> str:
    return f"{count:,.12g} {one if count == 1 else many}"


def _summarised(paths: Sequence[str]) -> Sequence[str]:
    """Many paths are counted by pattern."""
    if len(paths) <= _MOST_PATHS:
        return paths
    counts = collections.Counter(re.sub(r"\d+", "*", path) for path in paths).most_common()
    listed = [f"{pattern} ({count})" for pattern, count in counts[:_MOST_PATHS]]
    if rest := sum(count for _, count in counts[_MOST_PATHS:]):
        listed.append(f"and {rest} more")
    return listed
