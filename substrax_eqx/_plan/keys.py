"""The one resolver of schedule keys: from what the user wrote to the fields that it names."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import SetupError, did_you_mean
from .._experiment.experiment import Experiment
from .._experiment.markers import Marker, fields_of, names_marked
from ..optim._rules import CLIP_FIELDS
from .optimizers import Site

RATE = "learning_rate"
_OTHER_NAMES = {"lr": RATE, "eta": RATE, "lambda": "weight_decay", "wd": "weight_decay"}
_SPACES = {"device": "Device field", "opt": "field of the optimizer"}
_WHY_NOT = {
    Marker.HOST: "the compiled program never sees it",
    Marker.GRAPH_CONST: "each of its values is a different program",
}


@dataclasses.dataclass(frozen=True)
class Key:
    path: tuple[str, ...]  # As written: `("opt", "backbone", "learning_rate")`, or one name.
    value: Any

    def __str__(self) -> str:
        return ".".join(self.path)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def field(self) -> str:
        """As optax calls it."""
        return CLIP_FIELDS.get(self.name, self.name)

    @property
    def prefix(self) -> tuple[str, ...]:
        return self.path[1:-1]


@dataclasses.dataclass(frozen=True)
class Target:
    key: Key
    sites: Sequence[Site] | None  # `None` for a Device field.

    @property
    def series(self) -> str:
        """The name of its values in the history."""
        space = "device" if self.sites is None else "opt"
        return "/".join((space, self.key.name, *self.key.prefix))


def as_dict(*path: str) -> str:
    """A key as the user would write it."""
    return "".join(f"{{{json.dumps(part)}: " for part in path) + "..." + "}" * len(path)


def read_keys(entries: Any) -> list[Key]:
    if not isinstance(entries, Mapping):
        raise SetupError(f"schedules() must return a dict, not {type(entries).__name__}.")
    keys = list(_flattened(entries, ()))
    for key in keys:
        if key.path in (("device",), ("opt",)):
            raise SetupError(
                f"'{key}' is reserved, and holds a dict: {as_dict(key.name, 'field')}."
            )
    return keys


def _flattened(entries: Mapping[Any, Any], above: tuple[str, ...]) -> Iterator[Key]:
    for name, value in entries.items():
        if not isinstance(name, str):
            raise SetupError(f"Schedule keys are strings, and {name!r} is not.")
        path = (*above, *name.split("."))
        if isinstance(value, Mapping):
            yield from _flattened(value, path)
        elif path[0] == "opt" or (len(path), above) in ((1, ()), (2, ("device",))):
            yield Key(path, value)
        else:
            fix = as_dict("device", path[1]) if path[0] == "device" else as_dict("opt", *path)
            raise SetupError(
                f"The key '{'.'.join(path)}' is a path, and paths go only under 'opt', to a "
                f"group's field. Write {fix}."
            )


@dataclasses.dataclass(frozen=True)
class Resolver:
    experiment: Experiment
    sites: Sequence[Site]

    def targets(self, keys: Sequence[Key]) -> list[Target]:
        """Each key with its targets. Of several keys that reach a rule, the most specific wins."""
        targets = [self._target(key) for key in keys]
        winners: dict[Any, Key] = {}
        for target in sorted(targets, key=lambda target: len(target.key.prefix)):
            key = target.key
            for site in [None] if target.sites is None else target.sites:
                rival = winners.get((site, key.field))
                if rival is not None and len(rival.prefix) == len(key.prefix):
                    raise SetupError(f"'{rival}' and '{key}' bind {key.name} twice. Keep one.")
                winners[site, key.field] = key
        return [
            Target(t.key, t.sites and [s for s in t.sites if winners[s, t.key.field] is t.key])
            for t in targets
        ]

    @property
    def _device_names(self) -> list[str]:
        return names_marked(type(self.experiment), Marker.DEVICE)

    def _target(self, key: Key) -> Target:
        space = key.path[0] if len(key.path) > 1 else None
        is_device = space != "opt" and key.name in self._device_names
        under = [] if space == "device" else self._under(key)
        sites = [site for site in under if key.field in {*site.positions, *site.fixed}]
        if is_device and sites:
            raise SetupError(
                f"'{key}' names both a Device field and a field of the optimizer. Write "
                f"{as_dict('device', key.name)} or {as_dict('opt', key.name)}."
            )
        if not (is_device or sites):
            raise SetupError(self._no_match(key, under))
        return Target(key, None if is_device else sites)

    def _under(self, key: Key) -> list[Site]:
        prefix = key.prefix
        sites = [site for site in self.sites if site.path[: len(prefix)] == prefix]
        if not sites:
            paths = {site.path[:n] for site in self.sites for n in range(1, len(site.path) + 1)}
            if any(prefix[: len(site.path)] == site.path != site.owner for site in self.sites):
                known = max((path for path in paths if prefix[: len(path)] == path), key=len)
                raise SetupError(
                    f"'{key}' is too deep: a path ends with a group and a field. "
                    f"Write {as_dict('opt', *known, key.name)}."
                )
            names = sorted(".".join(path) for path in paths)
            raise SetupError(
                f"'{key}' names the unknown group or optimizer '{'.'.join(prefix)}'. There are: "
                f"{', '.join(names)}.{did_you_mean('.'.join(prefix), names)}"
            )
        if all(site.frozen for site in sites):
            raise SetupError(
                f"'{key}' names the frozen group {prefix[-1]!r}, which has no optimizer state. "
                "Remove the key, or give the group a ratio above 0."
            )
        return [site for site in sites if not site.frozen]

    def _no_match(self, key: Key, under: Sequence[Site]) -> str:
        cls = type(self.experiment)
        in_rules = sorted({field for site in under for field in site.positions})
        offered = ([] if key.path[0] == "opt" else self._device_names) + in_rules
        marked = fields_of(cls).get(key.name)
        if key.prefix:
            rule = f"The rule of '{'.'.join(key.prefix)}' ({under[0].rule_name})"
            problem = f"{rule} has no field {key.name!r}, so '{key}' binds nothing."
        elif marked and marked.marker is not Marker.DEVICE:
            problem = (
                f"'{key}' names {cls.__name__}.{key.name}, a {marked.marker.value} field: "
                f"{_WHY_NOT[marked.marker]}. Mark it sx.Device[...] to vary it within one program."
            )
        else:
            searched = _SPACES.get(key.path[0]) or " and no ".join(_SPACES.values())
            problem = f"'{key}' matches no {searched}."
        fix = ""
        if _OTHER_NAMES.get(key.name) in offered:
            fix = f" Did you mean {_OTHER_NAMES[key.name]!r}?"
        elif any(key.field in site.positions for site in self.sites):
            fix = f" For every rule that has it, write {as_dict('opt', key.name)}."
        elif key.field in (RATE, "weight_decay", "momentum", *CLIP_FIELDS.values()):
            fix = (
                f" An optimizer offers {key.name} only where its config or Rule sets it, or where "
                "optax.inject_hyperparams injects it."
            )
        elif not marked:
            fix = did_you_mean(key.name, offered) or did_you_mean(key.name, fields_of(cls))
        if key.name in self._device_names:
            fix += f" For the Device field, write {as_dict('device', key.name)}."
        return f"{problem}{fix} These can vary: {', '.join(offered) or 'nothing'}."
