"""Writes torch_adamw.json: grouped, clipped AdamW as PyTorch runs it. Needs torch."""

import json
from pathlib import Path

import torch


def run(dtype, b2):
    torch.manual_seed(0)
    encoder, norm = torch.nn.Linear(3, 4), torch.nn.LayerNorm(4, bias=False)
    head = torch.nn.Linear(4, 2)
    model = torch.nn.ModuleDict({"encoder": encoder, "norm": norm, "head": head}).to(dtype)
    x, y = torch.randn(16, 3).to(dtype), torch.randn(16, 2).to(dtype)

    def snapshot():
        return {name: parameter.tolist() for name, parameter in model.named_parameters()}

    record = {"b2": b2, "clipped_steps": 0, "x": x.tolist(), "y": y.tolist(), "start": snapshot()}
    head.bias.requires_grad_(False)
    groups = [
        {"params": [encoder.weight], "lr": 2e-3, "weight_decay": 0.3},
        {"params": [encoder.bias], "lr": 2e-3, "weight_decay": 0.0},
        {"params": [head.weight], "lr": 1e-2, "weight_decay": 0.1},
        {"params": [norm.weight], "lr": 1e-2, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, b2))
    for _ in range(100):
        optimizer.zero_grad()
        ((head(torch.tanh(norm(encoder(x)))) - y) ** 2).mean().backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        record["clipped_steps"] += bool(gradient_norm > 0.3)
        optimizer.step()
    return record | {"end": snapshot()}


# optax takes 1 - b2**t in the parameters' precision, and PyTorch always in float64. In float32 at
# b2 = 0.999 that alone puts plain optax 1.5e-5 from PyTorch, so that b2 is compared in float64.
records = {
    "torch": torch.__version__,
    "float32": run(torch.float32, 0.99),
    "float64": run(torch.float64, 0.999),
}
Path(__file__).with_name("torch_adamw.json").write_text(json.dumps(records) + "\n")
