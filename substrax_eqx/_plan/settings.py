"""The settings of a run, from keywords and from Host fields of the same name."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import optax
from jax.sharding import Mesh

from .._callbacks import Callback
from .._data.array_loader import is_count, is_whole_number
from .._errors import SetupError, did_you_mean, warn
from .._experiment.experiment import Experiment
from .._experiment.hooks import names_in_use
from .._experiment.markers import Marker, fields_of, names_marked
from .._files import local_path
from .._secrets import redacted
from ..loggers import Logger
from ..optim import OptimizerConfig, Rule

_KEYWORD_ONLY = ("val", "model", "optimizer", "schedules")
_COUNTS = ("accum", "keep", "log_every")
_OPTIONAL_COUNTS = (
    "max_epochs",
    "max_steps",
    "val_every",
    "steps_per_call",
    "checkpoint_every",
    "patience",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    max_epochs: int | None = None
    max_steps: int | None = None
    accum: int = 1
    seed: int = 0
    val: Any = None
    val_every: int | None = None
    model: Any = None
    optimizer: OptimizerConfig | Rule | optax.GradientTransformation | None = None
    schedules: Mapping[str, Any] | None = None
    on_nonfinite: Literal["raise", "skip"] = "raise"
    steps_per_call: int | None = None
    compiler_options: Mapping[str, Any] | None = None
    progress: bool | None = None
    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    checkpoint_every: int | None = None
    keep: int = 3
    monitor: str | tuple[str, Literal["min", "max"]] | None = None
    patience: int | None = None
    ema: float | None = None
    loggers: Sequence[Logger] = ()
    log_every: int = 50
    callbacks: Sequence[Callback] = ()
    precision: Literal["float32", "bfloat16"] | None = None
    mesh: Mesh | Literal["all"] | None = None
    fsdp: bool = False

    def __post_init__(self) -> None:
        for name in _COUNTS + _OPTIONAL_COUNTS:
            value: Any = getattr(self, name)
            is_unset = value is None and name in _OPTIONAL_COUNTS
            self._expect(name, is_unset or is_count(value), "an integer > 0")
        is_seed = is_whole_number(self.seed) and 0 <= self.seed < 2**32
        self._expect("seed", is_seed, "an integer from 0 to 2**32 - 1")
        self._expect("on_nonfinite", self.on_nonfinite in ("raise", "skip"), "'raise' or 'skip'")
        self._expect("precision", self.precision in (None, "float32", "bfloat16"), "'bfloat16'")
        is_mesh = isinstance(self.mesh, Mesh | None) or self.mesh == "all"
        self._expect("mesh", is_mesh, "a jax.sharding.Mesh or 'all'")
        is_decay = isinstance(self.ema, numbers.Real) and 0 < float(self.ema) < 1
        self._expect("ema", self.ema is None or is_decay, "a decay between 0 and 1, such as 0.999")
        if self.run_dir is not None:
            local_path(self.run_dir, "run_dir")
        self._expect("run_dir", self.run_dir != "", "a path")
        for name in ("resume", "fsdp", "progress"):
            self._expect(name, getattr(self, name) in (True, False, None), "True or False")
        for name in ("schedules", "compiler_options"):
            self._expect(name, isinstance(getattr(self, name), Mapping | None), "a dict")
        self._expect("loggers", _all_are(self.loggers, Logger), "a list of loggers")
        self._expect("callbacks", _all_are(self.callbacks, Callback), "a list of sx.every(n, fn)")
        self._check_monitor()
        self._needs("val", "val_every", "monitor", "patience")
        self._needs("run_dir", "resume", "checkpoint_every")
        self._needs("mesh", "fsdp")

    @property
    def monitored(self) -> tuple[str, str]:
        """The validation name that ranks the run, and `"min"` or `"max"`."""
        monitor = self.monitor or "loss"
        name, mode = (monitor, "min") if isinstance(monitor, str) else monitor
        return name.removeprefix("val/"), mode

    @property
    def autocasts(self) -> bool:
        return self.precision == "bfloat16"

    def _expect(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            given = redacted(getattr(self, name))
            raise SetupError(f"{name} must be {wanted}, not {given!r:.100}.")

    def _needs(self, needed: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) and getattr(self, needed) is None:
                raise SetupError(f"{name} needs {needed}=, which is not given.")

    def _check_monitor(self) -> None:
        match self.monitor:
            case None | (str(), "min" | "max"):
                pass
            case str(name) if name.removeprefix("val/").split("/")[0] == "loss":
                pass
            case name:  # Guessing the direction could keep the worst model as the best.
                shown = name if isinstance(name, str) else "accuracy"
                self._expect("monitor", False, f"'loss', ({shown!r}, 'max') or ({shown!r}, 'min')")


def _all_are(items: Any, kind: type) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
SHAPE_A_STEP = (
    *_KEYWORD_ONLY[1:],
    "accum",
    "seed",
    "compiler_options",
    "precision",
    "mesh",
    "fsdp",
)
FIELD_NAMES = tuple(name for name in NAMES if name not in _KEYWORD_ONLY)


def read_settings(
    experiment: Experiment, keywords: Mapping[str, Any], only: Sequence[str] = NAMES
) -> tuple[Settings, dict[str, str]]:
    """The settings, and for each one given whether it is from a keyword or a field."""
    cls = type(experiment)
    _check_keywords(cls, keywords)
    _check_fields(cls, keywords)
    hosts = names_marked(cls, Marker.HOST)
    from_fields = {name: getattr(experiment, name) for name in hosts if name in FIELD_NAMES}
    given: dict[str, Any] = from_fields | dict(keywords)
    given = {name: int(v) if is_whole_number(v) else v for name, v in given.items() if name in only}
    sources = {name: "keyword" if name in keywords else "field" for name in given}
    try:
        return Settings(**given), sources
    except SetupError as error:
        if sources.get(name := str(error).split()[0]) == "field":
            error.add_note(
                f"The field {cls.__name__}.{name} gives that setting. If it means something else, "
                "rename it."
            )
        raise


def _check_keywords(cls: type, keywords: Mapping[str, Any]) -> None:
    for name in sorted(keywords.keys() - set(NAMES)):
        if name in fields_of(cls):
            fix = f" It is a field: write {cls.__name__}({name}=...)."
        elif name in ("lr", "learning_rate"):
            fix = " Pass optimizer=OptimizerConfig(learning_rate=...)."
        elif name in ("batch_size", "shuffle"):
            fix = f" It belongs to the loader: sx.ArrayLoader(data, {name}=...)."
        else:
            fix = did_you_mean(name, NAMES) or f" The settings are {', '.join(NAMES)}."
        raise SetupError(f"{name!r} is not a setting.{fix}")


def _check_fields(cls: type, keywords: Mapping[str, Any]) -> None:
    """Finds what looks like a setting on the class, and would be ignored."""
    fields = fields_of(cls)
    open_names = [name for name in FIELD_NAMES if name not in keywords]
    for name in open_names:
        if name in fields and (marker := fields[name].marker) is not Marker.HOST:
            warn(
                f"{cls.__name__}.{name} is marked {marker.value}, so it does not give the "
                f"setting {name}. Make it a Host field, or pass {name}= as a keyword."
            )
        elif name not in fields and hasattr(cls, name) and not callable(getattr(cls, name)):
            raise SetupError(
                f"{cls.__name__}.{name} is not a field, so it does not give the setting {name}. "
                f"Write `{name}: <type> = ...`, pass {name}= as a keyword, or rename it."
            )
    for name in names_marked(cls, Marker.HOST):
        close = difflib.get_close_matches(name, FIELD_NAMES, 1, cutoff=0.9) if len(name) > 6 else []
        is_unset = close and close[0] in open_names and close[0] not in fields
        if is_unset and name not in names_in_use(cls):
            raise SetupError(
                f"{cls.__name__}.{name} is not a setting, and no hook reads it. "
                f"Did you mean {close[0]!r}?"
            )
