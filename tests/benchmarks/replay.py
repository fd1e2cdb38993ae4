"""A step that writes one row of a large replay buffer, against the same step under `lax.scan`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax

import substrax_eqx as sx
from substrax_eqx import optim
from tests.benchmarks.timing import race, show

ROWS, WIDTH, STEPS = 1_000_000, 64, 30_000
RATE = 1e-3


def network(key):
    return eqx.nn.MLP(WIDTH - 1, "scalar", 32, 1, key=key)


def remember_and_recall(net, buffer, key, step):
    """Adds a row, and returns the loss on a sample of those so far, with the new buffer."""
    new, sample = jax.random.split(key)
    buffer = buffer.at[step % ROWS].set(jax.random.normal(new, (WIDTH,)))
    rows = buffer[jax.random.randint(sample, (32,), 0, jnp.minimum(step + 1, ROWS))]
    return ((jax.vmap(net)(rows[:, 1:]) - rows[:, 0]) ** 2).mean(), buffer


gradient = eqx.filter_value_and_grad(remember_and_recall, has_aux=True)


class InModel(sx.Experiment):
    def build_model(self, key):
        return network(key), jnp.zeros((ROWS, WIDTH))

    def optimizers(self, model):
        return {"net": optim.create_optimizer(model[0], optim.OptimizerConfig(learning_rate=RATE))}

    def train_step(self, model, optimizers, batch, *, key, step):
        (loss, buffer), grads = gradient(*model, key, step)
        net, optimizer = optimizers["net"].update(model[0], grads)
        return sx.Step((net, buffer), {"net": optimizer}, loss)


class InLayerState(sx.Experiment):
    def build_model(self, key):
        model = network(key), eqx.nn.StateIndex(jnp.zeros((ROWS, WIDTH)))
        return eqx.nn.delete_init_state(model), eqx.nn.State(model)

    def loss(self, model, batch, *, key, step, state):
        loss, buffer = remember_and_recall(model[0], state.get(model[1]), key, step)
        return sx.Loss(loss, state=state.set(model[1], buffer))


def bare_scan():
    params, static = eqx.partition(network(jax.random.key(0)), eqx.is_array)
    adam, buffer = optax.adam(RATE), jnp.zeros((ROWS, WIDTH))

    def step(carry, inputs):
        params, moments, buffer = carry
        (loss, buffer), grads = gradient(eqx.combine(params, static), buffer, *inputs)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, buffer), loss

    @jax.jit
    def run(params, buffer):
        inputs = jax.random.split(jax.random.key(1), STEPS), jnp.arange(STEPS)
        return lax.scan(step, (params, adam.init(params), buffer), inputs)

    return lambda: jax.block_until_ready(run(params, buffer))


def main():
    entrants = {
        "bare scan": bare_scan(),
        "in the model, manual mode": sx.setup(InModel(), max_steps=STEPS).train,
        "in the layer state": sx.setup(InLayerState(), max_steps=STEPS).train,
    }
    results = race({name: (function, STEPS) for name, function in entrants.items()}, rounds=3)
    show(f"A replay buffer of {ROWS:,} x {WIDTH}", results)
