import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import pytest

import substrax_eqx as sx
from tests.common import batches, mlp, squared_error

IMPORT = """
import json, os, sys
import beartype, equinox, jax, jaxtyping, optax

def facts():
    return {**{k: repr(v) for k, v in jax.config.values.items()}, **os.environ}

modules, before = set(sys.modules), facts()
import substrax_eqx
changed = [name for name, value in facts().items() if before.get(name) != value]
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(json.dumps([changed, sorted({name.split(".")[0] for name in set(sys.modules) - modules})]))
"""


def test_import_loads_nothing_optional_and_changes_nothing():
    output = subprocess.check_output([sys.executable, "-c", IMPORT], text=True)
    changed, loaded = json.loads(output)
    assert changed == []
    required = {"beartype", "equinox", "jax", "jaxtyping", "numpy", "optax"}
    assert set(loaded) - sys.stdlib_module_names - required == {"substrax_eqx"}


USER_FILE = """
from typing import Any, assert_type

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import EXCLUDE_BIAS_AND_NORM_SCALE, OptimizerConfig, ParamGroup, Where
from substrax_eqx.testing import assert_frozen, assert_max_compiles

Batch = dict[str, Array]


class Digits(sx.Experiment):
    width: sx.GraphConst[int] = 128
    smoothing: sx.Device[float] = 0.05
    max_epochs: int = 20

    def build_model(self, key: PRNGKeyArray) -> eqx.nn.MLP:
        return eqx.nn.MLP(64, 10, self.width, depth=2, key=key)

    def loss(self, model: eqx.nn.MLP, batch: Batch) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(batch["y"], 10), self.smoothing)
        return optax.softmax_cross_entropy(jax.vmap(model)(batch["x"]), targets).mean()

    def metrics(self, model: eqx.nn.MLP, batch: Batch) -> dict[str, Array]:
        return {"accuracy": jax.vmap(model)(batch["x"]).argmax(-1) == batch["y"]}

    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(optimizer_type="adamw", learning_rate=3e-3, weight_decay=0.05,
                               weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE)

    def schedules(self) -> dict[str, Any]:
        return {"learning_rate": lambda total: sx.one_cycle(total, 3e-3),
                "smoothing": lambda total: lambda t: 0.1 * (1 - t / total)}


class WithKeywords(sx.Experiment):
    size: int = 3
    weights: sx.Device[Float[Array, " classes"]]  # Required, after a field with a default.

    def loss(self, model: Any, batch: Batch, *, key: PRNGKeyArray, state: eqx.nn.State) -> sx.Loss:
        return sx.Loss(self.weights.sum(), weight=3, terms={"a": batch["x"].sum()}, state=state)

    def metrics(self, net: Any, rows: Batch, step: Array, training: bool) -> dict[str, sx.Mean]:
        return {"mean": sx.Mean(rows["x"].sum(), step)}

    def forward(self, model, batch, *, key):
        return model(batch, key=key)

    def param_groups(self) -> dict[str, ParamGroup]:
        return {"head": ParamGroup(Where(lambda m: m.head), ratio=0.1)}

    def train_step(self, model: Any, optimizers: dict[str, Any], batch: Batch, *, key: Array):
        return sx.Step(model, optimizers, batch["x"].sum())


train_set = val_set = {"x": np.zeros((64, 64)), "y": np.zeros(64, int)}
with assert_max_compiles(2):
    run = sx.train(Digits(), sx.ArrayLoader(train_set, batch_size=32, shuffle=True),
                   val=sx.ArrayLoader(val_set, batch_size=256))
print(run, run.model, run.history["val/accuracy"].max())
assert_frozen(run, run.train(), Where(lambda m: m.layers))
sx.cli(Digits, lambda experiment: sx.ArrayLoader(train_set, experiment.width))
assert_type(Digits(width=3).smoothing, float)
assert_type(run.model, Any)


class Typed(sx.Experiment[eqx.nn.MLP]):
    width: sx.GraphConst[int] = 8


typed = sx.setup(Typed(width=4), [], max_epochs=3, accum=2, precision="bfloat16")
assert_type(typed.model, eqx.nn.MLP)
assert_type(typed.train().best().eval_model, eqx.nn.MLP)
assert_type(sx.train(Typed(), []).model, eqx.nn.MLP)
assert_type(sx.sweep(Typed(), [], {"seed": [0, 1]}, accum=2).best().model, eqx.nn.MLP)
assert_type(sx.load(Typed(), "runs/a").model, eqx.nn.MLP)
settings: sx.Settings = {"max_steps": 3, "monitor": ("accuracy", "max")}
sx.train(Typed(), [], **settings)

Digits(width="wide")  # wrong
Digits(widht=3)  # wrong
Digits(3)  # wrong
WithKeywords()  # wrong
run.histroy  # wrong
typed.model.layres  # wrong
"""
USER_FILE += "".join(
    f"sx.{function}(Digits(), [], {keyword})  # wrong\n"
    for function in ("train", "setup", "sweep")
    for keyword in ("max_epoch=3", 'accum="two"', 'precision="fp16"')
)


def test_a_users_file_passes_pyright(tmp_path):
    pytest.importorskip("pyright")
    (tmp_path / "user.py").write_text(USER_FILE)
    config = {"extraPaths": [str(Path(sx.__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = json.loads(result.stdout)["generalDiagnostics"]
    errors = {d["range"]["start"]["line"]: d["message"] for d in found if d["severity"] == "error"}
    wrong = {i for i, line in enumerate(USER_FILE.split("\n")) if line.endswith("# wrong")}
    assert errors.keys() == wrong, errors


@pytest.mark.parametrize("base", [sx.Experiment, sx.Experiment[eqx.nn.MLP]], ids=["bare", "typed"])
def test_an_experiment_may_name_the_type_of_its_model(base):
    class Fit(base):
        width: sx.GraphConst[int] = 4

        def build_model(self, key):
            return mlp(key, self.width)

        def loss(self, model, batch):
            return squared_error(model, batch)

    assert sx.setup(Fit(width=5), batches()).model.width_size == 5
