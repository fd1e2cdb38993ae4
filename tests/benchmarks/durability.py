"""What a run directory costs."""

import statistics
import tempfile
import time
from unittest import mock

import numpy as np

import substrax_eqx as sx
from substrax_eqx._loop.observers.saving import Saving
from tests.benchmarks import peers, workloads
from tests.benchmarks.timing import in_new_process, seconds


def always_improving(saves):
    """Seconds for a run whose every short epoch is a new best, in a process without Orbax yet."""
    work = workloads.mlp((8, 32, 32, 32, 1), 32, batches=1300)

    class Improving(peers.experiment_for(work)):
        def metrics(self, model, batch, *, step):
            return {"step": step}

    settings = {
        "val": [(work.x[:256], work.y[:256])],
        "monitor": ("step", "max"),
        "max_epochs": 270,
    }
    with tempfile.TemporaryDirectory() as folder:
        settings["run_dir"] = folder if saves else None
        return seconds(lambda: sx.train(Improving(), peers.array_loader(work), **settings))


def overhead():
    def timed(saves):
        return in_new_process("durability", f"always_improving({saves})")

    pairs = [(timed(False), timed(True)) for _ in range(7)]
    usual = statistics.median(without for without, _ in pairs)
    ratio = statistics.median(with_ / without for without, with_ in pairs)
    print(f"Every epoch a new best: {usual:.1f} s without run_dir, and {ratio:.2f}x that with it")


class Clock(list):
    """As a logger it sees each step go by, without making the loop pause or copy anything."""

    def start(self, info):
        pass

    def log(self, step, metrics):
        self.append(time.perf_counter())

    def close(self):
        pass


def large_save():
    work, clock = workloads.mlp((2048,) * 11, batch_size=8, batches=4), Clock()
    save, blocked = Saving.respond, []

    def timed_save(saving, run, answers):
        taken = seconds(lambda: save(saving, run, answers))
        if any(answers):
            blocked.append(taken)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Saving, "respond", timed_save):
        settings = {"run_dir": folder, "checkpoint_every": 40, "loggers": [clock], "log_every": 1}
        sx.train(
            peers.experiment_for(work)(),
            peers.array_loader(work),
            max_steps=190,
            steps_per_call=1,
            **settings,
        )
    gaps = np.diff(clock)
    lost = [(gaps[step - 2 : step + 18] - np.median(gaps)).sum() for step in range(40, 190, 40)]
    print(f"Saves of 500 MB block the loop for {np.round(blocked, 2)} s")
    print(f"With the writer's share of the cores, they cost {np.round(lost, 2)} s")


def long_history():
    work = workloads.main_sizes()[0]
    with tempfile.TemporaryDirectory() as folder:
        for done in (100_000, 1_000_000):
            marks = []
            settings = {"val": [(work.x[:256], work.y[:256])], "max_steps": done + 20}
            experiment, loader = peers.experiment_for(work)(), peers.array_loader(work)
            saved = {"run_dir": folder, "resume": True, **settings}
            sx.setup(experiment, loader, val_every=done, **saved).train(until=done)
            tick = sx.every(1, lambda run, marks=marks: marks.append(time.perf_counter()))
            saved["callbacks"] = [tick]
            sx.setup(experiment, loader, val_every=1, **saved).train(until=done + 10)
            sx.train(experiment, loader, val_every=done, checkpoint_every=1, **saved)
            validation, save = np.median(np.diff(marks[:10])), np.median(np.diff(marks[10:]))
            print(f"Step {done:,}: a validation takes {validation:.5f} s, a save {save:.3f} s")


def main():
    overhead()
    large_save()
    long_history()


if __name__ == "__main__":
    main()
