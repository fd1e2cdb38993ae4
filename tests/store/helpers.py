import json

import substrax_eqx as sx
from tests.common import Regression, batches


class Scripted(Regression):
    """Its validation at step `t` scores `scores[t - 1]`."""

    scores: tuple = ()

    def metrics(self, model, batch, *, step):
        return {"step": step}

    def finalize_metrics(self, metrics):
        return {"loss": metrics["loss"], "score": self.scores[round(metrics["step"]) - 1]}


def scripted(scores, mode="min", **settings):
    fixed = {"val": batches(1), "val_every": 1, "max_steps": len(scores)}
    experiment = Scripted(scores=tuple(scores))
    return sx.setup(experiment, batches(), **fixed | {"monitor": ("score", mode)} | settings)


def plain(experiment=None, **settings):
    return sx.setup(experiment or Regression(), batches(), **settings)


def saved_steps(run_dir):
    names = (path.name for path in (run_dir / "checkpoints").iterdir())
    return sorted(int(name) for name in names if name.isdecimal())


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [
        json.loads(line, parse_constant=refuse) for line in path.read_text("utf-8").splitlines()
    ]


def without_speeds(named):
    """Speeds differ from run to run. A run directory's own log has none."""
    return {name: v for name, v in named.items() if not name.startswith(("speed/", "speed."))}


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def flip_bit(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
