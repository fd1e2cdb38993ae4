"""Every interface that users call, on a small and a larger model."""

import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import substrax_eqx as sx
from substrax_eqx import optim
from tests.benchmarks import peers, workloads
from tests.benchmarks.timing import race, show


def trainer(cls, loader, steps, **settings):
    return sx.setup(cls(), loader, max_steps=steps, **settings).train, steps


def features(work, steps):
    base, loader = peers.experiment_for(work), peers.array_loader(work)

    class Five(base):
        a: sx.Device[float] = 1.0
        b: sx.Device[float] = 0.0

        def loss(self, model, batch):
            return self.a * super().loss(model, batch) + self.b

    class Grouped(base):
        def param_groups(self):
            first = optim.Where(lambda model: model.layers[0])
            return {"first": optim.ParamGroup(first, ratio=0.1, anchor="init")}

    class Manual(base):
        def optimizers(self, model):
            return {"all": optim.create_optimizer(model, self.optimizer())}

        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(self.loss)(model, batch)
            model, optimizer = optimizers["all"].update(model, grads)
            return sx.Step(model, {"all": optimizer}, loss)

    def fading(start):
        return lambda total: lambda t: start * (1 - t / (total + 1))

    starts = {"learning_rate": 1e-3, "weight_decay": 0.01, "max_norm": 1.0, "a": 1.0, "b": 0.1}
    five = {name: fading(start) for name, start in starts.items()}
    val = sx.ArrayLoader((work.x[:1024], work.y[:1024]), 256)
    folder = tempfile.TemporaryDirectory()
    logger = sx.loggers.JSONLines(Path(folder.name) / "log.jsonl")
    with_bar = trainer(base, loader, steps, progress=True)[0]

    def barred():
        with contextlib.redirect_stderr(Terminal()):
            with_bar()

    results = race(
        {
            "no schedule": trainer(base, loader, steps, schedules={}),
            "one optax schedule": trainer(base, loader, steps),
            "five Python schedules": trainer(Five, loader, steps, schedules=five),
            "two groups, one anchored": trainer(Grouped, loader, steps),
            "manual mode": trainer(Manual, loader, steps),
            "accum=4, per micro-batch": (trainer(base, loader, steps // 4, accum=4)[0], steps),
            "ema": trainer(base, loader, steps, ema=0.999),
            "validation each epoch": trainer(base, loader, steps, val=val),
            "progress bar": (barred, steps),
            "JSON Lines logger": trainer(base, loader, steps, loggers=[logger]),
        }
    )
    folder.cleanup()
    show(work.name, results)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def loaders(work, steps):
    import grain
    import torch

    ready = list(peers.batches(work, len(work.x) // work.batch_size))
    tensors = torch.utils.data.TensorDataset(torch.from_numpy(work.x), torch.from_numpy(work.y))
    seeded = torch.Generator().manual_seed(0)
    source = grain.MapDataset.source(list(zip(work.x, work.y, strict=True)))
    kinds = {
        "list": (ready, steps),
        "PyTorch": (
            torch.utils.data.DataLoader(tensors, work.batch_size, True, generator=seeded),
            min(steps, 1024),
        ),
        "Grain": (source.shuffle(0).batch(work.batch_size), min(steps, 256)),
    }
    for name, (loader, count) in kinds.items():

        def epochs(loader=loader, count=count):
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            return (tuple(map(np.asarray, batch)) for batch in itertools.islice(batches, count))

        entrants = {
            "substrax_eqx": trainer(peers.experiment_for(work), loader, count),
            "expert": (peers.expert(work, count, epochs), count),
        }
        show(f"{work.name}: {name}", race(entrants, rounds=5))


def hidden_loader(work, steps):
    """A loader that waits, as on a disk, for as long as a step takes."""
    cls, ready = peers.experiment_for(work), list(peers.batches(work, steps))
    alone = trainer(cls, ready, steps)
    step = race({"alone": alone}, rounds=3)["alone"].median

    class Slow(list):
        def __iter__(self):
            for i, batch in enumerate(super().__iter__()):
                if i % 8 == 0:  # A shorter sleep would be mostly the timer's own delay.
                    time.sleep(8 * step)
                yield batch

    entrants = {
        "training, instant loader": alone,
        "the slow loader alone": (lambda: list(iter(Slow(ready))), steps),
        "training, slow loader": trainer(cls, Slow(ready), steps),
    }
    show(work.name, race(entrants, rounds=5))


def inference(work):
    run = sx.setup(peers.experiment_for(work)(), peers.array_loader(work))
    x, y = (np.concatenate([array] * 8) for array in (work.x, work.y))
    loader, count = sx.ArrayLoader((x, y), work.batch_size), len(x) // work.batch_size
    arrays, static = eqx.partition(run.model, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def by_hand(function, combine):
        step = jax.jit(
            lambda p, *batch: function(eqx.combine(structure.unflatten(p), static), *batch)
        )
        batches = list(zip(np.split(x, count), np.split(y, count), strict=True))
        return lambda: combine(jax.device_get([step(leaves, *batch) for batch in batches])), count

    forward = by_hand(lambda model, x, y: jax.vmap(model)(x), np.concatenate)
    show(
        f"{work.name}: per batch",
        race(
            {
                "evaluate": (lambda: run.evaluate(loader), count),
                "expert": by_hand(work.loss, np.mean),
            }
        ),
    )
    show(
        f"{work.name}: per batch",
        race({"predict": (lambda: run.predict(loader), count), "expert": forward}),
    )


def line_search(work, steps):
    x, y = work.x[: work.batch_size], work.y[: work.batch_size]

    class Fit(sx.Experiment):
        def build_model(self, key):
            return work.build(key)

        def loss(self, model, batch):
            return work.loss(model, x, y)

        def optimizer(self):
            return optax.lbfgs()

    run = sx.setup(Fit(), None, max_steps=steps)
    arrays, static = eqx.partition(run.model, eqx.is_array)
    (leaves, structure), solver = jax.tree.flatten(arrays), optax.lbfgs()

    def loss(leaves):
        return work.loss(eqx.combine(structure.unflatten(leaves), static), x, y)

    @jax.jit
    def step(leaves, state):
        value, grad = optax.value_and_grad_from_state(loss)(leaves, state=state)
        updates, state = solver.update(grad, state, leaves, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(leaves, updates), state

    def by_hand():
        carry = leaves, solver.init(leaves)
        for _ in range(steps):
            carry = step(*carry)
        jax.block_until_ready(carry)

    show(
        f"{work.name}: L-BFGS",
        race({"substrax_eqx": (run.train, steps), "optax": (by_hand, steps)}),
    )


def sweeps(work, steps, members=16):
    """Each is timed whole, set-up included, but with its programs compiled."""
    experiment, loader = peers.experiment_for(work)(), peers.array_loader(work)

    def sweep(**options):
        over = {"seed": range(members)}
        return lambda: sx.sweep(
            experiment, loader, over, max_steps=steps, **options
        ), steps * members

    def in_turn():
        for seed in range(members):
            sx.train(experiment, loader, max_steps=steps, seed=seed)

    few = min(steps, 1000)
    entrants = {
        "sweep": sweep(),
        "sweep, parallel=1": sweep(parallel=1),
        f"sweep, parallel={members}": sweep(parallel=members),
        "train, in turn": (in_turn, steps * members),
        "Equinox's examples, in turn": (peers.examples(work, few), few),
    }
    show(f"{work.name}: {members} x {steps} steps", race(entrants, rounds=3))


def main():
    small, larger, pinn, _ = workloads.main_sizes()
    features(small, 40_000)
    features(larger, 512)
    loaders(small, 10_000)
    loaders(larger, 512)
    hidden_loader(larger, 1000)
    inference(small)
    inference(larger)
    line_search(pinn, 200)
    sweeps(small, 20_000)
    sweeps(larger, 200)


if __name__ == "__main__":
    main()
