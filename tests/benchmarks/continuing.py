"""What it costs to go on with a run, and to look at saved ones."""

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig
from tests.benchmarks.timing import race, seconds, show
from tests.common import Regression, dataset, mlp

PHASES = 100
STEPS = 2000


class Resampled(Regression):
    points: sx.Device[np.ndarray | None] = None

    def build_model(self, key):
        return mlp(key, width=32)

    def loss(self, model, batch):
        return super().loss(model, {"x": self.points, "y": self.points.sum(1)})

    def optimizer(self):
        return OptimizerConfig(optimizer_type="adamw", learning_rate=1e-3)


def loader(seed):
    return sx.ArrayLoader(dataset(4096, seed), 32, shuffle=True)


def replacing():
    run = sx.train(
        Regression(), loader(0), optimizer=OptimizerConfig(learning_rate=0.1), max_steps=10
    )
    changes = {
        "a Device value": {"experiment": Regression(scale=2.0)},
        "the rate": {"optimizer": OptimizerConfig(learning_rate=0.01)},
        "a schedule": {"schedules": {"learning_rate": lambda total: lambda t: 0.1 / t}},
        "the horizon": {"max_steps": 20},
        "the data": {"loader": loader(1)},
    }
    for name, change in changes.items():
        times = [seconds(lambda change=change: run.replace(**change)) for _ in range(21)]
        print(f"A replace of {name} takes {statistics.median(times) * 1e3:.1f} ms")


def phases():
    draws = np.random.default_rng(0).standard_normal((PHASES, 1024, 3), np.float32)
    start = sx.setup(Resampled(points=draws[0]), max_steps=PHASES * STEPS)

    def in_phases():
        run = start
        for points in draws:
            run = run.replace(Resampled(points=points)).train(until=run.step + STEPS)

    entrants = {"one phase": start.train, f"{PHASES} phases": in_phases}
    show("Resampling", race({name: (f, PHASES * STEPS) for name, f in entrants.items()}, rounds=1))


def reading():
    with tempfile.TemporaryDirectory() as folder:
        long, short = Path(folder) / "long", Path(folder) / "0"
        sx.train(Regression(), loader(0), max_steps=1_000_000, run_dir=long)
        print(f"Reading a million steps takes {seconds(lambda: sx.read(long).history):.3f} s")
        sx.train(Regression(), loader(0), val=loader(1), max_steps=10_000, run_dir=short)
        copies = [shutil.copytree(short, Path(folder) / str(i)) for i in range(1, 201)]
        print(f"Comparing 200 runs takes {seconds(lambda: str(sx.compare(copies))):.2f} s")


def main():
    replacing()
    phases()
    reading()


if __name__ == "__main__":
    main()
