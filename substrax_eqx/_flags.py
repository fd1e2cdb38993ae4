"""The command line's flags: one for each plain field of an experiment, and for most settings."""

import ast
import contextlib
import copy
import dataclasses
import enum
import inspect
import itertools
import textwrap
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import equinox as eqx

from ._errors import import_extra
from ._experiment.experiment import Experiment
from ._experiment.markers import fields_of, mentioned
from ._plan.settings import Settings
from ._secrets import Redaction, is_wholly_hidden, names_a_credential, redacted

_PLAIN_TYPES = (int, float, str, Path, type(None), enum.Enum, Sequence, Mapping, frozenset)
_HELP_OF_SETTINGS = {
    "max_epochs": "Epochs to train.",
    "max_steps": "Optimizer steps to train.",
    "accum": "Micro-batches per optimizer step.",
    "seed": "The root of all randomness.",
    "val_every": "Steps between validations.",
    "on_nonfinite": "What a non-finite loss or gradient does.",
    "steps_per_call": "Steps fused into one call.",
    "progress": "Whether to show a progress bar.",
    "run_dir": "Where checkpoints and logs go.",
    "resume": "Continue the run in --run-dir.",
    "checkpoint_every": "Steps between checkpoints.",
    "keep": "How many of the best checkpoints stay.",
    "monitor": "The validation name that ranks checkpoints, and its direction.",
    "patience": "Validations without gain before stopping.",
    "ema": "The decay of a moving average of the weights.",
    "log_every": "Steps between log entries.",
    "precision": "The precision of matmuls and convolutions.",
    "mesh": "Split batches over all devices.",
    "fsdp": "Also shard the parameters and the optimizer.",
}
# The settings whose own types allow more than a flag can say.
_TYPES_AS_FLAGS = {
    "run_dir": Path | None,
    "mesh": Literal["all"] | None,
    "monitor": tuple[str, Literal["min", "max"]] | None,
}


class Flags(NamedTuple):
    """What a command line says."""

    fields: dict[str, Any]
    """Each field of the experiment that has a flag."""
    settings: dict[str, Any]
    """The other settings, where they differ from their defaults."""


def parse_flags(cls: type[Experiment], args: Sequence[str] | None) -> Flags:
    """Reads `args`, or the command line's. On `--help` or a wrong flag, it prints and exits."""
    tyro = import_extra("tyro", "cli")
    own_hints = {name: field.hint for name, field in fields_of(cls).items()}
    hints = typing.get_type_hints(Settings) | _TYPES_AS_FLAGS | own_hints
    helps = _HELP_OF_SETTINGS | _field_docstrings(cls)
    fields = [f for f in dataclasses.fields(cls) if f.init and _fits_a_flag(hints[f.name])]
    setting_names = _HELP_OF_SETTINGS.keys() - own_hints.keys()
    settings = [f for f in dataclasses.fields(Settings) if f.name in setting_names]

    flags = []
    for field in fields + settings:
        hint = typing.Annotated[hints[field.name], tyro.conf.arg(help=helps.get(field.name))]
        flags.append((field.name, hint, copy.copy(field)))
    options = dataclasses.make_dataclass("Options", flags, kw_only=True)

    registry = tyro.constructors.ConstructorRegistry()
    registry.struct_rule(_SecretDefaults(tyro))
    with registry:
        values = vars(tyro.cli(options, args=args, description=_description(cls)))
    return Flags(
        fields={f.name: values[f.name] for f in fields},
        settings={f.name: values[f.name] for f in settings if values[f.name] != f.default},
    )


class _SecretDefaults:
    """A rule for tyro that keeps secret defaults out of its help, and changes nothing else.

    tyro asks it about each value that it may split into several flags, at any depth.
    """

    def __init__(self, tyro: Any) -> None:
        self._tyro = tyro
        self._is_asking_tyro = False
        self._wholly_secret: list[Any] = []  # Defaults of which every part is secret too.

    def __call__(self, info: Any) -> Any:
        if self._is_asking_tyro:
            return None  # On to tyro's own rules.
        self._is_asking_tyro = True
        try:
            spec = self._tyro.constructors.ConstructorRegistry.get_struct_spec(info)
        finally:
            self._is_asking_tyro = False
        if not isinstance(spec, self._tyro.constructors.StructConstructorSpec):
            return spec
        return dataclasses.replace(spec, fields=tuple(self._masked(f, info) for f in spec.fields))

    def _masked(self, field: Any, parent: Any) -> Any:
        if field.default is self._tyro.MISSING or field.default is self._tyro.MISSING_NONPROP:
            return field
        owner = parent.type if dataclasses.is_dataclass(parent.type) else None
        clean = redacted(field.default, field.name, owner)
        if any(parent.default is secret for secret in self._wholly_secret):
            clean = Redaction()
        if clean is field.default:
            return field
        if is_wholly_hidden(clean) or names_a_credential(field.name):
            self._wholly_secret.append(field.default)
        hint = self._tyro.conf.arg(help_behavior_hint=f"(default: {clean})")
        return dataclasses.replace(field, type=typing.Annotated[field.type, hint])


def _description(cls: type) -> str:
    written = vars(cls).get("__doc__") or ""
    is_generated = written.startswith(f"{cls.__name__}(")  # By dataclasses, from the signature.
    if written and not is_generated:
        return inspect.cleandoc(written)
    return f"Trains {cls.__name__}."


def _field_docstrings(cls: type) -> dict[str, str]:
    """The string under each field. Only the source has these, so they may be out of reach."""
    found = {}
    for owner in reversed(cls.__mro__[: cls.__mro__.index(Experiment)]):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found


def _fits_a_flag(hint: Any) -> bool:
    """Arrays, models and functions keep their defaults."""

    def fits(item: Any) -> bool:
        cls = typing.get_origin(item) or item
        if not isinstance(cls, type) or cls in (types.UnionType, typing.Annotated):
            return True
        is_config = dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module)
        return is_config or issubclass(cls, _PLAIN_TYPES)

    return all(map(fits, mentioned(hint)))
