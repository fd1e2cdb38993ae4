"""A neural ODE on diffrax. Its batches hold a time grid, which has no batch axis."""

import chex
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig

TIMES = np.linspace(0, 1, 6, dtype=np.float32)
FIELD = np.float32([[-0.2, -1], [1, -0.2]])


def spirals(rows, seed):
    """The closed-form solutions of y' = FIELD @ y."""
    start = np.random.default_rng(seed).standard_normal((rows, 2))
    z = (start @ [1, 1j])[:, None] * np.exp((-0.2 + 1j) * TIMES)
    return {"ts": TIMES, "ys": np.stack([z.real, z.imag], -1, dtype=np.float32)}


def solve(model, ts, y0):
    term, saveat = diffrax.ODETerm(lambda t, y, _: model(y)), diffrax.SaveAt(ts=ts)
    solver = diffrax.Bosh3()
    return diffrax.diffeqsolve(term, solver, ts[0], ts[-1], 0.1, y0, saveat=saveat, max_steps=16).ys


class NeuralODE(sx.Experiment):
    def build_model(self, key):
        return eqx.nn.Linear(2, 2, use_bias=False, key=key)

    def forward(self, model, batch):
        return jax.vmap(lambda ys: solve(model, batch["ts"], ys[0]))(batch["ys"])

    def loss(self, model, batch):
        error = jnp.mean((self.forward(model, batch) - batch["ys"]) ** 2)
        return sx.Loss(error, weight=len(batch["ys"]))

    def optimizer(self):
        return OptimizerConfig(optimizer_type="sgd", learning_rate=0.5)


@pytest.mark.slow
def test_learns_the_vector_field_and_survives_a_failed_solve():
    train = [spirals(8, seed) for seed in range(10)]
    too_long = train[0] | {"ts": 10 * TIMES}  # It needs more solver steps than are allowed.
    start = sx.setup(NeuralODE(), [*train * 15, too_long])
    run = start.train(until=150)
    np.testing.assert_allclose(run.model.weight, FIELD, atol=1e-3)
    assert np.abs(start.model.weight - FIELD).max() > 0.3

    held_out = spirals(5, seed=99)
    np.testing.assert_allclose(run.predict([held_out]), held_out["ys"], atol=2e-3)

    with pytest.raises(Exception, match="maximum number of solver steps") as caught:
        run.train()
    chex.assert_trees_all_equal(caught.value.run.params, run.params)


@pytest.mark.slow
def test_batches_of_two_sizes_accumulate_as_one_large_batch():
    whole = spirals(8, seed=0)
    parts = [whole | {"ys": ys} for ys in np.split(whole["ys"], [1])]
    start = sx.setup(NeuralODE(), parts, accum=2)
    value_and_grad = eqx.filter_jit(
        eqx.filter_value_and_grad(lambda m, b: NeuralODE().loss(m, b).value)
    )
    loss, grads = value_and_grad(start.model, whole)
    expected = start.model.weight - 0.5 * grads.weight
    np.testing.assert_allclose(start.train().model.weight, expected, atol=1e-6)
    assert start.evaluate(parts)["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert np.mean([value_and_grad(start.model, p)[0] for p in parts]) != pytest.approx(
        float(loss), 0.01
    )
