"""The trainer with default settings against its peers. It redraws the chart in the docs."""

import importlib.util
from pathlib import Path

import jax

from substrax_eqx._core.text import table
from tests.benchmarks import peers, workloads
from tests.benchmarks.timing import race

CHART = Path(__file__).parents[2] / "docs" / "performance.png"
OURS = "substrax_eqx"
LIMITS = ("Bare scan", "Gradient alone")
# Steps per timing, for each workload: about half a second for fused loops, and for the others.
STEPS = [(38_400, 2_000), (768, 500), (1_500, 300), (24, 12)]


def fastest_keras(work, steps):
    tried = {n: (peers.keras_fused(n)(work, steps), steps) for n in (1, 8, 32, 128)}
    results = race(tried, rounds=2)
    best = min(results, key=lambda n: results[n].median)
    print(f"Keras is fastest with steps_per_execution={best}")
    return peers.keras_fused(best)


def compare(work, fused, unfused):
    entrants = {
        OURS: (peers.substrax, fused),
        "Equinox's examples": (peers.examples, unfused),
        "Expert's loop": (peers.expert, unfused),
    }
    if importlib.util.find_spec("flax"):
        entrants["Flax NNX"] = peers.flax_nnx, unfused
    if work.sizes and importlib.util.find_spec("keras"):
        entrants["Keras 3"] = fastest_keras(work, min(fused, 3_840)), fused
        entrants["Lightning"] = peers.lightning, unfused // 2
    entrants |= {LIMITS[0]: (peers.bare_scan, fused), LIMITS[1]: (peers.gradient_alone, fused)}
    results = race({name: (peer(work, n), n) for name, (peer, n) in entrants.items()}, rounds=5)
    rows = [
        [name, str(t), f"{t.median / results[OURS].median:.2f}x", f"{t.warm_up:.1f} s"]
        for name, t in results.items()
    ]
    print(table([work.name, "per step", "ratio", "compile"], rows), end="\n\n", flush=True)
    return results


def draw(all_results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(2, 2).flat, all_results.items(), strict=True):
        speeds = {name: 1 / t.median for name, t in results.items() if name != LIMITS[1]}
        colors = ["C0" if n == OURS else "0.85" if n in LIMITS else "0.6" for n in speeds]
        axes.bar_label(
            axes.barh([*speeds], [*speeds.values()], color=colors), fmt="{:,.0f}", padding=3
        )
        axes.set(title=title, xlabel="steps per second", xlim=(0, 1.22 * max(speeds.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=100, metadata={"Software": None})


def main():
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    sizes = zip(workloads.main_sizes(), STEPS, strict=True)
    draw({work.name: compare(work, *steps) for work, steps in sizes})
    for work, steps in zip(workloads.nearby_sizes(), STEPS, strict=True):
        compare(work, *steps)
    compare(workloads.cnn(32, 64), 24, 12)


if __name__ == "__main__":
    main()
