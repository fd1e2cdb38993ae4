"""Classifies scikit-learn's 8x8 digits, which need no download."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import EXCLUDE_BIAS_AND_NORM_SCALE, OptimizerConfig

Batch = dict[str, Array]


class Digits(sx.Experiment):
    """An MLP on 8x8 digits, with a one-cycle rate and label smoothing that fades out."""

    width: sx.GraphConst[int] = 128
    smoothing: sx.Device[float] = 0.1
    learning_rate: float = 1e-2
    batch_size: int = 32
    max_epochs: int = 30

    def build_model(self, key: PRNGKeyArray) -> eqx.nn.MLP:
        return eqx.nn.MLP(64, 10, self.width, depth=2, key=key)

    def forward(self, model: eqx.nn.MLP, batch: Batch) -> Array:
        return jax.vmap(model)(batch["x"])

    def loss(self, model: eqx.nn.MLP, batch: Batch) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(batch["y"], 10), self.smoothing)
        return optax.softmax_cross_entropy(self.forward(model, batch), targets).mean()

    def metrics(self, model: eqx.nn.MLP, batch: Batch) -> dict[str, Array]:
        return {"accuracy": self.forward(model, batch).argmax(-1) == batch["y"]}

    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            optimizer_type="adamw",
            learning_rate=self.learning_rate,
            weight_decay=0.05,
            weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE,
        )

    def schedules(self) -> dict[str, Any]:
        return {
            "learning_rate": lambda total: sx.one_cycle(total, self.learning_rate),
            "smoothing": lambda total: lambda t: self.smoothing * (1 - t / total),
        }


def data(experiment: Digits) -> tuple[sx.ArrayLoader, sx.ArrayLoader]:
    """The training loader, and a random fifth of the digits held out."""
    from sklearn.datasets import load_digits  # Slow to import, and not needed for --help.

    images, labels = map(np.asarray, load_digits(return_X_y=True))
    held_out, kept = np.split(np.random.default_rng(0).permutation(len(labels)), [360])
    train, val = ({"x": images[rows] / 16, "y": labels[rows]} for rows in (kept, held_out))
    return sx.ArrayLoader(train, experiment.batch_size, shuffle=True), sx.ArrayLoader(val, 360)


if __name__ == "__main__":
    sx.cli(Digits, data)
