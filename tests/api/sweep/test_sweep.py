import itertools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx._api.sweep import stacking
from substrax_eqx._api.sweep.stack import Stack
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import Regression, batches, dataset, mlp, xla_compiles
from tests.scale.experiments import Everything, Manual, assert_close, validation_loader

each_way = pytest.mark.parametrize("parallel", [1, 4], ids=["in turn", "stacked"])


def sgd(rate, **fields):
    return OptimizerConfig(optimizer_type="sgd", learning_rate=rate, **fields)


@pytest.fixture
def stacks(monkeypatch):
    """The number of members in each stack that is trained."""
    sizes, initialise = [], Stack.__init__

    def noting(self, plans, *rest):
        sizes.append(len(plans))
        initialise(self, plans, *rest)

    monkeypatch.setattr(Stack, "__init__", noting)
    return sizes


def shuffled():
    return sx.ArrayLoader(dataset(), 8, shuffle=True)


@each_way
def test_each_member_equals_its_own_run(parallel, stacks):
    """With validation, layer state, dropout, groups, accumulation, EMA and a scheduled rate."""

    def curve(peak):
        return Everything().schedules() | {"learning_rate": lambda n: sx.one_cycle(n, peak)}

    settings = {"max_epochs": 2, "accum": 2, "ema": 0.9, "val": validation_loader()}
    over = {"seed": [0, 1], "learning_rate": [0.02, 0.1]}
    runs = sx.sweep(
        Everything(), shuffled(), over, schedules=curve(0.05), parallel=parallel, **settings
    )
    assert stacks == [4] * (parallel > 1)
    for run, (seed, rate) in zip(runs, itertools.product(*over.values()), strict=True):
        alone = sx.train(Everything(), shuffled(), seed=seed, schedules=curve(rate), **settings)
        assert_close(run, alone)
    assert len({run.history["val/loss"][-1] for run in runs}) == 4
    assert runs.best() is min(runs, key=lambda run: run.history["val/loss"][-1])


class Unsized:
    def __iter__(self):
        return iter(batches())


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = [dict(zip("xy", row, strict=True)) for row in zip(*dataset().values(), strict=True)]
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=generator)


def grain_loader():
    return pytest.importorskip("grain").MapDataset.source(batches()).shuffle(0).to_iter_dataset()


def two_shapes():
    return [*batches(3), *batches(2, size=4)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [batches, shuffled, Unsized, two_shapes, torch_loader, grain_loader]
)
@pytest.mark.parametrize("parallel", [1, 2], ids=["in turn", "in parts"])
def test_every_kind_of_loader(make, parallel, stacks):
    scales = [0.25, 0.5, 1.0]
    runs = sx.sweep(Regression(), make(), {"scale": scales}, max_steps=12, parallel=parallel)
    assert stacks == [2] * (parallel > 1)
    for run, scale in zip(runs, scales, strict=True):
        assert run.experiment.scale == scale
        assert_close(run, sx.train(Regression(scale=scale), make(), max_steps=12))


def test_a_one_shot_iterator_is_read_once_for_all():
    over = {"scale": [0.5, 1.0]}
    runs = sx.sweep(Regression(), iter(batches()), over, max_steps=8)
    assert_close(runs[1], sx.train(Regression(), batches()))
    with pytest.raises(sx.SetupError, match="one-shot"):
        sx.sweep(Regression(), iter(batches()), over, max_steps=8, parallel=1)


@each_way
def test_without_a_loader(parallel):
    class Sampling(Regression):
        def loss(self, model, batch, *, key):
            x = jax.random.normal(key, (8, 3))
            return super().loss(model, {"x": x, "y": x[:, 0]})

    runs = sx.sweep(Sampling(), over={"seed": range(2)}, max_steps=5, parallel=parallel)
    assert_close(runs[1], sx.train(Sampling(), max_steps=5, seed=1))


@each_way
def test_manual_mode(parallel, stacks):
    over = {"opt": {"net": {"learning_rate": [0.01, 0.1]}}, "scale": [0.5, 1e30]}
    runs = sx.sweep(Manual(), batches(), over, parallel=parallel)
    assert stacks == [4] * (parallel > 1)
    assert [run.stop_reason for run in runs] == ["horizon", "diverged"] * 2
    assert_close(runs[2], sx.train(Manual(scale=0.5), batches(), schedules={"learning_rate": 0.1}))
    with pytest.raises(sx.DivergenceError) as caught:
        sx.train(Manual(scale=1e30), batches(), schedules={"learning_rate": 0.1})
    assert_close(runs[3], caught.value.run)


@pytest.mark.parametrize("parallel", [1, 2], ids=["in turn", "stacked"])
def test_a_member_that_diverges_stops_alone(parallel):
    over = {"scale": [1e12, 1.0]}
    runs = sx.sweep(Regression(), batches(), over, parallel=parallel, steps_per_call=3)
    with pytest.raises(sx.DivergenceError) as caught:
        sx.train(Regression(scale=1e12), batches())
    assert 0 < runs[0].step < 8
    assert_close(runs[0], caught.value.run)
    assert_close(runs[1], sx.train(Regression(), batches()))
    assert runs.best() is runs[1]
    header, *rows = (line.split() for line in str(runs).splitlines() if "--" not in line)
    assert header == ["run", "scale", "loss", "step", "stopped"]
    assert (rows[0][-1], rows[1][:2]) == ("diverged", ["1", "*"])
    with pytest.raises(sx.SetupError, match="No member"):
        sx.sweep(Regression(), batches(), {"scale": [1e12]}).best()


@pytest.mark.parametrize("parallel", [1, 2], ids=["in turn", "stacked"])
def test_patience_plateaus_and_callbacks_are_each_member_s_own(parallel):
    def outcomes(train):
        seen = []
        settings = {
            "max_epochs": 2,
            "val": batches(1, seed=1),
            "val_every": 2,
            "patience": 3,
            "schedules": {"learning_rate": sx.on_plateau(0.1, patience=0)},
            "callbacks": [sx.every(4, lambda run: seen.append((run.experiment.scale, run.step)))],
        }
        return train(settings), sorted(seen)

    scales = [0.0, 1.0]
    runs, seen = outcomes(
        lambda s: sx.sweep(Regression(), batches(), {"scale": scales}, parallel=parallel, **s)
    )
    alone, seen_alone = outcomes(
        lambda s: [sx.train(Regression(scale=scale), batches(), **s) for scale in scales]
    )
    assert seen == seen_alone
    for run, other in zip(runs, alone, strict=True):
        assert_close(run, other)
        assert_close(run.best(), other.best())
    assert runs[0].step != runs[1].step
    assert "patience" in [run.stop_reason for run in runs]


@pytest.mark.parametrize("parallel", [1, 2], ids=["in turn", "stacked"])
def test_each_member_saves_and_resumes(parallel, tmp_path):
    def sweep(over=None, **settings):
        over = over or {"learning_rate": [0.01, 0.1]}
        return sx.sweep(Regression(), batches(), over, parallel=parallel, **settings)

    sweep(run_dir=tmp_path, max_steps=3, log_every=1)
    with pytest.raises(sx.SetupError, match="already holds a run"):
        sweep(run_dir=tmp_path)
    rates = [0.1, 0.01, 0.05]  # Reordered, and one more.
    resumed = sweep({"learning_rate": rates}, run_dir=tmp_path, resume=True, log_every=1)
    assert ["the horizon was 3" in sx.binding_report(run) for run in resumed] == [True, True, False]
    for rate, run in zip(rates, resumed, strict=True):
        assert_close(run, sx.train(Regression(), batches(), optimizer=sgd(rate)))
        folder = tmp_path / f"learning_rate={rate}"
        assert eqx.tree_equal(sx.load(Regression(), folder).params, run.params)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines] == list(range(1, 9))


@each_way
def test_one_program_though_static_parts_differ_by_identity(parallel, stacks):
    class Fresh(Regression):
        def build_model(self, key):
            return eqx.nn.MLP(3, "scalar", 5, 1, lambda x: jnp.tanh(x), key=key)

        def optimizer(self):
            return optax.sgd(0.1)

    with xla_compiles() as names:
        runs = sx.sweep(Fresh(), batches(), {"seed": range(4)}, parallel=parallel)
    assert stacks == [4] * (parallel > 1)
    assert sum("fused_step" in name for name in names) == 1
    assert_close(runs[3], sx.train(Fresh(), batches(), seed=3))


@each_way
def test_a_swept_value_that_a_host_hook_builds_into_the_program(parallel):
    class Baked(Regression):
        slope: sx.Device[float] = 0.0

        def build_model(self, key):
            slope = self.slope
            return eqx.nn.MLP(3, "scalar", 8, 1, lambda x: jax.nn.leaky_relu(x, slope), key=key)

    runs = sx.sweep(Baked(), batches(), {"slope": [0.1, 0.9]}, parallel=parallel)
    assert_close(runs[1], sx.train(Baked(slope=0.9), batches()))


def test_a_swept_field_that_its_own_schedule_reads():
    class Fading(Regression):
        def schedules(self):
            return {"scale": lambda total: lambda t: self.scale / t}

    runs = sx.sweep(Fading(), batches(), {"scale": np.array([0.5, 2.0])}, parallel=2)
    np.testing.assert_allclose(runs[1].history["device/scale"], 2 / np.arange(1, 9), rtol=1e-6)


class Shaped(Regression):
    """The schedule of `scale` is `shape(scale, t)`, reached through a helper."""

    shape: object = None

    def _curve(self, total):
        return lambda t: self.shape(self.scale, t)

    def schedules(self):
        return {"scale": self._curve}


def stopped_at_once(experiment, over, **settings):
    stop = [sx.every(1, lambda run: sx.STOP)]
    return sx.sweep(experiment, batches(), over, callbacks=stop, parallel=1, **settings)


def test_a_schedule_that_follows_through_a_helper_still_sees_each_step_once():
    class Counting(Regression):
        def schedules(self):
            steps = itertools.count(1)
            return {"scale": lambda total: lambda t: vars(self)["scale"] / next(steps)}

    runs = sx.sweep(Counting(), batches(), {"scale": [0.5, 2.0]})
    np.testing.assert_allclose(runs[1].history["device/scale"], 2 / np.arange(1, 9), rtol=1e-6)


@pytest.mark.parametrize(
    "shape",
    [
        lambda scale, t: scale * (t == 77),
        lambda scale, t: scale * (t > 900_000_000),
        lambda scale, t: scale * (t % 5000 == 0),
    ],
    ids=["once", "late", "in pulses"],
)
def test_members_that_differ_only_later_are_accepted(shape):
    runs = stopped_at_once(Shaped(shape=shape), {"scale": [0.5, 2.0]}, max_steps=10**9)
    assert [run.step for run in runs] == [1, 1]


def test_a_field_that_only_another_schedule_follows_is_accepted():
    class Indirect(Regression):
        def schedules(self):
            return {"scale": 1.0, "learning_rate": self.scale / 10}

    runs = stopped_at_once(Indirect(), {"scale": [0.5, 2.0]})
    assert [run.history["learning_rate"][0] for run in runs] == pytest.approx([0.05, 0.2])


def test_two_members_that_a_schedule_makes_the_same_are_refused_after_few_calls():
    calls = []

    def floored(scale, t):
        calls.append(t)
        return max(scale, 0.5)

    over = {"seed": [0, 1], "scale": [1.0, 0.2, 2.0, 0.4]}
    with pytest.raises(sx.SetupError, match=r"'scale' is swept.* at 0\.2 and at 0\.4"):
        sx.sweep(Shaped(shape=floored), batches(), over, max_steps=10**9)
    assert len(calls) < 10_000


def test_an_optax_schedule_that_ignores_the_swept_field_is_refused():
    class Ignoring(Regression):
        def schedules(self):
            return {"device": {"scale": lambda total: optax.linear_schedule(1, 0, total)}}

    with pytest.raises(sx.SetupError, match="'scale' is swept"):
        sx.sweep(Ignoring(), batches(), {"scale": [0.5, 2.0]})


def test_members_whose_static_parts_are_equal_but_of_other_types_share_no_program():
    class Tagged(eqx.Module):
        weight: jax.Array
        tag: object = eqx.field(static=True)

    class Typed(Regression):
        def build_model(self, key):
            return Tagged(jnp.ones(()), 1 if self.scale < 1 else True)

        def loss(self, model, batch):
            return model.weight * len(repr(model.tag))

    runs = sx.sweep(Typed(), batches(), {"scale": [0.5, 2.0]}, max_steps=1)
    assert [run.history["loss"][0] for run in runs] == [1, 4]


def test_members_that_differ_in_seed_alone_are_traced_once():
    traces = []

    class Counted(Regression):
        def loss(self, model, batch):
            traces.append(1)
            return super().loss(model, batch)

    sx.sweep(Counted(), batches(), {"seed": range(3)}, parallel=1)
    assert traces == [1]


def test_the_rate_of_one_group():
    class Grouped(Regression):
        def param_groups(self):
            return {"head": ParamGroup(PathContains(1), ratio=0.5)}

    over = {"learning_rate": [0.2], "opt.head.learning_rate": [0.01, 0.04]}
    for order in (over, dict(reversed(over.items()))):
        history = sx.sweep(Grouped(), batches(), order)[1].history
        assert history["learning_rate"][0] == pytest.approx(0.2)
        assert history["learning_rate/head"][0] == pytest.approx(0.02)


def test_a_group_s_own_key_is_narrower_than_a_bare_swept_one():
    class Grouped(Regression):
        def param_groups(self):
            return {"head": ParamGroup(PathContains(1))}

        def schedules(self):
            return {"opt": {"head": {"learning_rate": 0.01, "momentum": 0.3}}}

    over = {"learning_rate": [0.2], "momentum": [0.5]}
    (run,) = sx.sweep(Grouped(), batches(), over, optimizer=sgd(0.1, momentum=0.9))
    schedules = {"opt": {"head": {"learning_rate": 0.02, "momentum": 0.3}, "momentum": 0.5}}
    alone = sx.train(Grouped(), batches(), optimizer=sgd(0.2, momentum=0.9), schedules=schedules)
    assert_close(run, alone)


def test_arrays_as_values(tmp_path):
    class Masked(Regression):
        mask: sx.Device[jax.Array]

        def loss(self, model, batch):
            return super().loss(model, batch | {"x": batch["x"] * self.mask})

    masks = np.eye(3, dtype=np.float32)[:2]
    runs = sx.sweep(Masked(mask=masks[0]), batches(), {"mask": masks}, parallel=2, run_dir=tmp_path)
    assert_close(runs[1], sx.train(Masked(mask=masks[1]), batches()))
    assert len(list(tmp_path.glob("mask=*"))) == 2


def test_a_grid_too_large_for_memory_runs_in_parts(monkeypatch, stacks):
    def sweep(memory):
        monkeypatch.setattr(stacking, "device_bytes", lambda placement: memory)
        stacks.clear()
        runs = sx.sweep(Regression(), batches(), {"seed": range(4)})
        assert_close(runs[3], sx.train(Regression(), batches(), seed=3))
        assert isinstance(runs[3].model.layers[0].weight, jax.Array)
        return stacks, isinstance(runs._runs[3]._snapshot.state.params[0], np.ndarray)

    assert sweep(1 << 30) == ([4], False)
    assert sweep(1 << 10) == ([], True)


def test_on_a_mesh():
    runs = sx.sweep(Regression(), batches(), {"seed": [0, 1]}, mesh="all")
    assert_close(runs[1], sx.train(Regression(), batches(), seed=1))


def test_a_member_trains_on():
    stop = [sx.every(3, lambda run: sx.STOP if run.step == 3 else None)]
    runs = sx.sweep(Regression(), shuffled(), {"seed": [0, 1]}, callbacks=stop, parallel=2)
    assert_close(runs[1].train(), sx.train(Regression(), shuffled(), seed=1))


def test_a_given_model_starts_every_member():
    model = mlp(jax.random.key(5))
    runs = sx.sweep(Regression(), batches(), {"scale": [0.5, 1.0]}, model=model, parallel=2)
    assert_close(runs[1], sx.train(Regression(), batches(), model=model))


def test_an_interrupt_keeps_the_members_that_finished():
    def interrupt(run):
        if run.experiment.scale == 2:
            raise KeyboardInterrupt

    with pytest.raises(sx.Interrupted) as caught:
        sx.sweep(Regression(), batches(), {"scale": [1, 2, 3]}, callbacks=[sx.every(2, interrupt)])
    assert [run.step for run in caught.value.runs] == [8]
    assert caught.value.run.step == 2


class Noted(Regression):
    note: str = ""


VARYING = {"scale": lambda total: lambda t: 1 / t, "momentum": lambda total: lambda t: 0.9}


@pytest.mark.parametrize(
    ("over", "settings", "message"),
    [
        ({"width": [4, 8]}, {}, "GraphConst field: each of its values is a different program"),
        ({"note": ["a", "b"]}, {}, "Host field: the compiled program never sees it"),
        ({"accum": [1, 2]}, {}, "'accum' is a setting"),
        ({"lr": [0.1]}, {}, "Did you mean 'learning_rate'"),
        ({"b1": [0.8, 0.9]}, {"optimizer": OptimizerConfig(learning_rate=1)}, "fixed at setup"),
        ({"scale": 0.5}, {}, "must be a list"),
        ({"scale": []}, {}, "must be a list"),
        ({"scale": {0.5, 1.0}}, {}, "must be a list"),
        ({"scale": [1, 1.0]}, {}, "holds 1 twice"),
        ({"scale": [1.0, "high"]}, {}, "scale"),
        ({"seed": [0, -1]}, {}, "seed must be"),
        ({"learning_rate": [0.1, -1]}, {}, "gave -1"),
        ({}, {}, "over= must be a dict"),
        ([1, 2], {}, "over= must be a dict"),
        ({"scale": [1]}, {"schedules": {"scale": 2.0}}, "would overwrite"),
        (
            {"momentum": [0.5]},
            {"schedules": VARYING, "optimizer": sgd(1, momentum=0.9)},
            "would overwrite",
        ),
        ({"learning_rate": [1]}, {"optimizer": sgd(optax.constant_schedule(1))}, "cannot be swept"),
        ({"seed": [0]}, {"parallel": 0}, "parallel must be"),
        ({"seed": [0, 1]}, {"parallel": 2, "mesh": "all"}, "parallel=2.*mesh"),
        ({"seed": [0]}, {"loggers": [sx.loggers.JSONLines("unused")]}, "records one run"),
    ],
)
def test_mistakes_are_found_before_any_member_trains(over, settings, message):
    def trained(run):
        raise AssertionError

    with pytest.raises(sx.SetupError, match=message):
        sx.sweep(Noted(), batches(), over, callbacks=[sx.every(1, trained)], **settings)
