import dataclasses
import enum
import pickle
from collections.abc import Callable
from typing import ClassVar, Literal, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, Int

import substrax_eqx as sx
from tests.common import Regression, batches, mlp, squared_error


class Shaped(Regression):
    weights: sx.Device[Float[Array, " classes"]]
    counts: sx.Device[Int[Array, " classes"]]


def seen_by_loss(experiment_class, read, **fields):
    """What `read(self)` gives inside the traced loss."""
    seen = []

    class Probe(experiment_class):
        def loss(self, model, batch):
            seen.append(read(self))
            return squared_error(model, batch)

    sx.setup(Probe(**fields), batches())
    return seen[0]


def test_each_marker_decides_what_traced_code_sees():
    width, scale = seen_by_loss(Regression, lambda e: (e.width, e.scale), width=5, scale=2)
    assert type(width) is int and width == 5
    assert isinstance(scale, jax.core.Tracer) and scale.dtype == jnp.float32


@pytest.mark.parametrize("hint", [float, sx.Host[float]])
def test_reading_a_host_field_names_it_and_both_other_markers(hint):
    class Hosted(Regression):
        alpha: hint = 0.5

    with pytest.raises(sx.HostFieldError, match=r"\.alpha, a Host field.*Device.*GraphConst"):
        seen_by_loss(Hosted, lambda e: e.alpha)


def test_host_hooks_read_device_fields_as_given():
    weights, seen = np.ones(3), []

    class Reads(Shaped):
        def schedules(self):
            seen.extend([self.scale, self.weights])
            return {}

    sx.setup(Reads(scale=2, weights=weights, counts=np.arange(3)), batches())
    assert type(seen[0]) is int and seen[1] is weights


def test_a_device_scalar_does_not_promote_bfloat16():
    for scale in (2, 2.0, np.float64(2), jnp.float32(2)):
        dtype = seen_by_loss(Regression, lambda e: (e.scale * jnp.bfloat16(1)).dtype, scale=scale)
        assert dtype == jnp.bfloat16


def test_a_teacher_model_is_a_device_field():
    class Distil(Regression):
        teacher: sx.Device[eqx.nn.MLP]

        def loss(self, model, batch):
            return squared_error(model, batch | {"y": jax.vmap(self.teacher)(batch["x"])})

    teacher = mlp(jax.random.key(7))
    labelled = [b | {"y": jax.vmap(teacher)(b["x"])} for b in batches()]
    run = sx.train(Distil(teacher=teacher), batches())
    expected = sx.train(Regression(), labelled).history["loss"]
    np.testing.assert_allclose(run.history["loss"], expected, rtol=1e-5)
    assert run.experiment.teacher is teacher


def test_a_device_array_is_copied_at_setup():
    class Weighted(Regression):
        weights: sx.Device[Float[Array, " n"]]

        def loss(self, model, batch):
            return self.weights.mean() * squared_error(model, batch)

    weights = np.ones(4096, np.float32)
    start = sx.setup(Weighted(weights=weights), batches())
    weights[:] = np.nan
    assert start.train().step == 8


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (sx.Device[float], 1),
        (sx.Device[float], np.float32(1)),
        (sx.Device[int], np.int64(1)),
        (sx.Device[Float[Array, "2"]], np.ones(2)),
        (sx.Device[Float[Array, ""]], 0.5),
        (sx.Device[Int[Array, ""]], 3),
        (sx.Device[float | None], None),
        (sx.Device[float] | None, 0.5),
        (sx.Device[dict[str, float]], {"a": 1, "b": 0.5}),
        (sx.GraphConst[tuple[int, ...]], (1, 2)),
        (sx.GraphConst[Callable], jax.nn.relu),
        (sx.GraphConst[jax.typing.DTypeLike], jnp.bfloat16),
        (sx.GraphConst[Literal["a", "b"]], "a"),
        (sx.GraphConst[enum.Enum], enum.Enum("Kind", "A").A),
        (list[str], ["a"]),
    ],
)
def test_ordinary_values_pass(hint, value):
    class Holder(sx.Experiment):
        field: hint

    assert Holder(field=value).field is value


def test_a_type_that_cannot_be_checked_at_run_time_passes():
    class Tokenizer(Protocol):
        def encode(self, text): ...

    class Holder(sx.Experiment):
        tokenizer: Tokenizer

    assert Holder(tokenizer="text").tokenizer == "text"


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (sx.Device[float], "0.1", "must be float, not the str '0.1'"),
        (sx.GraphConst[int], 2.5, "must be int, not the float 2.5"),
        (int, None, "must be int"),
        (sx.Device[Float[Array, "2"]], np.ones(3), r"must be .*shape \(3,\)"),
        (sx.Device[Float[Array, "2"]], np.arange(2), "must be .*int64"),
        (sx.GraphConst[list[int]], [1], "is a GraphConst.*hashable by content"),
        (sx.GraphConst[tuple], (1, [2]), "is a GraphConst"),
        (sx.GraphConst[object], object(), "is a GraphConst"),
        (sx.GraphConst[np.ndarray], np.ones(2), "is a GraphConst.*sx.Device"),
        (sx.Device[str], "relu", "is a Device field.*GraphConst"),
        (sx.Device[sx.Host[int]], 1, "must carry one marker"),
        (list[sx.Device[int]], [1], "must carry one marker"),
    ],
)
def test_a_wrong_value_names_its_field(hint, value, message):
    class Holder(sx.Experiment):
        field: hint

    with pytest.raises(sx.SetupError, match=f"Holder.field {message}"):
        Holder(field=value)


def test_dimension_names_are_shared_across_fields_but_not_instances():
    Shaped(weights=np.ones(3), counts=np.arange(3))
    Shaped(weights=np.ones(4), counts=np.arange(4))
    with pytest.raises(sx.SetupError, match=r"Shaped.counts .*one size.*\(4,\)"):
        Shaped(weights=np.ones(3), counts=np.arange(4))


def test_setup_checks_what_tree_at_skipped():
    broken = eqx.tree_at(lambda e: e.scale, Regression(), "big")
    with pytest.raises(sx.SetupError, match=r"Regression\.scale must be float"):
        sx.setup(broken, batches())


def test_a_marker_in_a_union_or_a_string_is_found():
    Rate = sx.Device[float]

    class Hidden(Regression):
        optional: sx.Device[float] | None = 0.5
        local: "Rate" = 0.5

    values = seen_by_loss(Hidden, lambda e: (e.optional, e.local))
    assert all(isinstance(value, jax.core.Tracer) for value in values)


def test_an_annotation_that_does_not_resolve():
    class Lazy(Regression):
        thing: "Missing" = None  # noqa: F821

    with pytest.raises(sx.SetupError, match=r"Lazy\.thing.*Missing.*TYPE_CHECKING"):
        Lazy()


def test_annotating_again_keeps_the_marker_unless_it_gives_another():
    class Again(Regression):
        scale: float = 3.0
        width: sx.Device[int] = 8

    values = seen_by_loss(Again, lambda e: (e.scale, e.width))
    assert all(isinstance(value, jax.core.Tracer) for value in values)
    assert Again().scale == 3.0


def test_every_field_is_keyword_only():
    class AbstractSolver(enum.Enum):
        EULER = 1

    class Again(Regression):
        scale: float = 3.0
        solver: sx.GraphConst[AbstractSolver] = AbstractSolver.EULER
        names: list = eqx.field(default_factory=list)
        required: int

    assert all(field.kw_only for field in dataclasses.fields(Again))
    with pytest.raises(TypeError, match="positional"):
        Again(1)


def test_assigning_an_inherited_field_without_an_annotation_is_refused():
    class Noisy(sx.Experiment):
        noise: float = 0.1

    with pytest.raises(sx.SetupError, match=r"Wide\.width is assigned without an annotation"):

        class Wide(Regression):
            width = 64

    with pytest.raises(sx.SetupError, match=r"Mixed\.noise is assigned without"):

        class Mixed(Regression, Noisy):
            noise = 0.2

    class KeepsDefault(Regression, Noisy):
        noise: sx.Device[float]

    assert KeepsDefault().noise == 0.1


def test_a_class_variable_may_be_overridden():
    class Base(Regression):
        title: ClassVar[str] = "base"

    class Child(Base):
        title = "child"

    assert Child().title == "child"


def test_a_field_named_like_a_hook_is_refused():
    with pytest.raises(sx.SetupError, match=r"Named\.optimizer has the name of a hook"):

        class Named(Regression):
            optimizer: str = "adam"


def test_a_misspelt_field():
    with pytest.raises(TypeError, match=r"no field 'widht'\. Did you mean 'width'"):
        Regression(widht=3)


def test_an_experiment_pickles():
    assert pickle.loads(pickle.dumps(Regression(width=3))) == Regression(width=3)


def test_dataclasses_replace_works_and_checks():
    assert dataclasses.replace(Regression(width=3), scale=2.0) == Regression(width=3, scale=2.0)
    with pytest.raises(sx.SetupError):
        dataclasses.replace(Regression(), width="3")
