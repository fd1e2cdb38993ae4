import dataclasses
import enum
import json
import re
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import substrax_eqx as sx
from substrax_eqx._api.flags import parse_flags
from substrax_eqx._experiment.settings import SETTINGS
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
    assert re.search(r"--max-epochs INT Epochs to train\.[^(]* \(default: 2\)", text)
    assert "--config FILE" in text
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


def test_each_plain_setting_has_a_flag_with_help(capsys):
    text = help_of(Regression, capsys)
    for name, setting in SETTINGS.items():
        assert bool(re.search(rf"--{name.replace('_', '-')}[ ,]", text)) == bool(setting.flag), name
    assert "--accum INT Micro-batches in a step. (default: 1)" in text


@pytest.mark.parametrize(
    ("flags", "monitor"), [("loss", "loss"), ("accuracy max", ("accuracy", "max"))]
)
def test_monitor_takes_a_direction_where_it_needs_one(flags, monitor):
    assert parse_flags(Regression, ["--monitor", *flags.split()]).settings == {"monitor": monitor}


FILES = {
    "a.yaml": """
        rate: 1e-3
        color: BLUE
        sizes: [3, 4]
        augment: {flip: true}
        config: {b1: 0.5}
        run-dir: runs/a
        monitor: [accuracy, max]
        accum: 2
    """,
    "a.toml": """
        rate = 1e-3
        color = "BLUE"
        sizes = [3, 4]
        run-dir = "runs/a"
        monitor = ["accuracy", "max"]
        accum = 2
        augment.flip = true
        [config]
        b1 = 0.5
    """,
    "a.json": """{
        "rate": 1e-3, "color": "BLUE", "sizes": [3, 4], "augment": {"flip": true}, "accum": 2,
        "config": {"b1": 0.5}, "run_dir": "runs/a", "monitor": ["accuracy", "max"]
    }""",
}


def config(folder, text, name="a.yaml"):
    (folder / name).write_text(text)
    return ["--config", str(folder / name)]


@pytest.mark.parametrize("name", FILES)
def test_a_file_says_what_flags_do(name, tmp_path):
    flags = "--rate 0.001 --color BLUE --sizes 3 4 --augment.flip --config.b1 0.5 --accum 2"
    flags += " --run-dir runs/a --monitor accuracy max"
    found = parse_flags(Script, config(tmp_path, FILES[name], name))
    expected = parse_flags(Script, flags.split())
    assert list(found.fields.pop("sizes")) == list(expected.fields.pop("sizes"))
    assert found == expected
    assert found.fields["config"] == OptimizerConfig(learning_rate=0.1, b1=0.5)
    assert found.settings["run_dir"] == Path("runs/a")


def test_flags_override_the_file_even_with_a_default(tmp_path):
    flags = ["--rate", "1", "--accum", "1", *config(tmp_path, FILES["a.yaml"])]
    found = parse_flags(Script, [*flags, "--augment.crop", "2"])
    assert (found.fields["rate"], found.fields["augment"]) == (1, Augment(flip=True, crop=2))
    assert "accum" not in found.settings


def test_a_required_field_may_come_from_the_file(tmp_path):
    class Needs(Documented):
        folder: Path

    run = sx.cli(Needs, data, config(tmp_path, "folder: here\nseed: 3"))
    assert run.experiment.folder == Path("here")
    assert_same_run(run, sx.train(Regression(), batches(), val=batches(2), seed=3))


def test_a_plain_field_named_config_keeps_its_flag(tmp_path):
    class Own(Regression):
        config: str = "small"

    _, path = config(tmp_path, "seed: 3")
    found = parse_flags(Own, ["--config", "large", "--config-file", path])
    assert (found.fields["config"], found.settings) == ("large", {"seed": 3})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "max_epoch: 3", "a.yaml, 'max_epoch' .*Did you mean 'max_epochs'"),
        ("a.yaml", "weights: [1, 2]", "'weights' is not a key.*The keys are .*rate"),
        ("a.yaml", "augment: {flop: true}", "'augment.flop' .*Did you mean 'flip'"),
        ("a.yaml", "accum: two", "accum must be int, not 'two'"),
        ("a.yaml", "accum: 0", "accum must be an integer > 0"),
        ("a.yaml", "size: true", "size must be int, not True"),
        ("a.yaml", "sizes: [1, 2, x]", r"sizes must be Sequence\[int\]"),
        ("a.yaml", "tags: abc", r"tags must be list\[str\]"),
        ("a.yaml", "color: GREEN", "color must be 'RED' or 'BLUE', not 'GREEN'"),
        ("a.yaml", "precision: fp16", "must be 'float32' or 'bfloat16' or null, not 'fp16'"),
        ("a.yaml", "val_every: 1\nval-every: 2", "given twice"),
        ("a.yaml", "- 1", "must map names to values"),
        ("a.yaml", "a: [", "Cannot read"),
        ("a.toml", "a: 1", "Cannot read"),
        ("a.json", "{", "Cannot read"),
        ("a.ini", "", "must end in .yaml"),
    ],
)
def test_mistakes_in_a_file(name, text, message, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        sx.cli(Script, data, config(tmp_path, text, name))


def test_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: Cannot read .*none\.yaml"):
        sx.cli(Script, data, ["--config", str(tmp_path / "none.yaml")])


def test_a_secret_in_a_file_is_not_shown(tmp_path, capsys):
    class Private(Regression):
        licence: str = eqx.field(default="", repr=False)

    with pytest.raises(SystemExit, match="0"):
        sx.cli(Private, data, [*config(tmp_path, "licence: s3cret"), "--help"])
    assert "s3cret" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="licence must be str") as caught:
        sx.cli(Private, data, config(tmp_path, "licence: 123456"))
    assert "123456" not in str(caught.value)


class BothHorizons(Regression):
    max_epochs: int = 2
    max_steps: int = 5


@pytest.mark.parametrize(
    ("cls", "in_file", "flags", "steps"),
    [
        (Script, {}, "--max-steps 20", 20),
        (Script, {}, "--max_steps=20 --max-epochs 2", 16),
        (Script, {"max_steps": 20}, "", 20),
        (Script, {"max_steps": 3}, "--max-epochs 2", 16),
        (Regression, {"max_epochs": 1}, "--max-steps 20", 20),
        (BothHorizons, {}, "", 5),
        (BothHorizons, {}, "--max-epochs 2", 16),
    ],
)
def test_a_horizon_replaces_both(cls, in_file, flags, steps, tmp_path):
    args = [*config(tmp_path, json.dumps(in_file), "a.json"), *flags.split()]
    assert sx.cli(cls, lambda _: batches(), args).step == steps
