"""The loops to compare, each at its best, on the same model, data, AdamW, clipping and schedule.

A peer takes a workload and a number of steps, and returns a function that trains for that many
steps and waits for the result. Whatever can be prepared once is prepared outside that function.
"""

import itertools
import logging
import os
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig
from tests.benchmarks.workloads import CLIP, DECAY, RATE

KEY = jax.random.key(0)


def adamw(steps):
    rate = optax.cosine_decay_schedule(RATE, steps)
    return optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(rate, weight_decay=DECAY))


def batches(work, steps):
    """Shuffled NumPy batches, epoch after epoch."""

    def forever():
        rng = np.random.default_rng(0)
        while True:
            for rows in rng.permutation(len(work.x)).reshape(-1, work.batch_size):
                yield work.x[rows], work.y[rows]

    return itertools.islice(forever(), steps)


def experiment_for(work):
    class Benchmark(sx.Experiment):
        def build_model(self, key):
            return work.build(key)

        def loss(self, model, batch):
            return work.loss(model, *batch)

        def forward(self, model, batch):
            return jax.vmap(model)(batch[0])

        def optimizer(self):
            return OptimizerConfig(
                optimizer_type="adamw",
                learning_rate=RATE,
                weight_decay=DECAY,
                gradient_clip_norm=CLIP,
            )

        def schedules(self):
            return {"learning_rate": lambda total: optax.cosine_decay_schedule(RATE, total)}

    return Benchmark


def array_loader(work):
    return sx.ArrayLoader((work.x, work.y), work.batch_size, shuffle=True)


def substrax(work, steps):
    return sx.setup(experiment_for(work)(), array_loader(work), max_steps=steps).train


def examples(work, steps):
    """As in Equinox's examples: `filter_jit` over Modules, and the loss read at each step."""
    optimizer, start = adamw(steps), work.build(KEY)

    @eqx.filter_jit
    def step(model, state, x, y):
        loss, grads = eqx.filter_value_and_grad(work.loss)(model, x, y)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return loss, eqx.apply_updates(model, updates), state

    def run():
        model, state = start, optimizer.init(eqx.filter(start, eqx.is_array))
        for x, y in batches(work, steps):
            loss, model, state = step(model, state, x, y)
            loss.item()

    return run


def flat_step(work, steps):
    """A step over flat lists, and a function that makes its first state."""
    optimizer = adamw(steps)
    params, static = eqx.partition(work.build(KEY), eqx.is_array)
    leaves, structure = jax.tree.flatten(params)

    def loss(leaves, x, y):
        return work.loss(eqx.combine(structure.unflatten(leaves), static), x, y)

    state_structure = jax.tree.structure(jax.eval_shape(optimizer.init, leaves))

    def step(carry, batch):
        leaves, state = carry[0], state_structure.unflatten(carry[1])
        value, grads = jax.value_and_grad(loss)(leaves, *batch)
        updates, state = optimizer.update(grads, state, leaves)
        return (optax.apply_updates(leaves, updates), jax.tree.leaves(state)), value

    return step, leaves, lambda leaves: (leaves, jax.tree.leaves(optimizer.init(leaves)))


def expert(work, steps, loader=None):
    """Flat leaves, plain `jax.jit`, donation, and no read-back."""
    step, leaves, initial = flat_step(work, steps)
    step, initial = jax.jit(step, donate_argnums=0), jax.jit(initial)

    def run():
        carry = initial(list(map(jnp.copy, leaves)))
        for batch in batches(work, steps) if loader is None else loader():
            carry, _ = step(carry, batch)
        jax.block_until_ready(carry)

    return run


def bare_scan(work, steps):
    """The whole run as one `lax.scan` over data on the device: no guard, no host, no progress."""
    step, leaves, initial = flat_step(work, steps)
    rows = np.random.default_rng(0).integers(len(work.x), size=(steps, work.batch_size))
    inputs = jax.device_put((work.x, work.y, rows))

    @jax.jit
    def train(leaves, x, y, rows):
        return jax.lax.scan(lambda carry, i: step(carry, (x[i], y[i])), initial(leaves), rows)

    return lambda: jax.block_until_ready(train(leaves, *inputs))


def gradient_alone(work, steps):
    """Only the forward and backward passes, in a `lax.scan`: the arithmetic's share."""
    params, static = eqx.partition(work.build(KEY), eqx.is_array)
    rows = np.random.default_rng(0).integers(len(work.x), size=(steps, work.batch_size))
    inputs = jax.device_put((work.x, work.y, rows))

    @jax.jit
    def gradients(params, x, y, rows):
        def step(_, i):
            return eqx.filter_grad(work.loss)(eqx.combine(params, static), x[i], y[i]), None

        return jax.lax.scan(step, params, rows)

    return lambda: jax.block_until_ready(gradients(params, *inputs))


def flax_nnx(work, steps):
    """NNX's fastest documented form: split once, then `jax.jit` over the state, donated."""
    from flax import nnx

    params, static = eqx.partition(work.build(KEY), eqx.is_array)
    leaves, structure = jax.tree.flatten(params)

    class Model(nnx.Module):  # The same arithmetic as the other peers, held in NNX's variables.
        def __init__(self):
            self.leaves = nnx.List([nnx.Param(leaf) for leaf in leaves])

    def loss(model, x, y):
        arrays = structure.unflatten([param[...] for param in model.leaves])
        return work.loss(eqx.combine(arrays, static), x, y)

    model = Model()
    graph, state = nnx.split((model, nnx.Optimizer(model, adamw(steps), wrt=nnx.Param)))
    start, state_structure = jax.tree.flatten(state)

    @jax.jit(donate_argnums=0)
    def step(flat, x, y):
        model, optimizer = nnx.merge(graph, state_structure.unflatten(flat))
        value, grads = nnx.value_and_grad(loss)(model, x, y)
        optimizer.update(model, grads)
        return jax.tree.leaves(nnx.state((model, optimizer))), value

    def run():
        flat = list(map(jnp.copy, start))
        for x, y in batches(work, steps):
            flat, _ = step(flat, x, y)
        jax.block_until_ready(flat)

    return run


def keras_fused(steps_per_execution):
    def peer(work, steps):
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        hidden = [keras.layers.Dense(size, "relu") for size in work.sizes[1:-1]]
        layers = [keras.Input(work.sizes[:1]), *hidden, keras.layers.Dense(work.sizes[-1])]
        model = keras.Sequential(layers)
        # Each `fit` goes on from the last, so the curve must outlast them all.
        rate = keras.optimizers.schedules.CosineDecay(RATE, 100 * steps)
        optimizer = keras.optimizers.AdamW(rate, DECAY, epsilon=1e-8, global_clipnorm=CLIP)
        model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
        # One long epoch, already shuffled, spares Keras its cost per epoch.
        rows = np.random.default_rng(0).integers(len(work.x), size=steps * work.batch_size)
        x, y = work.x[rows], work.y[rows]
        return lambda: model.fit(x, y, work.batch_size, verbose=0, shuffle=False)

    return peer


def lightning(work, steps):
    """Batches made beforehand, a fused AdamW, and no logger, bar or checkpoint."""
    import lightning
    import torch

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            pairs = itertools.pairwise(work.sizes)
            layers = [x for pair in pairs for x in (torch.nn.Linear(*pair), torch.nn.ReLU())]
            self.net = torch.nn.Sequential(*layers[:-1])

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), RATE, weight_decay=DECAY, fused=True)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    ready = [tuple(map(torch.from_numpy, batch)) for batch in batches(work, steps)]

    def run():
        options = {"accelerator": "cpu", "barebones": True, "gradient_clip_val": CLIP}
        lightning.Trainer(max_epochs=1, **options).fit(Model(), iter(ready))

    return run
