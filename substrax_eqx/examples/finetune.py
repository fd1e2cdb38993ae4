"""Fine-tunes DistilGPT2 on Python's language reference, or on a text file of yours.

It needs the extra `finetune`, and downloads Hugging Face's `distilbert/distilgpt2` (350 MB) once.
The default text is `pydoc_data.topics`, by the Python Software Foundation, which ships with Python.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx._core.errors import import_extra
from substrax_eqx.optim import OptimizerConfig, ParamGroup, Where

Batch = dict[str, Array]
HostBatch = dict[str, np.ndarray]  # As a loader yields it.
Weights = Mapping[str, np.ndarray]  # By their names in Hugging Face's file.
Schedule = Callable[[int], float]

NORM_EPSILON = 1e-5
HELD_OUT = 32  # Paragraphs.
FEWEST_WORDS = 8  # A shorter paragraph is mostly a heading or a line of code.


class Affine(eqx.Module):
    """A pretrained weight and bias. The two subclasses apply them differently."""

    weight: Array
    bias: Array

    @classmethod
    def read(cls, weights: Weights, name: str) -> Self:
        """The layer that is stored under this name."""
        return cls(jnp.asarray(weights[f"{name}.weight"]), jnp.asarray(weights[f"{name}.bias"]))


class Dense(Affine):
    """A linear layer. GPT-2 stores its weight with the inputs along the first axis."""

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class LayerNorm(Affine):
    """Standardises each token's vector, then scales and shifts it."""

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        standardised = centred * jax.lax.rsqrt(x.var(-1, keepdims=True) + NORM_EPSILON)
        return standardised * self.weight + self.bias


class Block(eqx.Module):
    """Causal self-attention, then an MLP. Each reads a normalised input, and is added to it."""

    norms: list[LayerNorm]
    qkv: Dense
    mix: Dense
    up: Dense
    down: Dense
    heads: int = eqx.field(static=True)

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self.norms = [LayerNorm.read(weights, f"{name}.ln_{i}") for i in (1, 2)]
        self.qkv = Dense.read(weights, f"{name}.attn.c_attn")
        self.mix = Dense.read(weights, f"{name}.attn.c_proj")
        self.up = Dense.read(weights, f"{name}.mlp.c_fc")
        self.down = Dense.read(weights, f"{name}.mlp.c_proj")
        self.heads = heads

    def __call__(self, x: Float[Array, "length width"]) -> Float[Array, "length width"]:
        attention_norm, mlp_norm = self.norms
        projected = self.qkv(attention_norm(x)).reshape(len(x), 3, self.heads, -1)
        queries, keys, values = projected.swapaxes(0, 1)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(mlp_norm(x))))


class GPT2(eqx.Module):
    """GPT-2 without dropout. The token embedding is also the output layer."""

    tokens: Float[Array, "vocabulary width"]
    positions: Float[Array, "context width"]
    blocks: list[Block]
    norm: LayerNorm

    def __init__(self, weights: Weights, layers: int, heads: int) -> None:
        self.tokens = jnp.asarray(weights["wte.weight"])
        self.positions = jnp.asarray(weights["wpe.weight"])
        self.blocks = [Block(weights, f"h.{i}", heads) for i in range(layers)]
        self.norm = LayerNorm.read(weights, "ln_f")

    def __call__(self, ids: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        x = self.tokens[ids] + self.positions[: len(ids)]
        for block in self.blocks:
            x = block(x)
        return jnp.einsum("lw,vw->lv", self.norm(x), self.tokens)


def fetch(pretrained: str, file: str) -> Path:
    """One file of a model, from its folder or from the Hugging Face Hub."""
    if Path(pretrained).is_dir():
        return Path(pretrained, file)
    return Path(import_extra("huggingface_hub", "finetune").hf_hub_download(pretrained, file))


class FineTune(sx.Experiment):
    """Fine-tunes GPT-2 with frozen embeddings, a slower backbone and decay toward the start."""

    pretrained: str = "distilbert/distilgpt2"
    """A GPT-2 on the Hugging Face Hub, or a folder that holds one."""
    text: Path | None = None
    """Paragraphs with blank lines between them. By default, Python's language reference."""
    lengths: tuple[int, ...] = (24, 40, 64)
    """Batches are padded to these, and each one compiles."""
    learning_rate: float = 3e-4
    backbone_ratio: float = 0.3
    """The rate of every block but the last, as a share of the learning rate."""
    batch_size: int = 4
    accum: int = 2
    max_steps: int = 20

    def build_model(self, key: PRNGKeyArray) -> GPT2:
        config = json.loads(fetch(self.pretrained, "config.json").read_text())
        safetensors = import_extra("safetensors.numpy", "finetune")
        stored = safetensors.load_file(fetch(self.pretrained, "model.safetensors"))
        weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
        return GPT2(weights, config["n_layer"], config["n_head"])

    def loss(self, model: GPT2, batch: Batch) -> sx.Loss:
        # Attention is causal, so padding on the right never reaches a real token.
        logits = jax.vmap(model)(batch["ids"][:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["ids"][:, 1:])
        is_real = batch["is_real"][:, 1:]
        # The weight makes every token count the same, however they fall into batches.
        return sx.Loss(losses.mean(where=is_real), weight=is_real.sum())

    def finalize_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        return metrics | {"perplexity": math.exp(metrics["loss"])}

    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            optimizer_type="adamw",
            learning_rate=self.learning_rate,
            weight_decay=1.0,
            gradient_clip_norm=1.0,
        )

    def param_groups(self) -> dict[str, ParamGroup]:
        backbone = Where(lambda m: m.blocks[:-1])
        return {
            "embeddings": ParamGroup(Where(lambda m: (m.tokens, m.positions)), ratio=0),
            "backbone": ParamGroup(backbone, ratio=self.backbone_ratio, anchor="init"),
            "top": ParamGroup(Where(lambda m: (m.blocks[-1], m.norm)), anchor="init"),
        }

    def schedules(self) -> dict[str, Callable[[int], Schedule]]:
        return {"learning_rate": lambda total: sx.one_cycle(total, self.learning_rate)}


def paragraphs(path: Path | None) -> list[str]:
    """The text's paragraphs, each once, so that none is both trained on and held out."""
    from pydoc_data.topics import topics

    text = "\n\n".join(topics.values())
    if path is not None:
        text = path.read_text(encoding="utf-8")
    found = []
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        if len(words) >= FEWEST_WORDS:
            found.append(" ".join(words))
    return list(dict.fromkeys(found))


def padded(texts: Sequence[list[int]], lengths: Sequence[int], size: int) -> list[HostBatch]:
    """Batches of `size` rows, at the shortest length that fits. Longer texts are cut."""
    buckets: dict[int, list[list[int]]] = {}
    for ids in texts:
        length = min((n for n in lengths if n >= len(ids)), default=max(lengths))
        buckets.setdefault(length, []).append(ids[:length])
    batches = []
    for length, rows in buckets.items():
        for start in range(0, len(rows), size):
            ids = np.zeros((size, length), np.int32)
            is_real = np.zeros((size, length), bool)  # Spare rows are padding too.
            for row, tokens in enumerate(rows[start : start + size]):
                ids[row, : len(tokens)] = tokens
                is_real[row, : len(tokens)] = True
            batches.append({"ids": ids, "is_real": is_real})
    return batches


def data(experiment: FineTune) -> tuple[list[HostBatch], list[HostBatch]]:
    """Shuffled training batches, and the last paragraphs held out."""
    file = fetch(experiment.pretrained, "tokenizer.json")
    tokenizer = import_extra("tokenizers", "finetune").Tokenizer.from_file(str(file))
    texts = [encoded.ids for encoded in tokenizer.encode_batch(paragraphs(experiment.text))]
    if len(texts) < 2 * HELD_OUT:
        raise sx.SetupError(
            f"The text needs {2 * HELD_OUT} paragraphs of {FEWEST_WORDS} words or more, "
            f"not {len(texts)}."
        )
    rng = np.random.default_rng(0)
    kept = texts[:-HELD_OUT]
    rng.shuffle(kept)
    train = padded(kept, experiment.lengths, experiment.batch_size)
    val = padded(texts[-HELD_OUT:], experiment.lengths, experiment.batch_size)
    return [train[i] for i in rng.permutation(len(train))], val


if __name__ == "__main__":
    run = sx.cli(FineTune, data)
    train, val = data(run.experiment)
    before = sx.setup(run.experiment, train).evaluate(val)["loss"]
    print(f"\nHeld-out loss: {before:.3f} pretrained, {run.history['val/loss'][-1]:.3f} fine-tuned")
