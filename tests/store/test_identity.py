"""`sx.load` gives the function that was saved, or refuses."""

import dataclasses
import enum
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches
from tests.store.format_1 import make
from tests.store.helpers import contents


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass(frozen=True)
class Options:
    depth: int = 1


class Configured(Regression):
    mean: sx.Device[jax.Array] = eqx.field(default_factory=lambda: jnp.zeros(3))
    points: sx.Device[dict | None] = None
    name: str = "relu"
    function: sx.GraphConst[Callable | None] = None
    size: Size = Size.SMALL
    options: sx.GraphConst[Options] = Options()
    folder: Path = Path("here")
    api_key: str = ""

    def build_model(self, key):
        activation = self.function or getattr(jax.nn, self.name)
        return eqx.nn.MLP(3, "scalar", self.width, self.options.depth, activation, key=key)

    def forward(self, model, batch):
        return self.scale * jax.vmap(model)(batch["x"] - self.mean)


def saved(experiment, path, **settings):
    run = sx.setup(experiment, batches(), **settings)
    run.save(path)
    return run


@pytest.mark.parametrize("given", [Configured, Configured()], ids=["class", "instance"])
def test_fields_at_their_default_take_their_saved_values(tmp_path, given):
    points = {"x": np.arange(300_000, dtype=np.float32), "n": 3}  # Enough to be stored apart.
    plain = {"width": 4, "name": "tanh", "size": Size.LARGE, "options": Options(2)}
    experiment = Configured(mean=jnp.ones(3), points=points, folder=Path("there"), **plain)
    run = saved(experiment, tmp_path, schedules={"scale": 3.0})
    loaded = sx.load(given, tmp_path)
    assert eqx.tree_equal(loaded.experiment, run.experiment)
    np.testing.assert_array_equal(loaded.predict(batches(1)), run.predict(batches(1)))
    assert "Changed" not in sx.binding_report(loaded)


def test_a_field_given_otherwise_applies_and_is_listed(tmp_path):
    saved(Configured(scale=3.0), tmp_path)
    loaded = sx.load(Configured(scale=2.0), tmp_path)
    assert loaded.experiment.scale == 2
    assert "scale was 3" in sx.binding_report(loaded)


def test_a_model_with_other_parts_is_refused_by_load_and_by_a_resume(tmp_path):
    saved(Configured(name="tanh"), tmp_path / "name")
    saved(Configured(function=lambda x: jnp.tanh(x)), tmp_path / "lambda")
    before = contents(tmp_path)
    others = {"name": Configured(name="gelu"), "lambda": Configured(function=lambda x: x * x)}
    for folder, other in others.items():
        with pytest.raises(sx.SetupError, match=r"model\.activation"):
            sx.load(other, tmp_path / folder)
        with pytest.raises(sx.SetupError, match=r"model\.activation"):
            sx.setup(other, batches(), run_dir=tmp_path / folder, resume=True)
    with pytest.raises(sx.SetupError, match=r"Configured\.function, which could not be stored"):
        sx.load(Configured, tmp_path / "lambda")
    assert contents(tmp_path) == before
    rewritten = Configured(function=lambda value: jax.nn.tanh(value))
    assert sx.load(rewritten, tmp_path / "lambda").step == 0


def test_a_flag_of_a_given_model_counts(tmp_path):
    class Dropped(sx.Experiment):
        def loss(self, model, batch):
            return model[0].sum()

    saved(Dropped(), tmp_path, model=[jnp.ones(2), eqx.nn.Dropout(0.5), None])
    with pytest.raises(sx.SetupError, match=r"model\.1\.p was 0\.5, and is now 0\.1"):
        sx.load(Dropped, tmp_path, model=[jnp.ones(2), eqx.nn.Dropout(0.1), None])


def test_a_secret_is_not_stored_and_must_be_given_again(tmp_path):
    secret = "sk-0123456789abcdefghij"
    saved(Configured(api_key=secret), tmp_path)
    assert not any(secret.encode() in data for data in contents(tmp_path).values())
    with pytest.raises(sx.SetupError, match="is a secret"):
        sx.load(Configured, tmp_path)
    assert "Changed" not in sx.binding_report(sx.load(Configured(api_key=secret), tmp_path))


def test_format_1_gives_its_scalar_fields_and_can_be_trained_on():
    class OtherDefaults(make.Approach):
        power: sx.GraphConst[int] = 4

    stored = Path(make.__file__).with_name("run")
    loaded = sx.load(OtherDefaults, stored, "latest")
    assert loaded.experiment.power == 2
    with pytest.raises(sx.SetupError, match="optimizer="):
        loaded.replace(loader=make.Counting())
    run = loaded.replace(loader=make.Counting(), optimizer=None, schedules=None, val=[np.zeros(2)])
    assert (run.step, run.total_steps) == (5, 12)
    assert "afresh" not in sx.binding_report(run)


def test_an_object_that_cannot_be_stored_is_not_taken_for_the_default(tmp_path):
    class Solver(eqx.Module):
        order: int

    class Solving(Regression):
        solver: sx.GraphConst[Solver] = Solver(1)

    saved(Solving(solver=Solver(4)), tmp_path)
    with pytest.raises(sx.SetupError, match=r"Solving\.solver, which could not be stored"):
        sx.load(Solving, tmp_path)
    assert "Changed" not in sx.binding_report(sx.load(Solving(solver=Solver(4)), tmp_path))
