import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, Where
from tests.common import (
    Regression,
    Stateful,
    assert_same_run,
    batches,
    dataset,
    mlp,
    run_batched,
    squared_error,
)
from tests.step.reference import distance, joined, plain_loop


def test_it_equals_a_plain_loop():
    start = sx.setup(Regression(), batches(), max_epochs=3)
    run = start.train()
    model, losses = plain_loop(start.model, batches() * 3)
    assert distance(run.model, model) < 1e-6
    np.testing.assert_allclose(run.history["loss"], losses, atol=1e-6)
    assert distance(start.train(23).model, model) > 1e-3
    assert distance(start.model, mlp(jax.random.split(jax.random.key(0))[0])) == 0
    assert (type(run.model), run.state, run.stop_reason) == (eqx.nn.MLP, None, "horizon")


@settings(max_examples=8)
@given(st.integers(1, 7), st.sampled_from([1, 2, 3]), st.integers(1, 12))
def test_any_horizon_and_accumulation_equal_large_batches(count, accum, steps):
    start = sx.setup(Regression(), batches(count), accum=accum, max_steps=steps)
    served = list(itertools.islice(itertools.cycle(batches(count)), steps * accum))
    model, losses = plain_loop(start.model, joined(served, accum))
    run = start.train()
    assert distance(run.model, model) < 1e-6
    np.testing.assert_allclose(run.history["loss"], losses, atol=1e-6)


@settings(max_examples=8)
@given(
    st.sampled_from([1, 2]),
    st.integers(1, 30),
    st.integers(1, 12),
    st.lists(st.floats(0, 1), max_size=3),
)
def test_cuts_change_no_bit(accum, steps, steps_per_call, stops):
    def start(**more):
        return sx.setup(
            Stateful(),
            sx.ArrayLoader(dataset(60), 8, shuffle=True),
            accum=accum,
            max_steps=steps,
            optimizer=OptimizerConfig(learning_rate=0.01, gradient_clip_norm=0.5),
            schedules={"scale": lambda total: lambda t: 1 + t / total},
            **more,
        )

    run = start(steps_per_call=steps_per_call)
    for stop in sorted(stops):
        run = run.train(int(stop * steps))
    assert_same_run(run.train(), start().train())


def test_a_run_longer_than_a_block_and_a_table():
    def run(**more):
        schedules = {"scale": lambda total: lambda t: 1 / t}
        return sx.train(Regression(), batches(), max_steps=5000, schedules=schedules, **more)

    assert_same_run(run(steps_per_call=5000), run(steps_per_call=333))


class Tokens(Regression):
    def loss(self, model, batch):
        return sx.Loss(masked_error(model, batch), weight=batch["mask"].sum())


def masked_error(model, batch):
    errors = (jax.vmap(model)(batch["x"]) - batch["y"]) ** 2
    return (errors * batch["mask"]).sum() / batch["mask"].sum()


@pytest.mark.parametrize("tokens", [(5, 14, 14, 5), (0, 9, 9, 0)])
def test_micro_batches_are_weighted_by_loss_weight(tokens):
    data = [b | {"mask": np.arange(16) < n} for b, n in zip(batches(4, 16), tokens, strict=True)]
    start = sx.setup(Tokens(), data, accum=2)
    model, losses = plain_loop(start.model, joined(data, 2), masked_error)
    run = start.train()
    assert distance(run.model, model) < 1e-6
    np.testing.assert_allclose(run.history["loss"], losses, rtol=1e-6)

    def mean_of_means(model, pair):
        return (masked_error(model, pair[0]) + masked_error(model, pair[1])) / 2

    naive, _ = plain_loop(start.model, [data[:2], data[2:]], mean_of_means)
    assert not distance(naive, model) < 1e-3


def test_shapes_may_differ_within_a_step_and_are_weighted_by_rows():
    data = [dataset(rows, seed) for seed, rows in enumerate([8, 3, 3, 8, 8, 8])]
    start = sx.setup(Regression(), data, accum=2)
    assert distance(start.train().model, plain_loop(start.model, joined(data, 2))[0]) < 1e-6


def test_shapes_that_differ_without_shared_rows_need_a_weight():
    data = [dataset(rows) | {"grid": np.zeros(5)} for rows in (8, 3)]
    with pytest.raises(sx.SetupError, match=r"batch\.x is .*sx\.Loss\(value, weight="):
        sx.train(Regression(), data, accum=2)


def test_clipping_sees_the_accumulated_gradient_once():
    config = OptimizerConfig(optimizer_type="sgd", learning_rate=0.1, gradient_clip_norm=0.3)
    start = sx.setup(Regression(), batches(), accum=4, optimizer=config)
    clipped = optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1))
    model, _ = plain_loop(start.model, joined(batches(), 4), optimizer=clipped)
    assert distance(start.train().model, model) < 1e-6
    assert distance(plain_loop(start.model, joined(batches(), 4))[0], model) > 1e-3


@eqx.filter_jit
@eqx.filter_grad(has_aux=True)
def stateful_gradient(model, state, batch, key):
    predictions, state = run_batched(model, batch["x"], state, key)
    return ((predictions - batch["y"]) ** 2).mean(), state


@pytest.mark.parametrize("accum", [1, 2])
def test_layer_state_and_dropout_equal_a_plain_loop(accum):
    data = [dataset(rows, seed) for seed, rows in enumerate([8, 8, 8, 5, 8, 8])]
    start = sx.setup(Stateful(), data, accum=accum, seed=2)
    root = jax.random.fold_in(jax.random.split(jax.random.key(2))[1], 0)
    model, state = start.model, start.state
    for first in range(0, len(data), accum):
        before, rows = model, sum(len(batch["y"]) for batch in data[first : first + accum])
        for i in range(first, first + accum):
            grads, state = stateful_gradient(before, state, data[i], jax.random.fold_in(root, i))
            rate = 0.1 * len(data[i]["y"]) / rows
            model = eqx.apply_updates(model, jax.tree.map(lambda g, r=rate: -r * g, grads))
    run = start.train()
    assert distance((run.model, run.state), (model, state)) < 1e-6
    assert distance(start.state, state) > 1e-2


def test_a_part_in_inference_mode_stays_so_through_validation():
    start = sx.setup(Stateful(), batches())
    model = eqx.tree_at(lambda m: m.norm, start.model, replace_fn=eqx.nn.inference_mode)
    warm = start.train().state
    run = sx.train(Stateful(), batches(), model=(model, warm), val=batches(2), val_every=2)
    assert distance(run.state, warm) == 0
    assert run.model.norm.inference and not run.model.dropout.inference


def test_freezing_does_not_stop_running_statistics():
    config = OptimizerConfig(optimizer_type="sgd", learning_rate=0.1, wrt=Where(lambda m: m.last))
    start = sx.setup(Stateful(), batches(), optimizer=config)
    run = start.train()
    assert run.model.first.weight is start.model.first.weight
    assert distance(run.state, start.state) > 0 < distance(run.model.last, start.model.last)


class Dot(Regression):
    def loss(self, model, batch):
        return (jnp.abs(model["w"] - batch["target"]) ** 2).mean()


def test_integer_arrays_and_keys_are_left_alone():
    model = {"w": jnp.zeros(1), "ids": jnp.arange(3, dtype=jnp.int8), "key": jax.random.key(1)}
    run = sx.train(Dot(), [{"target": np.ones(1)}], model=model, ema=0.5)
    assert run.model["ids"].dtype == run.ema_model["ids"].dtype == jnp.int8
    np.testing.assert_array_equal(run.model["ids"], [0, 1, 2])
    assert run.model["key"] == model["key"]
    np.testing.assert_allclose(run.model["w"], 0.2)


@pytest.mark.parametrize("accum", [1, 2])
def test_complex_parameters_descend(accum):
    data, model = [{"target": np.array([1 + 2j])}], {"w": jnp.zeros(1, jnp.complex64)}
    run = sx.train(Dot(), data, model=model, max_steps=10, accum=accum)
    np.testing.assert_allclose(run.model["w"], (1 + 2j) * (1 - 0.8**10), rtol=1e-6)


def test_bfloat16_parameters_collect_updates_too_small_for_them():
    class Slope(Regression):
        def loss(self, model, batch):
            return model["w"].sum()

    config = OptimizerConfig(optimizer_type="sgd", learning_rate=2e-5)
    model = {"w": jnp.ones(4, jnp.bfloat16)}
    weights = sx.train(Slope(), model=model, optimizer=config, max_steps=1000).model["w"]
    assert weights.dtype == jnp.bfloat16 and model["w"][0] - jnp.bfloat16(2e-5) == 1
    np.testing.assert_array_equal(weights, jnp.full(4, 0.98, jnp.bfloat16))


class Measured(Regression):
    def metrics(self, model, batch):
        positive = batch["y"] > 0
        return {"a": positive, "b": sx.Mean(batch["y"], positive), "c": sx.Max(batch["y"])}

    def optimizer(self):
        # Not Adam: optax's own bias correction breaks strict promotion.
        return OptimizerConfig(
            optimizer_type="sgd", learning_rate=0.01, momentum=0.9, gradient_clip_norm=1.0
        )

    def schedules(self):
        return {"learning_rate": lambda total: sx.one_cycle(total, 0.01), "scale": 2}


def test_strict_promotion():
    loader = sx.ArrayLoader(dataset(), 8, shuffle=True)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        run = sx.train(Measured(), loader, accum=2, val=loader, ema=0.9, on_nonfinite="skip")
        assert run.predict(loader).shape == (64,)
    assert run.step == 4 and run.skipped == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_x64(dtype):
    def cast(tree):
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, tree)

    with jax.enable_x64():
        model, loader = cast(mlp(jax.random.key(0))), sx.ArrayLoader(cast(dataset()), 8)
        run = sx.train(Regression(), loader, model=model, accum=2, val=loader)
        expected, _ = plain_loop(model, joined(list(loader), 2))
        assert run.model.layers[0].weight.dtype == dtype
        assert distance(run.model, expected) < 8 * np.finfo(dtype).eps
        loss = squared_error(expected, cast(dataset()))
    np.testing.assert_allclose(run.history["val/loss"], loss, rtol=8 * np.finfo(dtype).eps)


def test_without_a_loader_the_batch_is_none():
    class Collocation(Regression):
        def loss(self, model, batch, *, key):
            x = jax.random.normal(key, (32, 3)) if batch is None else batch
            return ((jax.vmap(model)(x) - x[:, 0] / 2) ** 2).mean()

    with pytest.raises(sx.SetupError, match="Pass max_steps="):
        sx.setup(Collocation())
    run = sx.train(Collocation(), max_steps=200, val=[dataset()["x"]])
    np.testing.assert_array_equal(run.history.steps("val/loss"), [200])
    assert run.history["val/loss"][0] < 0.02 < run.history["loss"][0]


def test_digits_reaches_97_percent():
    from substrax_eqx.examples.digits import Digits, data

    train, held_out = data(Digits())
    assert sx.train(Digits(), train).evaluate(held_out)["accuracy"] >= 0.97
