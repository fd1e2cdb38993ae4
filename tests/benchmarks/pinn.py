"""The PINN example against Adam alone, given the same time. Compiling is left out of both."""

import itertools
import statistics
import time

import substrax_eqx as sx
from substrax_eqx._core.text import table
from substrax_eqx.examples.pinn import Helmholtz, data
from substrax_eqx.optim import OptimizerConfig

PEAKS = (1e-2, 2e-2, 5e-2)
BETAS = ((0.9, 0.999), (0.99, 0.99))  # The default, and the heavy momentum that suits PINNs.


def measured(**settings):
    """The median relative L2 error over three seeds, and the median seconds of training."""

    def once(seed):
        start = sx.setup(Helmholtz(), progress=False, seed=seed, **settings)
        start.train(until=1)
        started = time.perf_counter()
        run = start.train()
        seconds = time.perf_counter() - started
        return run.evaluate(data(Helmholtz())[1])["relative_error"], seconds

    return [statistics.median(column) for column in zip(*map(once, range(3)), strict=True)]


def adam(steps, peak, betas):
    def rate(total):
        return sx.one_cycle(total, peak, pct_start=0.05)

    return {
        "max_steps": steps,
        "optimizer": OptimizerConfig(learning_rate=peak, b1=betas[0], b2=betas[1]),
        "schedules": Helmholtz().schedules() | {"learning_rate": rate},
    }


def main():
    error, seconds = measured()
    steps = round(seconds * 2000 / measured(**adam(2000, PEAKS[0], BETAS[0]))[1])
    results = {"Adam, then L-BFGS": (error, seconds)}
    for betas, peak in itertools.product(BETAS, PEAKS):
        results[f"Adam, betas {betas}, peak {peak:g}"] = measured(**adam(steps, peak, betas))
    rows = [
        [name, f"{e:.1e}", f"{s:.1f} s", f"{e / error:.1f}x"] for name, (e, s) in results.items()
    ]
    header = [f"PINN ({steps:,} steps of Adam alone)", "error", "time", "ratio"]
    print(table(header, rows), end="\n\n")


if __name__ == "__main__":
    main()
