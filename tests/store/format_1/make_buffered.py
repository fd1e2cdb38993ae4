"""Made the directory `buffered` beside it, with the release that wrote format 1.

That release decayed buffers and kept moments for them. Never make the directory again.
"""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import paramax

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig


class Buffered(sx.Experiment):
    def build_model(self, key):
        return {
            "w": jnp.float32(3),
            "table": jnp.float32(2),
            "kept": paramax.NonTrainable(jnp.ones(1)),
        }

    def loss(self, model, batch):
        return (model["w"] * jax.lax.stop_gradient(model["table"]) * model["kept"].unwrap()[0]) ** 2

    def optimizer(self):
        return OptimizerConfig(optimizer_type="adamw", learning_rate=0.25, weight_decay=2.0)


def setup(**settings):
    return sx.setup(Buffered(), max_steps=4, ema=0.5, progress=False, **settings)


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).parent):  # So that no absolute path is recorded.
        setup(run_dir="buffered").train(until=2)
