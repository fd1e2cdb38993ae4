"""`Run.replace`, against the uninterrupted run and against a hand-written loop."""

import gc
import re
import shutil
import tempfile
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import (
    Regression,
    assert_same_run,
    batches,
    dataset,
    slow,
    squared_error,
    xla_compiles,
)
from tests.store import scenarios
from tests.store.helpers import contents, plain, read_lines, saved_steps

VAL = batches(2, seed=1)
KINDS = {
    "groups and ema": (scenarios.Everything, scenarios.array_loader, {"val": VAL, "ema": 0.9}),
    "manual": (scenarios.Manual, batches, {"val": VAL, "ema": 0.9}),
    "lbfgs": (scenarios.LineSearch, lambda: None, {}),
    "four devices": (Regression, scenarios.array_loader, {"mesh": "all", "fsdp": True}),
}
MOVES = ["replace", "branch", "load", "resume"]


def moved(run, move, kind, folder):
    cls, loader, own = KINDS[kind]
    if move == "replace":
        return run.replace()
    if move == "branch":
        return run.replace(run_dir=folder)
    run.save(folder)
    if move == "resume":
        return sx.setup(cls(), loader(), max_steps=24, run_dir=folder, resume=True, **own)
    devices = {name: own[name] for name in own.keys() & {"mesh", "fsdp"}}
    loaded = sx.load(cls, folder, "latest", **devices)
    return loaded.replace(loader=loader(), val=own.get("val"))


def check_sequence(kind, moves):
    cls, loader, own = KINDS[kind]
    run = sx.setup(cls(), loader(), max_steps=24, **own)
    whole = run.train()
    with tempfile.TemporaryDirectory() as folder:
        for i, (steps, move) in enumerate(moves):
            run = moved(run.train(until=run.step + steps), move, kind, Path(folder) / str(i))
            assert not re.search("Changed +(?!run_dir)[a-zA-Z]", sx.binding_report(run))
        run = run.train()
    assert_same_run(run, whole)
    if "val" in own:
        assert_same_run(run.best(), whole.best())


@pytest.mark.parametrize("kind", ["groups and ema", "manual", *slow("lbfgs", "four devices")])
def test_each_way_of_going_on_equals_the_uninterrupted_run(kind):
    check_sequence(kind, [(9, "load"), (2, "branch"), (0, "replace"), (6, "resume")])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(moves=st.lists(st.tuples(st.integers(0, 6), st.sampled_from(MOVES)), min_size=2, max_size=4))
def test_any_sequence_of_them_does(kind, moves):
    check_sequence(kind, moves)


PHASES = st.tuples(
    st.integers(1, 5),
    st.sampled_from([0.25, 0.125, 0.0625]),
    st.sampled_from([1.0, 0.5]),
    st.integers(0, 2),
    st.sampled_from(["replace", "replace", "load", "resume"]),
)


@settings(max_examples=4)
@given(phases=st.lists(PHASES, min_size=2, max_size=3))
@example(
    phases=[(3, 0.25, 1.0, 0, "load"), (4, 0.125, 0.5, 1, "resume"), (5, 0.25, 1.0, 2, "load")]
)
def test_changes_equal_a_loop_that_makes_them_too(phases):
    """With momentum, a group and an average, which all carry over."""
    groups = {"last": ParamGroup(PathContains(1), ratio=0.5)}

    class Grouped(Regression):
        def param_groups(self):
            return groups

    run = sx.setup(Grouped(), batches(), ema=0.5, optimizer=momentum(0.25))
    model = run.model
    params = eqx.filter(model, eqx.is_array)
    velocity = total = jax.tree.map(jnp.zeros_like, params)
    ratios = jax.tree.map(lambda _: 1.0, params)
    ratios = eqx.tree_at(lambda m: (m.layers[1].weight, m.layers[1].bias), ratios, (0.5, 0.5))
    step = 0
    with tempfile.TemporaryDirectory() as folder:
        for i, (steps, rate, scale, seed, move) in enumerate(phases):
            data = batches(seed=seed)
            now = {"max_steps": step + steps, "optimizer": momentum(rate)}
            path = Path(folder) / str(i)
            if move != "replace":
                run.save(path)
            if move == "resume":
                run = sx.train(
                    Grouped(scale=scale), data, ema=0.5, run_dir=path, resume=True, **now
                )
            else:
                start = run if move == "replace" else sx.load(Grouped, path)
                run = start.replace(Grouped(scale=scale), data, **now).train()
            for _ in range(steps):
                grads = gradient(model, data[step % 8])
                velocity = jax.tree.map(lambda v, g: 0.5 * v + scale * g, velocity, grads)  # noqa: B023
                updates = jax.tree.map(lambda v, r: -rate * r * v, velocity, ratios)  # noqa: B023
                model = eqx.apply_updates(model, updates)
                params = eqx.filter(model, eqx.is_array)
                total = jax.tree.map(lambda a, p: (a + p) / 2, total, params)
                step += 1
    chex.assert_trees_all_close(run.params, params, atol=1e-6)
    average = jax.tree.map(lambda a: a / (1 - 0.5**step), total)
    chex.assert_trees_all_close(eqx.filter(run.ema_model, eqx.is_array), average, atol=1e-6)


gradient = eqx.filter_jit(eqx.filter_grad(squared_error))


def momentum(rate):
    return OptimizerConfig(optimizer_type="sgd", learning_rate=rate, momentum=0.5)


def test_a_line_search_takes_a_fresh_gradient_after_a_change():
    class Shifted(sx.Experiment):
        target: sx.Device[float] = 1.0

        def build_model(self, key):
            return jnp.float32([3, -2])

        def loss(self, x, batch):
            return objective(x, self.target)

    def objective(x, target):
        return ((x - target) ** 4).sum() + x[0] * x[1]

    @jax.jit
    def step(x, state, target):
        value, grad = jax.value_and_grad(objective)(x, target)
        extra = {"value": value, "grad": grad, "value_fn": lambda x: objective(x, target)}
        updates, state = optax.lbfgs().update(grad, state, x, **extra)
        return x + updates, state

    run = sx.train(Shifted(), optimizer=optax.lbfgs(), max_steps=3)
    run = run.replace(Shifted(target=-1.0), max_steps=6).train()
    x = jnp.float32([3, -2])
    state = jax.tree.map(lambda a: a.astype(a.dtype), optax.lbfgs().init(x))
    for target in [1.0] * 3 + [-1.0] * 3:
        x, state = step(x, state, target)
    np.testing.assert_allclose(run.model, x, rtol=1e-4)


def test_a_change_in_manual_mode_equals_an_optax_loop():
    class ByHand(scenarios.Manual):
        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(self.loss)(model, batch)
            model, optimizer = optimizers["net"].update(model, grads)
            return sx.Step(model, {"net": optimizer}, loss)

    run = sx.setup(ByHand(), batches(), max_steps=3)
    model = run.model
    run = run.train().replace(ByHand(scale=3.0), max_steps=6).train()
    adam = optax.adam(0.05)
    state = adam.init(eqx.filter(model, eqx.is_array))
    for batch, scale in zip(batches(), [1, 1, 1, 3, 3, 3], strict=False):
        grads = jax.tree.map(lambda g: scale * g, gradient(model, batch))  # noqa: B023
        updates, state = adam.update(grads, state)
        model = eqx.apply_updates(model, updates)
    chex.assert_trees_all_close(run.params, eqx.filter(model, eqx.is_array), atol=1e-5)


def test_a_run_moves_to_four_devices_and_back():
    run = (
        plain().train(until=2).replace(Regression(scale=2.0), mesh="all", fsdp=True).train(until=5)
    )
    assert len(run.model.layers[0].weight.devices()) == 4
    run = run.replace(mesh=None, fsdp=False).train()
    assert len(run.model.layers[0].weight.devices()) == 1
    alone = plain().train(until=2).replace(Regression(scale=2.0)).train()
    chex.assert_trees_all_close(run.params, alone.params, atol=1e-6)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.1)], ids=["config", "optax"])
def test_values_rates_horizons_and_like_data_neither_trace_nor_compile(optimizer):
    traces = []

    class Counted(Regression):
        def loss(self, model, batch):
            traces.append(1)
            return super().loss(model, batch)

    def loader(seed):
        return sx.ArrayLoader(dataset(seed=seed), 8)

    run = sx.train(Counted(), loader(0), val=VAL, optimizer=optimizer)
    changes = [{"experiment": Counted(scale=2.0)}, {"loader": loader(1)}, {"val": batches(2)}]
    changes.append({"schedules": {"scale": lambda total: lambda t: 1 / t}})
    if optimizer is None:
        changes.append({"optimizer": OptimizerConfig(optimizer_type="sgd", learning_rate=0.01)})
    traces.clear()
    with xla_compiles() as compiled:
        for change in changes:
            run = run.replace(max_steps=run.step + 3, **change).train()
    assert (traces, compiled, run.step) == ([], [], 8 + 3 * len(changes))


def test_another_kind_of_optimizer_starts_afresh_and_the_report_says_so():
    before = plain().train(until=4)
    run = before.replace(optimizer=optax.adam(0.01), max_steps=6)
    report = sx.binding_report(run)
    assert "the optimizer starts afresh" in report
    assert "the horizon was 8, and is now 6" in report
    fresh = sx.train(Regression(), batches()[4:6], model=before.model, optimizer=optax.adam(0.01))
    chex.assert_trees_all_equal(run.train().params, fresh.params)


def test_other_weights_and_a_graph_constant_that_keeps_the_shapes():
    class Shaped(Regression):
        activation: sx.GraphConst[str] = "tanh"

        def build_model(self, key):
            return eqx.nn.MLP(3, "scalar", self.width, 1, getattr(jax.nn, self.activation), key=key)

    run = sx.train(Shaped(), batches())
    changed = run.replace(Shaped(activation="relu"))
    assert changed.model.activation is jax.nn.relu
    chex.assert_trees_all_equal(jax.tree.leaves(changed.params), jax.tree.leaves(run.params))
    halved = jax.tree.map(lambda x: x / 2 if eqx.is_array(x) else x, run.model)
    again = run.replace(model=halved, max_steps=9)
    assert again.train().history["loss"][-1] == pytest.approx(squared_error(halved, batches()[0]))


def test_a_branch_leaves_the_old_directory_alone_and_is_whole(tmp_path):
    settings = {"checkpoint_every": 2, "keep": 4, "log_every": 1}
    plain(run_dir=tmp_path / "a", **settings).train()
    before = contents(tmp_path / "a")
    loaded = sx.load(Regression, tmp_path / "a", 4)
    assert loaded.replace(loader=batches()).train().step == 8
    cooled = {"learning_rate": 0.01}
    run = loaded.replace(loader=batches(), schedules=cooled, run_dir=tmp_path / "b").train()
    assert contents(tmp_path / "a") == before
    np.testing.assert_allclose(run.history["learning_rate"], [0.1] * 4 + [0.01] * 4)
    assert sx.load(Regression, tmp_path / "b").history == run.history
    assert [row["step"] for row in read_lines(tmp_path / "b/metrics.jsonl")] == [*range(1, 9)]


def test_save_writes_what_a_run_dir_would_hold(tmp_path):
    settings = {"val": VAL, "val_every": 2, "log_every": 2}
    plain(run_dir=tmp_path / "a", **settings).train()
    run = plain(**settings).train(until=3)
    run.save(str(tmp_path / "b"))
    run.train().save(tmp_path / "b")
    assert_same_run(plain(run_dir=tmp_path / "b", resume=True, **settings), run.train())
    rows = [read_lines(tmp_path / name / "metrics.jsonl") for name in "ab"]
    assert rows[0] == [row for row in rows[1] if row["step"] != 3]
    sx.load(Regression(scale=2.0), tmp_path / "b").save(tmp_path / "c")
    assert sx.load(Regression, tmp_path / "c").experiment.scale == 2


def test_new_frozen_weights_do_not_replace_those_of_earlier_checkpoints(tmp_path):
    class Tabled(sx.Experiment):
        def loss(self, model, batch):
            return (model["w"] - model["table"][0]) ** 2

    def model(value):
        return {"w": jnp.float32(0), "table": jnp.full(2**20 + 1, value, jnp.uint8)}

    run = sx.train(Tabled(), model=model(1), max_steps=1, run_dir=tmp_path, keep=2)
    run = run.replace(model=model(2), max_steps=2).train()
    tables = [sx.load(Tabled, tmp_path, step, model=model(0)).model["table"] for step in (1, 2)]
    assert [table[0] for table in tables] == [1, 2]
    run.replace(max_steps=4, checkpoint_every=1).train()
    assert saved_steps(tmp_path) == [3, 4]
    assert [path.name for path in tmp_path.glob("frozen*")] == ["frozen-2"]


def test_a_wrong_request_gets_a_short_error_and_changes_nothing(tmp_path):
    run = plain(run_dir=tmp_path / "a", optimizer=momentum(0.1)).train(until=4)
    plain(run_dir=tmp_path / "b").train(until=2)
    fork = plain().train(until=1)
    fork.train(until=2).save(tmp_path / "c")
    loaded = sx.load(Regression, tmp_path / "a")
    before = contents(tmp_path)
    requests = {
        "must keep its arrays' shapes": lambda: run.replace(Regression(width=4)),
        "already holds a run": lambda: run.replace(run_dir=tmp_path / "b"),
        "already holds another run": lambda: run.save(tmp_path / "b"),
        "holds another run": lambda: (
            fork.replace(Regression(scale=2.0)).train().save(tmp_path / "c")
        ),
        "already holds this run at step 4": lambda: run.save(tmp_path / "a"),
        "past this run's horizon": lambda: run.replace(max_steps=3),
        "keeps its seed": lambda: run.replace(seed=1),
        "takes no resume": lambda: run.replace(resume=True),
        "is not a setting": lambda: run.replace(max_step=9),
        "optimizer=, which no checkpoint holds": lambda: loaded.replace(loader=batches()),
        "has no loader": lambda: loaded.replace(optimizer=None),
        r"a step in \[4\]": lambda: sx.load(Regression, tmp_path / "a", 3),
    }
    for message, request in requests.items():
        with pytest.raises((sx.SetupError, sx.CheckpointError), match=message) as caught:
            request()
        assert len(str(caught.value)) < 500
    assert contents(tmp_path) == before


def test_a_resume_holds_one_state_at_a_time(tmp_path, monkeypatch):
    from orbax.checkpoint import Checkpointer

    experiment = Regression(width=70_001)
    settings = {"optimizer": optax.adam(0.1), "ema": 0.5, "run_dir": tmp_path, "resume": True}
    sx.setup(experiment, batches(), **settings).save(tmp_path)
    live = []

    def large_arrays():
        gc.collect()
        return sum(array.shape == (70_001, 3) for array in jax.live_arrays())

    restore = Checkpointer.restore

    def watched(*arguments, **keywords):
        live.append(large_arrays())
        return restore(*arguments, **keywords)

    monkeypatch.setattr(Checkpointer, "restore", watched)
    run = sx.setup(experiment, batches(), **settings)
    assert (live[0], large_arrays(), run.step) == (0, 4, 0)


def test_a_branch_that_was_cut_short_is_not_resumed_as_a_new_run(tmp_path):
    trunk = plain().train(until=4)
    trunk.replace(run_dir=tmp_path).train(until=4)
    shutil.rmtree(tmp_path / "checkpoints")  # As a kill before the first save leaves it.
    with pytest.raises(sx.SetupError, match="cut short"):
        plain(run_dir=tmp_path, resume=True)
    run = trunk.replace(run_dir=tmp_path).train()
    assert saved_steps(tmp_path) == [4, 8]
    assert_same_run(plain(run_dir=tmp_path, resume=True), run)


def test_the_weights_that_go_on_are_those_that_the_user_sees():
    free = optax.contrib.schedule_free_sgd(0.1)
    run = plain(optimizer=free, val=VAL, val_every=2).train(until=3)
    other = run.replace(optimizer=None)
    chex.assert_trees_all_equal(
        (other.params, other.best().params), (run.params, run.best().params)
    )

    class Narrow(sx.Experiment):
        def loss(self, model, batch):
            return model.astype(jnp.float32).sum()

    run = sx.train(Narrow(), model=jnp.ones(2, jnp.bfloat16), optimizer=momentum(0.5), max_steps=1)
    run = run.replace(model=jnp.full(2, 8, jnp.bfloat16), max_steps=2).train()
    assert run.model.tolist() == [8 - 0.5 * 1.5] * 2
