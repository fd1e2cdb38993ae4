import asyncio
import json
import shutil

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import Regression, assert_same_run, batches, mlp, xla_compiles
from tests.store import scenarios
from tests.store.helpers import (
    contents,
    flip_bit,
    largest_file,
    plain,
    read_lines,
    saved_steps,
    scripted,
)


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    path = tmp_path_factory.mktemp("four")
    plain(run_dir=path).train(until=4)
    return path


@pytest.fixture
def halfway(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "run")


@pytest.mark.parametrize("name", ["array", "manual", "lbfgs"])
def test_resume_equals_the_uninterrupted_run(name, tmp_path):
    whole = scenarios.setup(name).train()
    if name == "array":
        assert whole.stop_reason == "patience"
        assert len(set(whole.history["learning_rate"])) > 1
    # The second stop is after the plateau's and patience's counters have started.
    for until in (9, whole.step - 2, None):
        run = scenarios.setup(name, run_dir=tmp_path, resume=True).train(until)
    assert scenarios.fingerprint(run) == scenarios.fingerprint(whole)
    assert_same_run(scenarios.setup(name, run_dir=tmp_path, resume=True).train(), whole)
    assert scenarios.fingerprint(scenarios.setup(name, seed=1).train()) != scenarios.fingerprint(
        run
    )
    loaded = sx.load(whole.experiment, tmp_path, "latest")
    chex.assert_trees_all_equal(loaded.params, whole.params)


def test_nothing_is_written_without_a_run_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain(val=batches(1)).train()
    assert not list(tmp_path.iterdir())


def test_the_directory_holds_the_report_settings_and_versions(tmp_path, caplog):
    path = tmp_path / "été 1" / "a [b]*?%20#|{c}:d"
    run = plain(run_dir=path, seed=3, log_every=4).train()
    info = json.loads((path / "run.json").read_text())
    assert (info["format"], info["settings"]["seed"], info["settings"]["width"]) == (2, 3, 8)
    assert info["versions"]["jax"] == jax.__version__
    assert (path / "report.txt").read_text("utf-8") == sx.binding_report(run) + "\n"
    assert [row["step"] for row in read_lines(path / "metrics.jsonl")] == [4, 8]
    assert_same_run(plain(run_dir=path, seed=3, resume=True), run)
    assert not caplog.records


def test_a_resume_compiles_nothing_and_works_inside_an_event_loop(halfway):
    async def as_in_a_notebook():
        return plain(run_dir=halfway, resume=True).train()

    whole = plain().train()
    with xla_compiles() as compiled:
        assert_same_run(asyncio.run(as_in_a_notebook()), whole)
    assert not compiled


def narrow(model):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if eqx.is_array(x) else x, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"experiment": Regression(width=4)}, "GraphConst width was 8, and is now 4"),
        (lambda: {"seed": 1}, "seed was 0, and is now 1"),
        (lambda: {"optimizer": OptimizerConfig(learning_rate=0.1)}, "was sgd, and is now adam"),
        (lambda: {"model": mlp(jax.random.key(0), 4)}, r"weight was float32\[8, 3\].*\[4, 3\]"),
        (lambda: {"model": narrow(mlp(jax.random.key(0)))}, "was float32.* now bfloat16"),
        (lambda: {"ema": 0.9}, "the ema of .* was absent"),
        (lambda: {"max_steps": 3}, "at step 4, past this run's horizon of 3"),
        (lambda: {"resume": False}, "already holds a run. Pass resume=True"),
    ],
)
def test_another_run_is_refused_with_the_difference(halfway, change, message):
    before = contents(halfway)
    with pytest.raises(sx.SetupError, match=message):
        plain(**{"run_dir": halfway, "resume": True} | change())
    assert contents(halfway) == before


def test_new_values_rates_and_horizon_take_effect_and_are_reported(halfway):
    config = OptimizerConfig(optimizer_type="sgd", learning_rate=0.02)
    settings = {"run_dir": halfway, "resume": True, "max_epochs": 2, "optimizer": config}
    run = plain(Regression(scale=3.0), **settings).train()
    expected = plain(
        max_epochs=2,
        schedules={
            "scale": lambda total: lambda t: 1.0 if t <= 4 else 3.0,
            "learning_rate": lambda total: lambda t: 0.1 if t <= 4 else 0.02,
        },
    ).train()
    chex.assert_trees_all_equal(run.params, expected.params)
    report = " ".join(sx.binding_report(run).split())
    for change in ("horizon was 8, and is now 16", "scale was 1.0, and is now 3.0", "now 0.02"):
        assert change in report


def test_an_unchanged_run_reports_no_change(halfway):
    assert "Changed" not in sx.binding_report(plain(run_dir=halfway, resume=True))


def test_a_schedule_is_built_again_for_a_longer_horizon_and_can_be_dropped(tmp_path):
    settings = {"run_dir": tmp_path, "resume": True}
    ramp = {"scale": lambda total: lambda t: t / total}
    plain(max_steps=2, schedules=ramp, **settings).train()
    run = plain(max_steps=4, schedules=ramp, **settings).train()
    assert run.history["device/scale"].tolist() == [0.5, 1, 0.75, 1]
    run = plain(Regression(scale=0.0), max_steps=5, **settings).train()
    assert run.history["loss"][-1] == 0


def test_changes_hidden_in_closures_are_reported(tmp_path):
    class Peaked(Regression):
        peak: float = 1.0

        def schedules(self):
            unsortable = {1: 1, "rest": 2}
            return {"scale": lambda total: lambda t: self.peak * unsortable.get(t, 1)}

    def changes(peak, rate):
        run = plain(Peaked(peak=peak), optimizer=optax.sgd(rate), run_dir=tmp_path, resume=True)
        lines = sx.binding_report(run).splitlines()
        return run, [line.split()[2] for line in lines if line.startswith("Changed")]

    changes(1.0, 0.1)[0].train(until=1)
    assert changes(1.0, 0.1)[1] == []
    assert changes(2.0, 0.1)[1] == ["scale"]
    assert changes(1.0, 0.2)[1] == ["optimizer"]


def test_a_changed_monitor_is_refused(tmp_path):
    scripted([2, 1, 3], run_dir=tmp_path).train(until=1)
    with pytest.raises(sx.SetupError, match="monitor was score min, and is now score max"):
        scripted([2, 1, 3], "max", run_dir=tmp_path, resume=True)


def test_skips_and_non_finite_history_survive(tmp_path):
    data = batches()
    data[2] = data[3] = data[2] | {"y": np.full(8, np.nan, np.float32)}
    settings = {"on_nonfinite": "skip", "log_every": 1}
    for until in (3, None):
        run = sx.setup(Regression(), data, run_dir=tmp_path, resume=True, **settings).train(until)
    whole = sx.train(Regression(), data, **settings)
    assert (run.skipped, run.history) == (2, whole.history)
    chex.assert_trees_all_equal(run.params, whole.params)
    assert read_lines(tmp_path / "metrics.jsonl")[2]["loss"] == "NaN"


def test_a_validation_that_failed_is_made_up_for(tmp_path):
    with pytest.raises(IndexError):
        scripted([3, 2], max_steps=3, run_dir=tmp_path, log_every=1).train()
    assert saved_steps(tmp_path)[-1] == 3
    scripted([3, 2, 1], run_dir=tmp_path, resume=True, log_every=1).train()
    best = sx.load(scripted([0]).experiment, tmp_path, "best")
    assert (best.step, best.history["val/score"].tolist()) == (3, [3, 2, 1])
    assert sorted(p.name for p in (tmp_path / "checkpoints").iterdir()) == ["1", "2", "3"]
    assert [row["val/score"] for row in read_lines(tmp_path / "metrics.jsonl")] == [3, 2, 1]


def test_an_earlier_run_does_not_overwrite_its_directory(tmp_path):
    start = plain(run_dir=tmp_path)
    rival = plain(run_dir=tmp_path)
    start.train(until=2).train(until=4)
    with pytest.raises(sx.SetupError, match="up to step 4, which training again from step 0"):
        start.train()
    with pytest.raises(sx.SetupError, match="now holds another run"):
        rival.train()


class Odd(eqx.Module):
    net: eqx.nn.MLP
    extras: dict

    def __call__(self, x):
        return self.net(x)


class Frozen(Regression):
    """With every awkward kind of leaf, small and large."""

    fill: int = 1

    def build_model(self, key):
        extras = {"function": jnp.tanh, "empty": jnp.zeros((0, 3))}
        for size in (2, 600):
            numbers = np.arange(size * size).reshape(size, size) % 251 + self.fill
            for dtype in (jnp.float32, jnp.bfloat16, jnp.complex64, jnp.uint8):
                extras[f"{dtype.dtype} {size}"] = numbers.astype(dtype).T
            extras[f"bool {size}"] = numbers % 2 == 0
        for size in (2, 40_000):
            bits = np.full((size, 2), self.fill, np.uint32)
            extras[f"key {size}"] = jax.random.wrap_key_data(bits)
        return Odd(mlp(key), extras)

    def param_groups(self):
        return {"extras": ParamGroup(PathContains("extras"), ratio=0)}


def test_frozen_leaves_of_every_kind_are_written_once_and_restored(tmp_path):
    first = plain(Frozen(), run_dir=tmp_path).train(until=2)
    written = {p: p.stat().st_mtime_ns for p in (tmp_path / "frozen").rglob("*")}
    run = plain(Frozen(fill=2), run_dir=tmp_path, resume=True).train()
    assert {p: p.stat().st_mtime_ns for p in (tmp_path / "frozen").rglob("*")} == written
    assert sum(map(len, contents(tmp_path / "checkpoints").values())) < 100_000
    for restored in (run, sx.load(Frozen(fill=2), tmp_path)):
        assert eqx.tree_equal(restored.model.extras, first.model.extras, typematch=True)
        assert eqx.tree_equal(restored.model.net, run.model.net)


def test_frozen_weights_of_an_attempt_that_saved_no_step_are_not_kept(tmp_path):
    plain(Frozen(), run_dir=tmp_path).train(until=1)
    shutil.rmtree(tmp_path / "checkpoints")  # As after a kill between the two writes.
    plain(Frozen(fill=2), run_dir=tmp_path, resume=True).train(until=1)
    assert sx.load(Frozen(), tmp_path).model.extras["uint8 2"][0, 0] == 2


def test_damaged_frozen_weights_are_replaced_only_by_the_same(tmp_path):
    plain(Frozen(), run_dir=tmp_path).train(until=1)
    flip_bit(largest_file(tmp_path / "frozen"))
    with pytest.raises(sx.CheckpointError, match=r"frozen weights are damaged: .* checksum"):
        plain(Frozen(fill=2), run_dir=tmp_path, resume=True)
    with pytest.warns(UserWarning, match="Using the model's, which are the same"):
        plain(Frozen(), run_dir=tmp_path, resume=True).train(until=2)
    assert sx.load(Frozen(fill=2), tmp_path).model.extras["uint8 2"][0, 0] == 1
