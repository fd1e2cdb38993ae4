"""The weights that are evaluated: the moving average, and those that an optimizer prescribes."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx import optim
from tests.common import Regression, batches, squared_error


class Counting(sx.Experiment):
    """After step `t` the parameter is `1000 + t`, and the layer state `t ** 2`."""

    def build_model(self, key):
        return {"p": jnp.float32(1000), "index": eqx.nn.StateIndex(jnp.float32(-7))}

    def loss(self, model, batch, *, state, step):
        return sx.Loss(-model["p"], state=state.set(model["index"], jnp.float32(step**2)))

    def metrics(self, model, batch, *, state):
        return {"p": model["p"], "state": state.get(model["index"])}

    def optimizer(self):
        return optax.sgd(1.0)


@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_the_average_is_a_weighted_mean_of_the_steps_taken(decay):
    start = sx.setup(Counting(), ema=decay, max_steps=6, val=[np.zeros(1)], val_every=1)
    assert start.ema_model["p"] == 1000
    run = start.train()
    for step in range(1, 7):
        steps = np.arange(1, step + 1)
        weights = decay ** (step - steps)
        found = run.history.at(step)
        assert found["val/p"] == pytest.approx(1000 + np.average(steps, weights=weights), abs=1e-3)
        assert found["val/state"] == pytest.approx(np.average(steps**2, weights=weights), rel=1e-5)
    assert (run.model["p"], run.state.get(run.model["index"])) == (1006, 36)
    assert run.eval_state.get(run.model["index"]) == run.history["val/state"][-1]


class Normalising(sx.Experiment):
    def build_model(self, key):
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def forward(self, model, batch, *, state):
        return self._normalised(model, batch, state)[0]

    def loss(self, model, batch, *, state):
        outputs, state = self._normalised(model, batch, state)
        return sx.Loss(0 * outputs.sum(), state=state)

    def _normalised(self, model, batch, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch, state)


def test_averaging_steady_batch_statistics_changes_nothing():
    """A plain mean of what Equinox stores would be half of the data's mean, here."""
    loader = [batches()[0]["x"] + 100]
    plain, averaged = (sx.train(Normalising(), loader, max_steps=30, ema=e) for e in (None, 0.999))
    np.testing.assert_allclose(averaged.predict(loader), plain.predict(loader), atol=1e-3)
    assert averaged.eval_model.inference and not averaged.ema_model.inference


def test_the_average_of_a_mask_is_the_mask():
    class Masked(sx.Experiment):
        def loss(self, model, batch):
            return jax.nn.logsumexp(model[0] + jax.lax.stop_gradient(model[1]))

    model = (jnp.ones(2), jnp.array([0.1, -jnp.inf]))
    run = sx.train(Masked(), model=model, optimizer=optax.adamw(0.1), max_steps=4, ema=0.9)
    np.testing.assert_array_equal(run.ema_model[1], model[1])


def by_optax(transformation, model, wrap, fast, evaluated):
    params, static = eqx.partition(model, eqx.is_array)
    params = wrap(params)
    state = transformation.init(params)

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(lambda p: squared_error(eqx.combine(p, static), batch))(fast(params))
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for batch in batches():
        params, state = step(params, state, batch)
    return eqx.combine(evaluated(state, params), static), fast(params)


def schedule_free(model):
    rule = optax.contrib.schedule_free_sgd(0.2)
    return by_optax(rule, model, lambda p: p, lambda p: p, optax.contrib.schedule_free_eval_params)


def lookahead(model):
    rule = optax.lookahead(optax.sgd(0.2), 3, 0.5)
    synced = optax.LookaheadParams.init_synced
    return by_optax(rule, model, synced, lambda p: p.fast, lambda state, p: p.slow)


class ByHand(Regression):
    def optimizers(self, model):
        return {"all": optim.Optimizer(model, optax.contrib.schedule_free_sgd(0.2))}

    def train_step(self, model, optimizers, batch):
        loss, grads = eqx.filter_value_and_grad(squared_error)(model, batch)
        model, optimizer = optimizers["all"].update(model, grads)
        return sx.Step(model, {"all": optimizer}, loss)


def arrays(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


@pytest.mark.parametrize(
    ("experiment", "optimizer", "reference"),
    [
        (
            Regression(),
            optim.Rule(optax.contrib.schedule_free_sgd, learning_rate=0.2),
            schedule_free,
        ),
        (Regression(), optax.lookahead(optax.sgd(0.2), 3, 0.5), lookahead),
        (ByHand(), None, schedule_free),
    ],
    ids=["schedule-free", "lookahead", "manual"],
)
def test_prescribed_weights_are_validated_saved_and_loaded(
    experiment, optimizer, reference, tmp_path
):
    val = batches(1, seed=1)
    settings = {"optimizer": optimizer, "val": val, "run_dir": tmp_path, "resume": True}
    start = sx.setup(experiment, batches(), **settings)
    expected, trained = reference(start.model)
    start.train(until=4)
    run = sx.train(experiment, batches(), **settings)
    for model in (run.model, run.eval_model, sx.load(experiment, tmp_path).model):
        chex.assert_trees_all_close(arrays(model), arrays(expected), atol=1e-5)
    assert run.history["val/loss"][-1] == pytest.approx(
        float(squared_error(expected, val[0])), rel=1e-4
    )
    assert abs(arrays(trained)[0] - arrays(expected)[0]).max() > 1e-3


def test_a_switch_prescribes_for_the_branch_that_ran():
    free = optax.contrib.schedule_free_sgd(0.2)
    optimizer = optim.Optimizer(jnp.zeros(1), optim.switch_at(free, optax.sgd(0.1), step=3))
    model, differs = jnp.zeros(1), []
    update = eqx.filter_jit(lambda model, optimizer: optimizer.update(model, jnp.ones(1)))
    for _ in range(4):
        model, optimizer = update(model, optimizer)
        differs.append(bool(abs(optimizer.eval_model(model) - model)[0] > 1e-4))
    assert differs == [False, True, True, False]
