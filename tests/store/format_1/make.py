"""Made the directory `run` beside it, with `python -m tests.store.format_1.make`.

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
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains

TABLE = np.arange(2**20 + 1).astype(np.uint8)  # Just large enough to be stored apart.


class Point(eqx.Module):
    x: jax.Array
    y: jax.Array
    table: jax.Array
    calls: eqx.nn.StateIndex

    def __init__(self, table):
        self.x, self.y, self.table = jnp.float32([1, 2]), jnp.float32(3), jnp.asarray(table)
        self.calls = eqx.nn.StateIndex(jnp.int32(0))


class Approach(sx.Experiment):
    power: sx.GraphConst[int] = 2
    scale: sx.Device[float] = 1.0
    blank: bool = False

    def build_model(self, key):
        return eqx.nn.make_with_state(Point)(TABLE * (not self.blank))

    def loss(self, model, batch, *, state):
        distance = ((model.x - batch.mean()) ** self.power).sum() + model.y**self.power
        state = state.set(model.calls, state.get(model.calls) + 1)
        return sx.Loss(self.scale * distance, state=state)

    def optimizer(self):
        return OptimizerConfig(optimizer_type="adamw", learning_rate=0.25, weight_decay=0.1)

    def param_groups(self):
        return {"y": ParamGroup(PathContains("y"), ratio=0.5, anchor="init")}

    def schedules(self):
        return {
            "learning_rate": sx.on_plateau(0.25, factor=0.5, patience=1),
            "scale": lambda total: lambda t: 1 if t <= 2 else t,
        }


class Counting:
    """A loader with a state of its own."""

    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield np.full(2, self.count / 4, np.float32)

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def setup(**settings):
    fixed = {"max_steps": 12, "val": [np.zeros(2, np.float32)], "val_every": 2, "ema": 0.5}
    return sx.setup(Approach(), Counting(), patience=4, log_every=1, **fixed, **settings)


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).parent):  # So that no absolute path is recorded.
        setup(run_dir="run", progress=False).train(until=5)
        Path("run/.lock").unlink(missing_ok=True)
        for marker in Path("run").rglob("commit_success.txt"):  # Orbax puts one in these.
            marker.write_bytes(b"")
            manifest = marker.parents[1] / "manifest.json"
            sizes = json.loads(manifest.read_text()) | {f"arrays/{marker.name}": [0, 0]}
            manifest.write_text(json.dumps(sizes, indent=1) + "\n")
