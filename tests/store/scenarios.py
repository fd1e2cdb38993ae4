"""Runs whose future depends on as much as possible, with each kind of step and loader."""

import equinox as eqx
import jax
import numpy as np
import optax

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains, create_optimizer
from tests.common import Regression, Stateful, batches, dataset, squared_error


class Everything(Stateful):
    def optimizer(self):
        return OptimizerConfig(
            optimizer_type="adamw", learning_rate=0.05, weight_decay=0.1, gradient_clip_norm=1.0
        )

    def param_groups(self):
        return {"first": ParamGroup(PathContains("first"), ratio=0.5, anchor="init")}

    def schedules(self):
        return {
            "learning_rate": sx.on_plateau(0.05, factor=0.5, patience=1),
            "scale": lambda total: lambda t: 1 + t / total,
        }


class Manual(Regression):
    def optimizers(self, model):
        return {"net": create_optimizer(model, OptimizerConfig(learning_rate=0.05))}

    def train_step(self, model, optimizers, batch, *, key):
        noisy = batch | {"x": batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)}
        loss, grads = eqx.filter_value_and_grad(squared_error)(model, noisy)
        model, optimizer = optimizers["net"].update(model, grads)
        return sx.Step(model, {"net": optimizer}, loss)


class LineSearch(Regression):
    """Without a loader, so each step reuses the gradient that the one before stored."""

    def loss(self, model, batch):
        return squared_error(model, dataset())

    def optimizer(self):
        return optax.lbfgs()


class Rows:
    """Its repr holds its address, as that of most users' datasets does."""

    def __init__(self, rows=64):
        self.data = dataset(rows)

    def __len__(self):
        return len(self.data["y"])

    def __getitem__(self, i):
        return {name: column[i] for name, column in self.data.items()}


def array_loader():
    return sx.ArrayLoader(dataset(), 8, shuffle=True)


def grain_loader(seed=1):
    import grain

    return grain.MapDataset.source(Rows()).shuffle(seed=seed).batch(8)


def torch_loader(rows=64, **options):
    import torch

    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.DataLoader(Rows(rows), 8, shuffle=True, generator=generator, **options)


LOADERS = {"array": array_loader, "list": batches, "grain": grain_loader, "torch": torch_loader}
NAMES = [*LOADERS, "manual", "lbfgs"]


def setup(name, **settings):
    val = batches(2, seed=1)
    if name == "manual":
        fixed = {"max_epochs": 5, "val": val, "ema": 0.9}
        return sx.setup(Manual(), array_loader(), **fixed | settings)
    if name == "lbfgs":
        return sx.setup(LineSearch(), None, **{"max_steps": 40} | settings)
    # Patience ends this run, some epochs in.
    fixed = {"max_epochs": 30, "accum": 2, "val": val, "val_every": 3, "ema": 0.7, "patience": 4}
    return sx.setup(Everything(), LOADERS[name](), **fixed | settings)


def fingerprint(run):
    """Every bit that a run and its best hold."""

    def bits(run):
        held = (run.model, run.state, run.optimizer, run.ema_model, run.history)
        arrays = jax.tree.leaves(eqx.filter(held, eqx.is_array))
        return [run.step, [np.asarray(array).tobytes().hex() for array in arrays]]

    return [run.stop_reason, bits(run), bits(run.best()) if "val/loss" in run.history else None]
