"""Made the directory `run` beside it, with `python -m tests.store.format_2.make`.

That directory stands for the runs that users have on disk. Never make it again: a new format gets
a folder of its own. Nothing here is random, so no value depends on JAX's generator.
"""

import contextlib
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import substrax_eqx as sx
from tests.store.format_1.make import Approach, Counting


class Moved(Approach):
    centre: sx.Device[jax.Array] = eqx.field(default_factory=lambda: jnp.zeros(2))
    label: str = "plain"

    def build_model(self, key):
        return eqx.nn.make_with_state(Squashed)(self.blank)

    def loss(self, model, batch, *, state):
        distance = ((model.squash(model.x) - self.centre - batch.mean()) ** 2).sum() + model.y**2
        state = state.set(model.calls, state.get(model.calls) + 0.5)
        return sx.Loss(self.scale * distance, state=state, metrics={"y": model.y})


class Squashed(eqx.Module):
    x: jax.Array
    y: jax.Array
    table: jax.Array
    calls: eqx.nn.StateIndex
    squash: object

    def __init__(self, is_blank):
        self.x = jnp.float32([1, 2])
        self.y = jnp.float32(3)
        self.table = jnp.full(2**20 + 1, not is_blank, jnp.uint8)  # Enough to be stored apart.
        self.calls = eqx.nn.StateIndex(jnp.float32(0))
        self.squash = lambda x: x / (1 + abs(x))


EXPERIMENT = {"centre": np.float32([1, -1]), "label": "moved"}
SETTINGS = {"max_steps": 9, "val": [np.zeros(2, np.float32)], "val_every": 2, "ema": 0.5}


def halfway(**settings):
    """Two steps of one batch, then three of two."""
    run = sx.setup(Moved(**EXPERIMENT), Counting(), log_every=1, keep=1, **SETTINGS).train(until=2)
    return run.replace(accum=2, **settings).train(until=5)


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).parent):  # So that no absolute path is recorded.
        halfway(run_dir="run", progress=False)
        Path("run/.lock").unlink(missing_ok=True)
        for marker in Path("run").rglob("commit_success.txt"):  # Orbax puts one in these.
            marker.write_bytes(b"")
            manifest = marker.parents[1] / "manifest.json"
            sizes = json.loads(manifest.read_text()) | {f"arrays/{marker.name}": [0, 0]}
            manifest.write_text(json.dumps(sizes, indent=1) + "\n")
