"""A plain Equinox and optax loop, which shares no code with the trainer."""

import equinox as eqx
import jax
import numpy as np
import optax

from tests.common import squared_error

SGD = optax.sgd(0.1)


@eqx.filter_jit
def _step(model, opt_state, batch, loss, optimizer):
    value, grads = eqx.filter_value_and_grad(loss)(model, batch)
    updates, opt_state = optimizer.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), opt_state, value


def plain_loop(model, batches, loss=squared_error, optimizer=SGD):
    """The trained model, and each step's loss."""
    opt_state, losses = optimizer.init(eqx.filter(model, eqx.is_inexact_array)), []
    for batch in batches:
        model, opt_state, value = _step(model, opt_state, batch, loss, optimizer)
        losses.append(value)
    return model, np.array(losses)


def joined(batches, accum):
    """Each `accum` batches as one large batch."""
    groups = (batches[i : i + accum] for i in range(0, len(batches), accum))
    return [jax.tree.map(lambda *leaves: np.concatenate(leaves), *group) for group in groups]


def distance(one, other):
    """The largest difference between two trees' arrays."""
    leaves = (jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (one, other))
    return np.max(
        [np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in zip(*leaves, strict=True)]
    )
