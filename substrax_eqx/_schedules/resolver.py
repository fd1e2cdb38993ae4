"""The one resolver of schedule keys: from what the user wrote to what it names."""

import dataclasses
from collections.abc import Sequence

from .._core.errors import SetupError, did_you_mean
from .._experiment.markers import Marker, fields_of, names_marked
from ..optim._description import CLIP_FIELDS
from .keys import AVERAGE, RATE, Key, as_dict
from .sites import Site
from .targets import AverageTarget, DeviceTarget, OptimizerTarget, Target

_OTHER_NAMES = {"lr": RATE, "eta": RATE, "lambda": "weight_decay", "wd": "weight_decay"}
_SPACES = {"device": "Device field", "opt": "field of the optimizer"}
_WHY_NOT = {
    Marker.HOST: "the compiled program never sees it",
    Marker.GRAPH_CONST: "each of its values is a different program",
}


@dataclasses.dataclass(frozen=True)
class Resolver:
    """Finds the target of each key among an experiment's Device fields and its optimizers."""

    experiment_class: type
    sites: Sequence[Site]

    def targets(self, keys: Sequence[Key]) -> list[Target]:
        """A target for each key. Of several keys that reach a rule, the most specific wins."""
        targets = [self._target(key) for key in keys]
        winners: dict[tuple[Site | None, str], Key] = {}
        for target in sorted(targets, key=lambda target: len(target.key.prefix)):
            key = target.key
            for site in target.sites if isinstance(target, OptimizerTarget) else [None]:
                rival = winners.get((site, key.field))
                if rival is not None and len(rival.prefix) == len(key.prefix):
                    raise SetupError(f"'{rival}' and '{key}' bind {key.name} twice. Keep one.")
                winners[site, key.field] = key

        def with_sites_won(target: Target) -> Target:
            if not isinstance(target, OptimizerTarget):
                return target
            key = target.key
            return OptimizerTarget(key, [s for s in target.sites if winners[s, key.field] is key])

        return list(map(with_sites_won, targets))

    @property
    def _device_names(self) -> list[str]:
        return names_marked(self.experiment_class, Marker.DEVICE)

    def _target(self, key: Key) -> Target:
        is_device = key.space != "opt" and key.name in self._device_names
        searched = [] if key.space == "device" else self._sites_under(key)
        sites = [site for site in searched if site.has(key.field)]
        if is_device and sites:
            raise SetupError(
                f"'{key}' names both a Device field and a field of the optimizer. Write "
                f"{as_dict('device', key.name)} or {as_dict('opt', key.name)}."
            )
        if is_device:
            return DeviceTarget(key)
        if sites:
            return OptimizerTarget(key, sites)
        if key.path == (AVERAGE,):
            return AverageTarget(key)
        raise self._no_match(key, searched)

    def _sites_under(self, key: Key) -> list[Site]:
        prefix = key.prefix
        sites = [site for site in self.sites if site.path[: len(prefix)] == prefix]
        if prefix and not sites:
            raise self._no_such_path(key)
        if sites and all(site.rule.is_frozen for site in sites):
            raise SetupError(
                f"'{key}' names the frozen group {prefix[-1]!r}, which has no optimizer state. "
                "Remove the key, or give the group a ratio above 0."
            )
        return [site for site in sites if not site.rule.is_frozen]

    def _no_such_path(self, key: Key) -> SetupError:
        prefix = key.prefix
        for site in self.sites:
            if not site.is_clip and prefix[: len(site.path)] == site.path:
                return SetupError(
                    f"'{key}' is too deep: a path ends with a group and a field. "
                    f"Write {as_dict('opt', *site.path, key.name)}."
                )
        paths = {site.path[:n] for site in self.sites for n in range(1, len(site.path) + 1)}
        names = sorted(".".join(path) for path in paths)
        return SetupError(
            f"'{key}' names the unknown group or optimizer '{'.'.join(prefix)}'. There are: "
            f"{', '.join(names)}.{did_you_mean('.'.join(prefix), names)}"
        )

    def _no_match(self, key: Key, searched: Sequence[Site]) -> SetupError:
        offered = sorted({field for site in searched for field in site.positions})
        if key.space != "opt":
            offered = self._device_names + offered
        return SetupError(
            f"{self._problem(key, searched)}{self._fix(key, offered)} These can vary: "
            f"{', '.join(offered) or 'nothing'}."
        )

    def _problem(self, key: Key, searched: Sequence[Site]) -> str:
        field = fields_of(self.experiment_class).get(key.name)
        if key.prefix:
            rule = f"The rule of '{'.'.join(key.prefix)}' ({searched[0].rule.name})"
            return f"{rule} has no field {key.name!r}, so '{key}' binds nothing."
        if field is not None and field.marker is not Marker.DEVICE:
            return (
                f"'{key}' names {self.experiment_class.__name__}.{key.name}, a "
                f"{field.marker.value} field: {_WHY_NOT[field.marker]}. Mark it sx.Device[...] to "
                "vary it within one program."
            )
        spaces = _SPACES.get(key.path[0]) or " and no ".join(_SPACES.values())
        return f"'{key}' matches no {spaces}."

    def _fix(self, key: Key, offered: Sequence[str]) -> str:
        fields = fields_of(self.experiment_class)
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
        elif key.name not in fields:
            fix = did_you_mean(key.name, offered) or did_you_mean(key.name, fields)
        if key.name in self._device_names:
            fix += f" For the Device field, write {as_dict('device', key.name)}."
        return fix
