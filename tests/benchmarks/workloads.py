"""The jobs that every peer trains, each as an Equinox model, a loss and some data."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

RATE, DECAY, CLIP = 1e-3, 0.01, 1.0


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    build: Callable
    loss: Callable
    x: np.ndarray
    y: np.ndarray
    batch_size: int
    sizes: tuple[int, ...] | None = None  # An MLP's layers, for the peers with layers of their own.


def mlp(sizes, batch_size, batches=128):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batches * batch_size, sizes[0]), np.float32)
    y = np.tanh(x @ rng.standard_normal((sizes[0], sizes[-1]), np.float32) / sizes[0] ** 0.5)

    def build(key):
        return eqx.nn.MLP(sizes[0], sizes[-1], sizes[1], len(sizes) - 2, key=key)

    def loss(model, x, y):
        return ((jax.vmap(model)(x) - y) ** 2).mean()

    name = f"MLP {'-'.join(map(str, sizes))}, batch {batch_size}"
    return Workload(name, build, loss, x, y, batch_size, sizes)


def pinn(depth, width, points):
    x = np.random.default_rng(0).random((64 * points, 2), np.float32)
    source = -2 * np.pi**2 * np.sin(np.pi * x).prod(1)

    def build(key):
        return eqx.nn.MLP(2, "scalar", width, depth, jnp.tanh, key=key)

    def loss(model, x, source):
        laplacian = jax.vmap(lambda point: jnp.trace(jax.hessian(model)(point)))(x)
        return ((laplacian - source) ** 2).mean()

    return Workload(f"PINN {depth}x{width}, {points} points", build, loss, x, source, points)


class Layer(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, width, key):
        keys = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(width) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(4, width, key=keys[0])
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])

    def __call__(self, x):
        h = jax.vmap(self.norms[0])(x)
        x = x + self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: jax.Array
    layers: list
    head: eqx.nn.Linear

    def __init__(self, vocabulary, length, width, depth, key):
        keys = jax.random.split(key, depth + 2)
        self.tokens = eqx.nn.Embedding(vocabulary, width, key=keys[0])
        self.positions = jnp.zeros((length, width))
        self.layers = [Layer(width, k) for k in keys[2:]]
        self.head = eqx.nn.Linear(width, vocabulary, key=keys[1])

    def __call__(self, tokens):
        x = jax.vmap(self.tokens)(tokens) + self.positions
        for layer in self.layers:
            x = layer(x)
        return jax.vmap(self.head)(x)


def transformer(depth, width, batch_size, length, vocabulary=256):
    text = np.random.default_rng(0).integers(vocabulary, size=(16 * batch_size, length + 1))
    text = text.astype(np.int32)

    def build(key):
        return Transformer(vocabulary, length, width, depth, key)

    name = f"Transformer {depth}x{width}, {batch_size}x{length} tokens"
    return Workload(name, build, cross_entropy, text[:, :-1].copy(), text[:, 1:].copy(), batch_size)


def cnn(channels, batch_size):
    rng = np.random.default_rng(0)
    images = rng.random((8 * batch_size, 1, 28, 28), np.float32)

    def build(key):
        keys, relu = jax.random.split(key, 3), eqx.nn.Lambda(jax.nn.relu)
        first = [eqx.nn.Conv2d(1, channels, 3, key=keys[0]), relu, eqx.nn.MaxPool2d(2, 2)]
        second = [eqx.nn.Conv2d(channels, 2 * channels, 3, key=keys[1]), relu]
        head = [eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(2 * channels * 11**2, 10, key=keys[2])]
        return eqx.nn.Sequential([*first, *second, *head])

    labels = rng.integers(10, size=len(images), dtype=np.int32)
    name = f"CNN {channels}-{2 * channels}, batch {batch_size}"
    return Workload(name, build, cross_entropy, images, labels, batch_size)


def cross_entropy(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(x), y).mean()


def main_sizes():
    return [
        mlp((8, 32, 32, 32, 1), 32),
        mlp((784, 256, 256, 10), 128),
        pinn(4, 32, 128),
        transformer(4, 128, 12, 64),
    ]


def nearby_sizes():
    """A check that the defaults were not fitted to the main sizes."""
    return [
        mlp((12, 40, 40, 2), 24),
        mlp((600, 320, 320, 16), 96),
        pinn(3, 40, 160),
        transformer(3, 96, 16, 48),
    ]
