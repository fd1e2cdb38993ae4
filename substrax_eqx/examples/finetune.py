"""Fine-tunes DistilGPT2 on Python's language reference, or on a text file of yours.

It needs the extra `finetune`, and downloads Hugging Face's `distilbert/distilgpt2` (350 MB) once.
The default text is `pydoc_data.topics`, by the Python Software Foundation, which ships with Python.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx._core.errors import import_extra
from substrax_eqx.optim import OptimizerConfig, ParamGroup, Where

Batch = dict[str, Any]
Weights = Mapping[str, np.ndarray]


class Affine(eqx.Module):
    weight: Array
    bias: Array

    @classmethod
    def read(cls, weights: Weights, name: str) -> Self:
        return cls(jnp.asarray(weights[f"{name}.weight"]), jnp.asarray(weights[f"{name}.bias"]))


class Dense(Affine):
    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class LayerNorm(Affine):
    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * self.weight + self.bias


class Block(eqx.Module):
    norms: list[LayerNorm]
    qkv: Dense
    mix: Dense
    up: Dense
    down: Dense
    heads: int = eqx.field(static=True)

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self.norms = [LayerNorm.read(weights, f"{name}.ln_{i}") for i in (1, 2)]
        self.qkv, self.mix, self.up, self.down = (
            Dense.read(weights, f"{name}.{part}")
            for part in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        )
        self.heads = heads

    def __call__(self, x: Float[Array, "length width"]) -> Float[Array, "length width"]:
        q, k, v = self.qkv(self.norms[0](x)).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        x += self.mix(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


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
        return sx.Loss(losses.mean(where=is_real), weight=is_real.sum())

    def finalize_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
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

    def schedules(self) -> dict[str, Any]:
        return {"learning_rate": lambda total: sx.one_cycle(total, self.learning_rate)}


def paragraphs(path: Path | None) -> list[str]:
    """Each one once, so that none is both trained on and held out."""
    from pydoc_data.topics import topics

    text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8")
    split = (part.split() for part in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(" ".join(words) for words in split if len(words) >= 8))


def padded(texts: Sequence[list[int]], lengths: Sequence[int], size: int) -> list[Batch]:
    """Batches of `size` rows, at the shortest length that fits. Longer texts are cut."""
    buckets: dict[int, list[list[int]]] = {}
    for ids in texts:
        length = min((n for n in lengths if n >= len(ids)), default=max(lengths))
        buckets.setdefault(length, []).append(ids[:length])
    batches = []
    for length, rows in buckets.items():
        for start in range(0, len(rows), size):
            ids = np.full((size, length), -1, np.int32)  # Spare rows are padding too.
            for row, tokens in zip(ids, rows[start : start + size], strict=False):
                row[: len(tokens)] = tokens
            batches.append({"ids": ids.clip(0), "is_real": ids >= 0})
    return batches


def data(experiment: FineTune) -> tuple[list[Batch], list[Batch]]:
    """Shuffled training batches, and the last 32 paragraphs held out."""
    file = fetch(experiment.pretrained, "tokenizer.json")
    tokenizer = import_extra("tokenizers", "finetune").Tokenizer.from_file(str(file))
    texts = [encoded.ids for encoded in tokenizer.encode_batch(paragraphs(experiment.text))]
    if len(texts) < 64:
        raise sx.SetupError(f"The text needs 64 paragraphs of 8 words or more, not {len(texts)}.")
    rng = np.random.default_rng(0)
    kept, held_out = texts[:-32], texts[-32:]
    rng.shuffle(kept)
    train, val = (padded(x, experiment.lengths, experiment.batch_size) for x in (kept, held_out))
    return [train[i] for i in rng.permutation(len(train))], val


if __name__ == "__main__":
    run = sx.cli(FineTune, data)
    train, val = data(run.experiment)
    before = sx.setup(run.experiment, train).evaluate(val)["loss"]
    print(f"\nHeld-out loss: {before:.3f} pretrained, {run.history['val/loss'][-1]:.3f} fine-tuned")
