"""The class that users subclass."""

import contextlib
import copy
import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, dataclass_transform

import equinox as eqx
import jax
import optax
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree
from typing_extensions import TypeVar

from .._core.errors import HostFieldError, SetupError, did_you_mean
from .._core.secrets import redacted
from ..optim import OptimizerConfig, ParamGroup, Rule
from .checks import check_values
from .gradient import differentiated, keywords_for_loss
from .keywords import declared_keywords
from .markers import remember_local_names
from .results import Loss, State, Step

HOOKS = (
    "build_model",
    "loss",
    "loss_and_gradient",
    "after_update",
    "metrics",
    "finalize_metrics",
    "forward",
    "optimizer",
    "param_groups",
    "schedules",
    "optimizers",
    "train_step",
)
_NOT_A_FIELD = re.compile(r"\b(ClassVar|KW_ONLY|AbstractVar|AbstractClassVar)\b")

Model = TypeVar("Model", default=Any)
"""The type of an experiment's model."""


@jax.tree_util.register_static
class Hidden:
    """Stands in for a Host field in the experiment that traced hooks receive."""


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field, eqx.field))
class _KeywordOnly(type(eqx.Module)):
    """Tells type checkers that fields are keyword-only. They ask the metaclass before the class."""

    if not TYPE_CHECKING:

        def __call__(cls, *args: Any, **fields: Any) -> "Experiment":
            with _reads_ignored(cls):
                return super().__call__(*args, **fields)


class Experiment(eqx.Module, Generic[Model], metaclass=_KeywordOnly):
    """A model, a loss and their settings. Subclass it, add marked fields and override hooks.

    A traced hook also receives whichever of these keywords it declares: `key`, `state` (the
    `eqx.nn.State`, or the tree in an `sx.State`), `step` (the traced step, from 1) and `training`
    (a Python bool).
    """

    # What has been read from any instance, which tells a helper from a misspelt hook.
    __names_read__: ClassVar[set[str]] = set()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        remember_local_names(cls)
        cls.__names_read__ = set()
        annotations = inspect.get_annotations(cls)
        inherited = {
            field.name: field
            for base in reversed(cls.__mro__[1:])
            if dataclasses.is_dataclass(base)
            for field in dataclasses.fields(base)
        }
        for name in vars(cls).keys() & inherited.keys() - annotations.keys():
            raise SetupError(
                f"{cls.__name__}.{name} is assigned without an annotation, so the inherited "
                f"field would ignore the value. Write `{name}: <type> = ...`."
            )
        for name, annotation in annotations.items():
            if name in HOOKS:
                raise SetupError(
                    f"The field {cls.__name__}.{name} has the name of a hook. Rename it, "
                    f"to {name}_name for example."
                )
            if not _NOT_A_FIELD.search(str(annotation)):
                declared = vars(cls).get(name, inherited.get(name, dataclasses.MISSING))
                setattr(cls, name, _keyword_only(declared))

    def __check_init__(self) -> None:
        check_values(self)

    def __repr__(self) -> str:
        """As Equinox prints any Module, but without secrets."""
        clean = {name: redacted(value, name) for name, value in vars(self).items()}
        with _reads_ignored(type(self)):
            return eqx.tree_pformat(with_values(self, clean))

    if not TYPE_CHECKING:
        # Methods stay plain methods, so `lax.scan(self.helper, ...)` never hashes a traced field.
        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            type(self).__names_read__.add(name)
            if type(value) is Hidden:
                raise HostFieldError(
                    f"Traced code read {type(self).__name__}.{name}, a Host field. Mark it "
                    "sx.Device[...] to make it an input of the program, or sx.GraphConst[...] "
                    "if it shapes the program."
                )
            return value

        def __new__(cls, *args: Any, **fields: Any) -> Self:
            known = inspect.signature(cls.__init__).parameters
            if not any(p.kind is p.VAR_KEYWORD for p in known.values()):
                for name in fields.keys() - known.keys():
                    raise TypeError(
                        f"{cls.__name__} has no field {name!r}.{did_you_mean(name, known)}"
                    )
            return super().__new__(cls)

    def build_model(self, key: PRNGKeyArray, /) -> PyTree | tuple[PyTree, eqx.nn.State | State]:
        """Host: the model, or `(model, state)`. Required unless `model=` is passed."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any, /, *args: Any, **kwargs: Any) -> ArrayLike | Loss:
        """Traced: the mean loss of a batch. Required, except in manual mode."""
        raise NotImplementedError

    def loss_and_gradient(
        self, model: Any, batch: Any, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        """Traced: the loss or `Loss` of a batch, and the gradient that the optimizer is to get.

        By default it differentiates `loss`, to which it passes the keywords on. The gradient has
        the form that `eqx.filter_grad` gives, with zeros for frozen leaves.
        """
        if type(self).loss is Experiment.loss:
            raise SetupError(
                f"{type(self).__name__} must define loss() to call super().loss_and_gradient()."
            )
        keywords = keywords_for_loss(kwargs, declared_keywords(self, "loss"))
        return differentiated(self.loss, model, batch, keywords)

    def after_update(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traced: the model after each applied step, or `(model, state)` if it takes `state`.

        It may change the value of any array, frozen ones included.
        """
        if "state" in kwargs:
            return model, kwargs["state"]
        return model

    def metrics(self, model: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Traced: per-example arrays, batch means, or `Mean`, `Sum`, `Max`, `Min` or `Concat`."""
        return {}

    def finalize_metrics(self, metrics: dict[str, Any], /) -> Mapping[str, Any]:
        """Host: reduces to scalars whatever is not one yet."""
        return metrics

    def forward(self, model: Any, batch: Any, /, *args: Any, **kwargs: Any) -> PyTree:
        """Traced: the outputs for a batch. Required for `predict` and `export`."""
        raise NotImplementedError

    def optimizer(self) -> OptimizerConfig | Rule | optax.GradientTransformation | optax.MultiSteps:
        """Host: the optimizer. By default, Adam at 1e-3."""
        return OptimizerConfig(learning_rate=1e-3)

    def param_groups(self) -> dict[str, ParamGroup]:
        """Host: the parameter groups, by name."""
        return {}

    def schedules(self) -> dict[str, Any]:
        """Host: for each key a constant, or a factory `total -> (t -> value)`."""
        return {}

    def optimizers(self, model: Any, /) -> Mapping[str, Any]:
        """Host, in manual mode: a dict of `Optimizer`s, which may nest."""
        raise NotImplementedError

    def train_step(
        self, model: Any, optimizers: Any, batch: Any, /, *args: Any, **kwargs: Any
    ) -> Step:
        """Traced: one whole step. Defining it turns on manual mode."""
        raise NotImplementedError


@contextlib.contextmanager
def _reads_ignored(cls: type[Experiment]) -> Iterator[None]:
    """For where Equinox reads every field, which is no use of any."""
    read = set(cls.__names_read__)
    try:
        yield
    finally:
        cls.__names_read__ = read


def _keyword_only(declared: Any) -> Any:
    """A keyword-only field from a field or a default."""
    if not isinstance(declared, dataclasses.Field):
        return dataclasses.field(default=declared, kw_only=True)
    field = copy.copy(declared)
    field.kw_only = True
    return field


def with_values(experiment: Experiment, values: Mapping[str, Any]) -> Any:
    """A copy with some fields replaced, unchecked and without running `__init__`."""
    replaced = object.__new__(type(experiment))
    vars(replaced).update(vars(experiment), **values)
    return replaced
