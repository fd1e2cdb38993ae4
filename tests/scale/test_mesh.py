import functools
import gc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import (
    Regression,
    assert_same_run,
    batches,
    dataset,
    mlp,
    squared_error,
    xla_compiles,
)
from tests.scale.experiments import (
    MOMENTUM,
    Manual,
    Wide,
    assert_close,
    everything,
    on_one_device,
    validation_loader,
)

LAYOUTS = {"data-parallel": {"mesh": "all"}, "fsdp": {"mesh": "all", "fsdp": True}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def grid(make=Mesh):
    names = ("model", "data")
    if make is Mesh:
        return Mesh(np.reshape(jax.devices(), (2, 2)), names)
    return jax.make_mesh((2, 2), names)


def share_of_one_device(tree):
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_array))
    return sum(x.addressable_shards[0].data.size for x in arrays) / sum(x.size for x in arrays)


@each_layout
def test_matches_one_device(layout):
    run = everything(**layout).train()
    assert_close(run, on_one_device())
    assert run.history["val/rows"].tolist() == [19, 19]
    assert len(run.model.first.weight.devices()) == 4
    assert_close(run.best(), on_one_device().best())
    with pytest.raises(AssertionError):
        assert_close(everything(seed=1).train(), on_one_device())


def test_predictions_come_in_order():
    run = everything(mesh="all", fsdp=True).train()
    expected = on_one_device().predict(validation_loader())
    np.testing.assert_allclose(run.predict(validation_loader()), expected, atol=1e-5)


@pytest.mark.parametrize("loader", [batches(), sx.ArrayLoader(dataset(), 8)], ids=type)
def test_each_device_computes_its_part_of_the_batch(loader):
    run = sx.setup(Regression(), loader, mesh="all")
    program = run._plan.training.for_block(run._plan.data.source.first).compiled().as_text()
    activations = [line for line in program.splitlines() if " tanh(" in line]
    assert activations
    assert all("f32[2,8]" in line or "f32[8,2]" in line for line in activations)
    assert_close(run.train(), sx.train(Regression(), loader))


@each_layout
def test_manual_mode(layout):
    run = sx.train(Manual(), batches(), **layout)
    assert_close(run, sx.train(Manual(), batches()))


@pytest.mark.slow
def test_line_search():
    settings = {"optimizer": optax.lbfgs(), "max_steps": 3}
    run = sx.train(Regression(), batches(1), mesh="all", fsdp=True, **settings)
    assert_close(
        {"": run.history["loss"]},
        {"": sx.train(Regression(), batches(1), **settings).history["loss"]},
    )


@pytest.mark.slow
def test_without_a_loader():
    class Sampling(Regression):
        def loss(self, model, batch, *, key):
            x = jax.random.normal(key, (8, 3))
            return super().loss(model, {"x": x, "y": x[:, 0]})

    run = sx.train(Sampling(), max_steps=4, mesh="all", fsdp=True)
    assert_close(run, sx.train(Sampling(), max_steps=4))


def test_a_mesh_with_explicit_axes():
    assert_close(everything(mesh=jax.make_mesh((4,), ("data",))).train(), on_one_device())


@pytest.mark.slow
def test_inside_set_mesh():
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",))):
        run = everything(mesh=mesh, fsdp=True).train()
    assert_close(run, on_one_device())


def test_a_second_call_compiles_nothing():
    half = everything(mesh="all", fsdp=True).train(until=4)
    with xla_compiles() as names:
        half.train()
    assert names == []


class Deep(Regression):
    def build_model(self, key):
        return eqx.nn.MLP(3, "scalar", 256, 4, jnp.tanh, key=key)

    def optimizer(self):
        return OptimizerConfig(optimizer_type="adamw", learning_rate=1e-3, weight_decay=0.1)

    def param_groups(self):
        return {
            "frozen": ParamGroup(PathContains(1), ratio=0),
            "anchored": ParamGroup(PathContains(2), anchor="init"),
        }


@pytest.mark.slow
def test_fsdp_leaves_each_device_a_quarter():
    def whole_matrices():
        gc.collect()
        live = (x for x in jax.live_arrays() if x.shape == (256, 256))
        return sum(x.is_fully_replicated for x in live)

    before = whole_matrices()
    start = sx.setup(Deep(), batches(), mesh="all", fsdp=True, ema=0.9, accum=2)
    assert whole_matrices() == before
    for run in (start, start.train()):
        for part in (run.model, run.optimizer, run.ema_model):
            assert share_of_one_device(part) == pytest.approx(0.25, abs=0.001)
    assert whole_matrices() == before
    assert share_of_one_device(sx.setup(Deep(), batches(), mesh="all").optimizer) == 1


def sharded_model(mesh):
    model = mlp(jax.random.key(0))
    weight = jax.device_put(model.layers[0].weight, NamedSharding(mesh, P("model", None)))
    return eqx.tree_at(lambda m: m.layers[0].weight, model, weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "names_mesh", "fsdp"),
    [(Mesh, True, False), (Mesh, False, False), (jax.make_mesh, True, True)],
)
def test_the_model_keeps_its_own_sharding(make, names_mesh, fsdp):
    mesh, train = (
        grid(make),
        functools.partial(sx.train, Regression(), batches(), optimizer=MOMENTUM),
    )
    run = train(model=sharded_model(mesh), mesh=mesh if names_mesh else None, fsdp=fsdp)
    assert_close(run, train(model=mlp(jax.random.key(0))))
    weights = [x for x in jax.tree.leaves((run.params, run.optimizer)) if x.shape == (8, 3)]
    assert [x.addressable_shards[0].data.shape for x in weights] == [(4, 3), (4, 3)]
    assert run._plan.placement.axis == "data"


def test_a_mesh_with_no_axis_for_data():
    run = sx.train(Regression(), batches(size=3), model=sharded_model(Mesh(jax.devices(), "model")))
    assert run.model.layers[0].weight.addressable_shards[0].data.shape == (2, 3)
    assert_close(run, sx.train(Regression(), batches(size=3), model=mlp(jax.random.key(0))))


def test_hooks_can_name_the_mesh_s_axes():
    class ByHand(Regression):
        def loss(self, model, batch):
            @jax.shard_map(in_specs=(P(), P("data")), out_specs=P())
            def mean(arrays, batch):
                return jax.lax.pmean(squared_error(eqx.combine(arrays, model), batch), "data")

            batch = jax.lax.with_sharding_constraint(batch, P("data"))
            return mean(eqx.filter(model, eqx.is_array), batch)

    mesh, expected = grid(jax.make_mesh), sx.train(Regression(), batches())
    assert_close(sx.train(ByHand(), batches(), mesh=mesh), expected)
    narrow = sx.train(ByHand(), batches(), mesh=mesh, precision="bfloat16")
    np.testing.assert_allclose(narrow.history["loss"], expected.history["loss"], rtol=0.02)


def test_a_model_sharded_over_an_axis_that_the_mesh_lacks():
    with pytest.raises(sx.SetupError, match="sharded over 'model'"):
        sx.setup(
            Regression(), batches(), model=sharded_model(grid()), mesh=Mesh(jax.devices(), "x")
        )


@pytest.mark.slow
def test_a_trained_model_can_start_another_run():
    model = sx.train(Regression(), batches(), mesh="all", fsdp=True).model
    expected = sx.train(Regression(), batches(), model=jax.device_get(model))
    assert_close(sx.train(Regression(), batches(), model=model), expected)
    pair = sx.train(Regression(), batches(), model=model, mesh=Mesh(jax.devices()[2:], "data"))
    assert_close(pair, expected)
    spread = sx.setup(Regression(), batches(), model=pair.model, mesh="all")
    assert len(spread.model.layers[0].weight.devices()) == 4


def test_a_model_stays_on_the_device_that_it_was_put_on():
    model, device = mlp(jax.random.key(0)), jax.devices()[2]
    moved = jax.tree.map(lambda x: jax.device_put(x, device) if eqx.is_array(x) else x, model)
    run = sx.train(Regression(), batches(), model=moved, val=batches(1))
    assert run.model.layers[0].weight.devices() == {device}
    assert_close(run, sx.train(Regression(), batches(), model=model, val=batches(1)))


@pytest.mark.parametrize("loader", [batches(size=6), sx.ArrayLoader(dataset(), 6)], ids=type)
def test_a_training_batch_must_divide(loader):
    with pytest.raises(sx.SetupError, match=r"6 rows .* 4 devices"):
        sx.setup(Regression(), loader, mesh="all")


def test_a_short_last_batch_is_trained_on():
    loader = [*batches(2), *batches(1, size=3)]
    assert_close(sx.train(Regression(), loader, mesh="all"), sx.train(Regression(), loader))


def test_divergence_gives_the_last_good_run():
    loader = batches()
    loader[3]["y"][-1] = np.nan  # Only the last device sees it.
    with pytest.raises(sx.DivergenceError) as caught:
        sx.train(Regression(), loader, mesh="all")
    assert caught.value.step == 4
    assert_close(caught.value.run, sx.train(Regression(), batches(3)))


FSDP = LAYOUTS["fsdp"]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [(FSDP, {}), ({}, FSDP)], ids=["4 to 1", "1 to 4"])
def test_resumes_on_another_device_count(first, then, tmp_path):
    everything(run_dir=tmp_path, **first).train(until=3)
    resumed = everything(run_dir=tmp_path, resume=True, **then)
    assert resumed.step == 3
    assert len(resumed.model.first.weight.devices()) == (4 if then else 1)
    assert_close(resumed.train(), on_one_device())


@pytest.mark.slow
def test_large_shards_resume_to_the_bit_and_load_anywhere(tmp_path):
    setup = functools.partial(sx.setup, Wide(), batches(), **FSDP)
    setup(run_dir=tmp_path).train(until=3)
    whole = setup().train()
    assert_same_run(setup(run_dir=tmp_path, resume=True).train(), whole)
    for layout, share in (({}, 1), (FSDP, 0.25)):
        loaded = sx.load(Wide(), tmp_path, **layout)
        assert eqx.tree_equal(*jax.device_get((loaded.params, whole.params)))
        assert share_of_one_device(loaded.model) == pytest.approx(share, abs=0.001)
