import dataclasses
import enum
import signal
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, assert_same_run, batches


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Augment:
    flip: bool = False
    crop: int = 4


class Documented(Regression):
    size: int = 8
    """Rows in a batch."""


class Script(Documented):
    """Fits 100% of a curve."""

    size: int = 8
    max_epochs: int = 2
    rate: float = 1
    kind: sx.GraphConst[Literal["a", "b"]] = "a"
    color: Color = Color.RED
    sizes: Sequence[int] = (1, 2)
    limit: sx.Device[float | None] = None
    augment: Augment = Augment()
    tags: list[str] = eqx.field(default_factory=list)
    config: OptimizerConfig = OptimizerConfig(learning_rate=0.1)
    weights: sx.Device[Float[Array, " n"]] = eqx.field(default_factory=lambda: jnp.ones(2))
    activation: sx.GraphConst[Callable] = jax.nn.relu
    anything: Any = None


def data(experiment):
    return batches(size=experiment.size), batches(2)


def help_of(cls, capsys):
    with pytest.raises(SystemExit) as caught:
        sx.cli(cls, data, ["--help"])
    assert caught.value.code == 0
    return " ".join(capsys.readouterr().out.replace("│", "").split())


def test_flags_give_the_run_that_keywords_do(capsys):
    run = sx.cli(
        Script, data, ["--scale", "0.5", "--seed", "3", "--max-epochs", "1", "--val-every", "4"]
    )
    expected = sx.train(Regression(scale=0.5), batches(), val=batches(2), seed=3, val_every=4)
    assert_same_run(run, expected)
    assert capsys.readouterr().out == f"{run}\n"
    assert "seed=3 (keyword)" in str(run)
    assert "accum" not in str(run)


def test_fields_of_every_plain_type_are_flags():
    flags = "--kind b --color BLUE --sizes 3 4 5 --limit 2 --augment.flip --tags x y --rate 0.5"
    given = sx.cli(Script, data, [*flags.split(), "--config.b1", "0.5"]).experiment
    assert (given.kind, given.color, list(given.sizes)) == ("b", Color.BLUE, [3, 4, 5])
    assert (given.limit, given.augment, given.tags) == (2, Augment(flip=True), ["x", "y"])
    assert (given.rate, given.config.b1, given.config.learning_rate) == (0.5, 0.5, 0.1)
    np.testing.assert_array_equal(given.weights, [1, 1])


def test_help_has_the_docstrings_and_no_flag_for_arrays(capsys):
    text = help_of(Script, capsys)
    assert "Fits 100% of a curve." in text
    assert "--size INT Rows in a batch. (default: 8)" in text
    assert "--max-epochs INT Epochs to train. (default: 2)" in text
    assert not any(flag in text for flag in ("--weights", "--activation", "--anything"))
    assert "Trains Documented." in help_of(Documented, capsys)


def test_a_field_without_a_default_is_required(capsys):
    class Needs(Documented):
        folder: str

    with pytest.raises(SystemExit, match="2"):
        sx.cli(Needs, data, [])
    assert "--folder" in capsys.readouterr().err


def test_resumes_from_the_command_line(tmp_path):
    flags = ["--run-dir", str(tmp_path), "--monitor", "loss", "min"]
    sx.cli(Script, data, [*flags, "--max-epochs", "1"])
    with pytest.raises(SystemExit, match=r"error: .*resume"):
        sx.cli(Script, data, flags)
    assert_same_run(sx.cli(Script, data, [*flags, "--resume"]), sx.cli(Script, data, []))


@pytest.mark.parametrize(
    ("loaders", "validates"),
    [
        (batches(), False),
        ({"train": batches()}, False),
        ({"train": batches(), "val": batches(2)}, True),
    ],
)
def test_forms_of_data(loaders, validates):
    assert ("val/loss" in sx.cli(Regression, lambda _: loaders, []).history) == validates


@pytest.mark.parametrize(
    ("loaders", "flags", "message"),
    [
        ({"train": [], "test": []}, "", r"keys \['train', 'test'\]"),
        (([], [], []), "", "a tuple of 3"),
        (batches(), "--accum 3", "accum"),
        (batches(), "--scale 1e30", "[Ss]tep"),
    ],
)
def test_mistakes_exit_with_one_message(loaders, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        sx.cli(Regression, lambda _: loaders, flags.split())


def test_ctrl_c_prints_the_run_so_far(capsys):
    class Impatient(Regression):
        callbacks: tuple[Any, ...] = (sx.every(3, lambda _: signal.raise_signal(signal.SIGINT)),)

    with pytest.raises(SystemExit, match="130"):
        sx.cli(Impatient, lambda _: batches(), [])
    assert "step 3 of 8" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [(Regression(), data), (Regression, batches())])
def test_needs_a_class_and_a_function(arguments):
    with pytest.raises(sx.SetupError, match="class, not an instance, and a function"):
        sx.cli(*arguments, [])
