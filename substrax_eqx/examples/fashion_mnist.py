"""Classifies Fashion-MNIST with two convolutions, BatchNorm and dropout.

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research:
https://github.com/zalandoresearch/fashion-mnist.
"""

import gzip
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import EXCLUDE_BIAS_AND_NORM_SCALE, OptimizerConfig

Batch = dict[str, Array]
State = eqx.nn.State  # BatchNorm's running statistics, which Equinox keeps outside the model.
Schedule = Callable[[int], float]

SIDE = 28
CLASSES = 10
BRIGHTEST = 255
VALIDATION_BATCH = 250
IDX_OF_BYTES = b"\0\0\x08"  # How such a file starts. Its next byte is the number of dimensions.
IDX_SHAPE_OFFSET = 4


class Block(eqx.Module):
    """A convolution, 2x2 max pooling, BatchNorm and ReLU. It halves the height and the width."""

    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray) -> None:
        self.conv = eqx.nn.Conv2d(inputs, outputs, 3, padding=1, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(outputs, "batch", momentum=0.9, mode="batch")

    def __call__(self, x: Float[Array, "c h w"], state: State) -> tuple[Array, State]:
        x = self.conv(x)
        channels, height, width = x.shape
        # Pooling first leaves a quarter of the pixels to normalise.
        x = x.reshape(channels, height // 2, 2, width // 2, 2).max((2, 4))
        x, state = self.norm(x, state)
        return jax.nn.relu(x), state


class CNN(eqx.Module):
    """Two blocks and two dense layers, from one image to the logits of its class."""

    blocks: list[Block]
    hidden: eqx.nn.Linear
    head: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, channels: int, width: int, dropout: float, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.blocks = [Block(1, channels, keys[0]), Block(channels, 2 * channels, keys[1])]
        pooled_side = SIDE // 2 // 2
        self.hidden = eqx.nn.Linear(2 * channels * pooled_side**2, width, key=keys[2])
        self.head = eqx.nn.Linear(width, CLASSES, key=keys[3])
        self.dropout = eqx.nn.Dropout(dropout)

    def __call__(self, image: Array, state: State, key: PRNGKeyArray) -> tuple[Array, State]:
        keys = jax.random.split(key)
        x = image[None] / BRIGHTEST  # One channel.
        for block in self.blocks:
            x, state = block(x, state)
        x = jax.nn.relu(self.hidden(self.dropout(x.ravel(), key=keys[0])))
        return self.head(self.dropout(x, key=keys[1])), state


def classify(model: CNN, batch: Batch, state: State, key: PRNGKeyArray) -> tuple[Array, State]:
    """The logits of a batch, and the new state. Its images share the state, but not a key."""
    batched = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    return batched(batch["image"], state, jax.random.split(key, len(batch["image"])))


class FashionMNIST(sx.Experiment):
    """A small CNN on Fashion-MNIST, validated on its test set."""

    folder: Path = Path("/usr/share/datasets/fashion-mnist")
    """Where the four IDX files are."""
    channels: sx.GraphConst[int] = 32
    width: sx.GraphConst[int] = 128
    dropout: sx.GraphConst[float] = 0.25
    smoothing: sx.Device[float] = 0.05
    learning_rate: float = 3e-3
    batch_size: int = 64
    max_epochs: int = 8

    def build_model(self, key: PRNGKeyArray) -> tuple[CNN, State]:
        return eqx.nn.make_with_state(CNN)(self.channels, self.width, self.dropout, key)

    def loss(self, model: CNN, batch: Batch, *, state: State, key: PRNGKeyArray) -> sx.Loss:
        logits, state = classify(model, batch, state, key)
        targets = optax.smooth_labels(jax.nn.one_hot(batch["label"], CLASSES), self.smoothing)
        return sx.Loss(optax.softmax_cross_entropy(logits, targets).mean(), state=state)

    def forward(self, model: CNN, batch: Batch, *, state: State, key: PRNGKeyArray) -> Array:
        logits, _ = classify(model, batch, state, key)
        return logits

    def metrics(self, model: CNN, batch: Batch, *, state: State, key: PRNGKeyArray) -> Batch:
        logits = self.forward(model, batch, state=state, key=key)
        return {"accuracy": logits.argmax(-1) == batch["label"]}

    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            optimizer_type="adamw",
            learning_rate=self.learning_rate,
            weight_decay=0.05,
            weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE,
        )

    def schedules(self) -> dict[str, Callable[[int], Schedule]]:
        return {"learning_rate": lambda total: sx.one_cycle(total, self.learning_rate)}


def read_idx(path: Path) -> np.ndarray:
    """The bytes of an IDX file, or of `<path>.gz`, in the shape that its header gives.

    Raises:
        SetupError: The file is missing, or is of another kind.
    """
    if path.is_file():
        raw = path.read_bytes()
    elif (packed := path.with_suffix(".gz")).is_file():
        raw = gzip.decompress(packed.read_bytes())
    else:
        raise sx.SetupError(
            f"{packed} is missing. Install Debian's or Ubuntu's dataset-fashion-mnist, or download "
            "the files from https://github.com/zalandoresearch/fashion-mnist and pass --folder."
        )
    if not raw.startswith(IDX_OF_BYTES):
        raise sx.SetupError(f"{path} is not an IDX file of bytes.")
    dimensions = raw[len(IDX_OF_BYTES)]
    shape = np.frombuffer(raw, ">u4", count=dimensions, offset=IDX_SHAPE_OFFSET)  # Big-endian.
    return np.frombuffer(raw, np.uint8, offset=IDX_SHAPE_OFFSET + shape.nbytes).reshape(shape)


def data(experiment: FashionMNIST) -> tuple[sx.ArrayLoader, sx.ArrayLoader]:
    """The training and test loaders. Images stay bytes, in a quarter of the memory of floats."""

    def read(part: str) -> dict[str, np.ndarray]:
        return {
            "image": read_idx(experiment.folder / f"{part}-images-idx3-ubyte"),
            "label": read_idx(experiment.folder / f"{part}-labels-idx1-ubyte"),
        }

    train = sx.ArrayLoader(read("train"), experiment.batch_size, shuffle=True)
    test = sx.ArrayLoader(read("t10k"), VALIDATION_BATCH)
    return train, test


if __name__ == "__main__":
    sx.cli(FashionMNIST, data)
