"""A tiny callable model, and loops that run it through the adapter or through plain optax."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from substrax_eqx.optim import OptimizerConfig


class Net(eqx.Module):
    """Callable, with a function leaf and a `None`, as real models have."""

    encoder: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear
    activation: object

    def __call__(self, x):
        return self.head(self.activation(self.norm(self.encoder(x))))


def _skeleton(key):
    encoder, head = eqx.nn.Linear(3, 4, key=key), eqx.nn.Linear(4, 2, key=key)
    return Net(encoder, eqx.nn.LayerNorm(4, use_bias=False), head, jnp.tanh)


_SKELETON = eqx.filter_eval_shape(_skeleton, jax.random.key(0))
X, Y = (np.random.default_rng(n).normal(size=(16, n)).astype("float32") for n in (3, 2))
ALL = {"encoder.weight", "encoder.bias", "norm.weight", "head.weight", "head.bias"}
ENCODER = {"encoder.weight", "encoder.bias"}
HEAD = {"head.weight", "head.bias"}
WEIGHTS = {"encoder.weight", "head.weight"}


def net(seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jnp.array(rng.uniform(-1, 1, leaf.shape).astype(dtype))

    return jax.tree.map(draw, _SKELETON)


def loss(model, x=X):
    return jnp.mean((jax.vmap(model)(x) - Y) ** 2)


def config(optimizer_type="adam", learning_rate=0.01, **options):
    return OptimizerConfig(optimizer_type=optimizer_type, learning_rate=learning_rate, **options)


def arrays(tree):
    return eqx.filter(tree, eqx.is_inexact_array)


def filled(model, value):
    return jax.tree.map(lambda x: np.full(x.shape, value, x.dtype), arrays(model))


def named(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def values(tree):
    return {name: np.asarray(leaf) for name, leaf in named(arrays(tree)).items()}


def taken(mask):
    return {name for name, flag in named(mask).items() if flag}


def scan(step, carry, steps):
    """`step(*carry)` returns the next carry and an output."""
    dynamic, static = eqx.partition(carry, eqx.is_array)

    def body(dynamic, _):
        carry, output = step(*eqx.combine(dynamic, static))
        return eqx.filter(carry, eqx.is_array), output

    dynamic, outputs = jax.lax.scan(body, dynamic, length=steps)
    return eqx.combine(dynamic, static), outputs


def fit(model, optimizer, steps, gradient=None):
    gradient = gradient or eqx.filter_grad(loss)
    return scan(lambda m, o: (o.update(m, gradient(m)), None), (model, optimizer), steps)[0]


def fit_optax(model, transformation, steps, gradient=None):
    gradient = gradient or eqx.filter_grad(loss)

    def step(model, state):
        updates, state = transformation.update(gradient(model), state, arrays(model))
        return (eqx.apply_updates(model, updates), state), None

    return scan(step, (model, transformation.init(arrays(model))), steps)[0][0]


def wavy(model):
    """A gradient that depends on the parameters and is cheap to compile."""
    return jax.tree.map(lambda x: jnp.sin(3 * x) + 0.5, arrays(model))


def update(model, optimizer, grads):
    return optimizer.update(model, grads)


def injected_sgd(rate):
    return optax.inject_hyperparams(optax.sgd)(learning_rate=rate)


def assert_close(actual, expected, atol=1e-6):
    actual, expected = values(actual), values(expected)
    assert all(np.isfinite(leaf).all() for leaf in actual.values())
    chex.assert_trees_all_close(actual, expected, atol=atol, rtol=0)


def distance(first, second):
    first, second = values(first), values(second)
    return max(np.abs(first[name] - second[name]).max() for name in first)


def bits(tree):
    return {name: (leaf.dtype, leaf.tobytes()) for name, leaf in values(tree).items()}
