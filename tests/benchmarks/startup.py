"""What comes before the steady state, and how time and memory grow with the job."""

import compileall
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

import substrax_eqx as sx
from substrax_eqx import optim
from tests.benchmarks import peers, workloads
from tests.benchmarks.timing import in_new_process, race, seconds, show


def peak_mib():
    """From Linux. `getrusage` would report the peak of the parent process."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_step(peer, index, cache=None):
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    work = workloads.main_sizes()[index]
    return seconds(lambda: getattr(peers, peer)(work, 1)())


def peak_memory(peer):
    """In MiB, on 100M parameters."""
    work = workloads.mlp((4096,) * 7, batch_size=16, batches=4)
    if peer == "expert":
        step, leaves, initial = peers.flat_step(work, 4)
        step, carry = jax.jit(step, donate_argnums=0), initial(leaves)
        for batch in peers.batches(work, 4):
            carry, _ = step(carry, batch)
        jax.block_until_ready(carry)
    else:
        sx.train(freezing(work, 0)(), peers.array_loader(work), max_steps=4)
    return peak_mib()


def freezing(work, layers):
    class Frozen(peers.experiment_for(work)):
        def param_groups(self):
            where = optim.Where(lambda model: model.layers[:layers])
            return {"frozen": optim.ParamGroup(where, ratio=0)} if layers else {}

    return Frozen


def deep():
    return workloads.mlp((1024,) * 21, batch_size=32, batches=4)


def frozen_memory(layers):
    """In MiB above the imports and the data."""
    work = deep()
    before = peak_mib()
    sx.train(freezing(work, layers)(), peers.array_loader(work), max_steps=4)
    return peak_mib() - before


def import_cost():
    compileall.compile_dir(Path(sx.__file__).parent, quiet=1)  # As an installer does.
    code = (
        "import time, jax, equinox, optax; started = time.perf_counter(); import substrax_eqx; "
        "print(time.perf_counter() - started)"
    )
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(5))
    print(f"Import, after jax, equinox and optax: {statistics.median(map(float, runs)):.3f} s")


def first_steps():
    for index, work in enumerate(workloads.main_sizes()):
        calls = [f"first_step({peer!r}, {index})" for peer in ("substrax", "examples")]
        times = [[in_new_process("startup", call) for call in calls] for _ in range(5)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        print(f"First step, {work.name}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f}x")
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            in_new_process("startup", f"first_step('substrax', 3, {cache!r})") for _ in range(2)
        )
    print(f"The same with JAX's persistent cache: {cold:.2f} s, then {warm:.2f} s")


def second_train():
    work = workloads.main_sizes()[0]
    experiment, loader = peers.experiment_for(work)(), peers.array_loader(work)
    times = [
        seconds(lambda seed=seed: sx.train(experiment, loader, seed=seed, max_steps=10 + seed))
        for seed in range(8)
    ]
    print(f"A later train, with a new seed and horizon: {statistics.median(times[1:]):.2f} s\n")


def growth():
    def whole(work, steps):
        return lambda: sx.train(
            peers.experiment_for(work)(), peers.array_loader(work), max_steps=steps
        )

    def set_up(depth):
        work = workloads.mlp((8,) * (depth + 1), 8)
        return lambda: sx.setup(peers.experiment_for(work)(), peers.array_loader(work)), 2 * depth

    small, more = (workloads.mlp((8, 32, 32, 32, 1), 32, batches) for batches in (12_800, 128_000))
    entrants = {
        "50,000 steps on 0.4M rows": (whole(small, 50_000), 50_000),
        "500,000 steps": (whole(small, 500_000), 500_000),
        "500,000 steps on 4M rows": (whole(more, 500_000), 500_000),
    }
    show("train, per step", race(entrants, rounds=2))
    show("setup, per leaf", race({"100 leaves": set_up(50), "1,000 leaves": set_up(500)}, rounds=2))


def frozen():
    work = deep()
    entrants = {
        name: (sx.setup(freezing(work, layers)(), peers.array_loader(work), max_steps=20).train, 20)
        for name, layers in (("all trained", 0), ("95% frozen", 19))
    }
    show("21M parameters", race(entrants, rounds=3))
    whole, part = (in_new_process("startup", f"frozen_memory({layers})") for layers in (0, 19))
    print(f"Peak memory: {whole:,.0f} MiB with all trained, {part:,.0f} MiB with 95% frozen")


def memory():
    ours, theirs = (
        in_new_process("startup", f"peak_memory({peer!r})") for peer in ("substrax", "expert")
    )
    print(
        f"Peak memory, 100M parameters: {ours:,.0f} MiB against {theirs:,.0f}, {ours / theirs:.2f}x"
    )


def main():
    import_cost()
    first_steps()
    second_train()
    growth()
    frozen()
    memory()


if __name__ == "__main__":
    main()
