"""Reads out of a run's history the very numbers that its steps received."""

import jax
import jax.numpy as jnp
import numpy as np

import substrax_eqx as sx


class Recorder(sx.Experiment):
    def build_model(self, key):
        return jnp.zeros(())

    def loss(self, model, batch):
        first = jax.tree.leaves(batch)[0].reshape(-1)[:4]
        return sx.Loss(model, terms={str(i): value for i, value in enumerate(first)})


def recorded(run):
    """Up to four leading entries of each batch's first array."""
    columns = [values for name, values in run.history.items() if name.startswith("loss/")]
    return np.stack(columns, 1).ravel().astype(int)


def served(loader, **settings):
    return recorded(sx.train(Recorder(), loader, **settings))
