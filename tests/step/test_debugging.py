"""JAX's debugging switches, and errors that lead to their batch and leaf."""

import pickle
import sys
import traceback

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, Stateful, batches, dataset, squared_error
from tests.step.methods import Dqn
from tests.step.reference import distance


def planted(position, name="x", value=np.nan):
    data = batches()
    data[position][name][1] = value
    return data


def divergence(experiment, loader, **settings):
    """The error, as another process would get it."""
    with pytest.raises(sx.DivergenceError) as caught:
        sx.train(experiment, loader, **settings)
    assert caught.value.run.step == caught.value.step - 1
    error = pickle.loads(pickle.dumps(caught.value))
    assert all(leaf in str(error) for leaf in error.leaves[:5])
    return error


def training_key(position):
    root = jax.random.split(jax.random.key(0))[1]
    return jax.random.fold_in(jax.random.fold_in(root, 0), position)


def test_a_nan_in_the_data_is_traced_to_its_batch_and_leaf():
    data = planted(5, "y")
    error = divergence(Regression(), data, accum=2)
    assert (error.step, error.leaves) == (3, ["batch.y"])
    assert "batch[1]" in str(error) and "learning rate" not in str(error)
    chex.assert_trees_all_equal(error.batch, data[4:6])
    assert error.key == [training_key(4), training_key(5)]


@pytest.mark.slow
def test_the_batch_of_a_shuffled_array_loader_is_found():
    data = dataset()
    data["x"][17] = np.inf
    error = divergence(Regression(), sx.ArrayLoader(data, batch_size=8, shuffle=True))
    (row,) = np.flatnonzero(np.isinf(error.batch["x"]).any(1))
    assert (error.batch["y"][row], error.leaves) == (data["y"][17], ["batch.x"])


class Distance(Regression):
    def build_model(self, key):
        return {"centre": jnp.zeros(3), "other": jnp.ones(())}

    def loss(self, model, batch):
        return jnp.linalg.norm(model["centre"] * batch["x"][1]) + model["other"]


def test_a_nan_in_a_gradient_is_traced_to_its_batch_and_leaf():
    data = planted(3, value=0)
    error = divergence(Distance(), data, model={"centre": jnp.ones(3), "other": jnp.ones(())})
    assert (error.step, error.leaves, error.key) == (4, ["centre"], training_key(3))
    assert "without a derivative" in str(error)
    chex.assert_trees_all_equal(error.batch, data[3])


class Tracking(Regression):
    def build_model(self, key):
        model = {"net": super().build_model(key), "inverse": eqx.nn.StateIndex(jnp.zeros(3))}
        return eqx.nn.delete_init_state(model), eqx.nn.State(model)

    def loss(self, model, batch, *, state):
        state = state.set(model["inverse"], batch["x"][1] / batch["x"][1])
        return sx.Loss(squared_error(model["net"], batch), state=state)


def test_a_nan_in_layer_state_is_traced_to_its_batch_and_leaf():
    data = planted(2, value=0)
    error = divergence(Tracking(), data)
    assert (error.step, error.leaves) == (3, ["state.inverse"])
    assert "the state is not finite" in str(error)
    chex.assert_trees_all_equal(error.batch, data[2])


class Dividing(Distance):
    def after_update(self, model, *, step):
        return model | {"other": model["other"] / (step - 2)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "centre", "optimizer", "leaves", "advice"),
    [
        (Distance(), 1, optax.chain(*[optax.scale(1e30)] * 2), ["centre", "other"], "Lower the"),
        (Dividing(), 1, None, ["other"], "after_update"),
        (Distance(), np.nan, None, ["centre"], "before the step began"),
    ],
)
def test_the_advice_fits_the_cause(experiment, centre, optimizer, leaves, advice):
    model = {"centre": jnp.full(3, centre, float), "other": jnp.ones(())}
    error = divergence(experiment, batches(), model=model, optimizer=optimizer)
    assert error.leaves == leaves and advice in str(error)


class Checked(Regression):
    def loss(self, model, batch):
        return eqx.error_if(squared_error(model, batch), batch["x"].max() > 99, "Too\nlarge.")


class CallingBack(Regression):
    def loss(self, model, batch):
        def check(x):
            if x.max() > 99:
                raise ValueError("Too large.")

        jax.debug.callback(check, batch["x"])
        return squared_error(model, batch)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [(Checked(), "Too\nlarge."), (CallingBack(), "ValueError: Too large.")],
)
def test_an_error_inside_a_step_has_its_batch_and_the_users_message(experiment, message):
    data = planted(4, value=100)
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        sx.train(experiment, data, steps_per_call=8)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.step, caught.value.run.step) == (message, 5, 4)
    chex.assert_trees_all_equal(error.batch, data[4])


@pytest.mark.slow
def test_a_failing_solve_is_traced_to_its_step_and_batch():
    diffrax = pytest.importorskip("diffrax")

    class Decay(sx.Experiment):
        def build_model(self, key):
            return jnp.ones(())

        def loss(self, model, batch):
            term = diffrax.ODETerm(lambda t, y, args: -model * y)
            solution = diffrax.diffeqsolve(
                term, diffrax.Euler(), 0, batch[0], 0.1, 1.0, max_steps=16
            )
            return solution.ys[0]

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        sx.train(Decay(), [np.float32([end]) for end in (1, 1, 50, 1)])
    assert (caught.value.step, caught.value.batch[0]) == (3, 50)
    assert str(caught.value).startswith("The maximum number of solver steps")
    assert "equinox.filter_jit" not in str(caught.value)


class Printing(Regression):
    def loss(self, model, batch, *, step, training):
        print(training, step, batch["y"][0])
        breakpoint()
        return sx.Loss(squared_error(model, batch), metrics={"y": batch["y"]})


@pytest.mark.slow
def test_under_disable_jit_hooks_print_and_stop_once_for_each_batch(capsys, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    data = batches(4)
    with jax.disable_jit():
        run = sx.train(Printing(), data, accum=2, val=data[:1])
    expected = [f"True {1 + i // 2} {batch['y'][0]!s}" for i, batch in enumerate(data)]
    assert capsys.readouterr().out.splitlines() == [*expected, f"False 2 {data[0]['y'][0]!s}"]
    assert len(stops) == 5
    compiled = sx.train(Printing(), data, accum=2, val=data[:1])
    chex.assert_trees_all_close(run.history, compiled.history, rtol=1e-5)
    assert distance(run.model, compiled.model) < 1e-6


class Branching(Regression):
    def loss(self, model, batch):
        if float(batch["x"].max()) > 99:
            raise ValueError("Too large.")
        return squared_error(model, batch)


@pytest.mark.slow
def test_under_disable_jit_a_hook_may_need_concrete_values():
    data = planted(2, value=100)
    with jax.disable_jit(), pytest.raises(ValueError, match="Too large") as caught:
        sx.train(Branching(), data, val=data[:1], val_every=2)
    assert caught.value.step == 3 and len(caught.value.run.history["val/loss"]) == 1
    chex.assert_trees_all_equal(caught.value.batch, data[2])
    assert distance(caught.value.run.model, sx.setup(Regression(), data).train(2).model) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "loader", "settings"),
    [
        (Stateful(), batches(2), {"ema": 0.9}),
        (Dqn(), None, {}),
        (Regression(), batches(2), {"optimizer": optax.lbfgs()}),
        (
            Regression(),
            batches(2),
            {"mesh": "all", "optimizer": OptimizerConfig(learning_rate=0.1)},
        ),
    ],
    ids=["layer state", "after_update", "line search", "mesh"],
)
def test_under_disable_jit_a_run_is_the_same(experiment, loader, settings):
    start = sx.setup(experiment, loader, max_steps=2, **settings)
    with jax.disable_jit():
        eager = start.train()
    run = start.train()
    assert distance((eager.model, eager.state), (run.model, run.state)) < 1e-5


def lines_of(error):
    """The source of each frame in the traceback."""
    return [frame.line for frame in traceback.extract_tb(error.__traceback__)]


class Rooting(Regression):
    def loss(self, model, batch):
        root = jnp.sqrt(batch["y"] + 2)
        return squared_error(model, batch) + root.mean()


@pytest.mark.parametrize("value", [-3, np.nan])
def test_debug_nans_stops_at_the_users_line(value):
    data = planted(3, "y", value)
    start = sx.setup(Rooting(), data, on_nonfinite="skip")
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        start.train()
    assert 'root = jnp.sqrt(batch["y"] + 2)' in lines_of(caught.value)
    assert (caught.value.step, caught.value.run.step) == (4, 3)
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        start.evaluate(data)
    assert 'root = jnp.sqrt(batch["y"] + 2)' in lines_of(caught.value)


@pytest.mark.slow
def test_a_divergence_on_a_mesh_is_traced_too():
    data = planted(5, "y")
    error = divergence(Regression(), data, accum=2, mesh="all", fsdp=True)
    assert (error.leaves, error.key) == (["batch.y"], [training_key(4), training_key(5)])
    chex.assert_trees_all_equal(error.batch, data[4:6])
