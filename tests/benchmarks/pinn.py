"""The PINN example against Adam alone, given the same time. Compiling is left out of both."""

import itertools
import statistics
import time

import substrax_eqx as sx
from substrax_eqx._plan.report import table
from substrax_eqx.examples.pinn import Helmholtz, data
from substrax_eqx.optim import OptimizerConfig

PEAKS = (1e-2, 2e-2, 5e-2)
BETAS = ((0.9, 0.999), (0.99, 0.99))  # The default, and the heavy momentum that suits PINNs.


def measured(clock, **settings):
    """The relative L2 error, and the seconds of training."""
    experiment = Helmholtz()
    start = sx.setup(experiment, progress=False, **settings)
    start.train(until=1)
    started = clock()
    run = start.train()
    seconds = clock() - started
    return run.evaluate(data(experiment)[1])["relative_error"], seconds


def adam(steps, peak, betas):
    def rate(total):
        return sx.one_cycle(total, peak, pct_start=0.05)

    return {
        "max_steps": steps,
        "optimizer": OptimizerConfig(learning_rate=peak, b1=betas[0], b2=betas[1]),
        "schedules": Helmholtz().schedules() | {"learning_rate": rate},
    }


def main(clock=time.perf_counter, seeds=(0, 1, 2)):
    errors, times = zip(*(measured(clock, seed=seed) for seed in seeds), strict=True)
    error, seconds = statistics.median(errors), statistics.median(times)
    steps = round(seconds * 4000 / measured(clock, **adam(4000, PEAKS[0], BETAS[0]))[1])

    grid = list(itertools.product(PEAKS, BETAS))
    trials = {choice: measured(clock, seed=seeds[0], **adam(steps, *choice)) for choice in grid}
    best = min(grid, key=trials.__getitem__)
    again = [measured(clock, seed=seed, **adam(steps, *best)) for seed in seeds[1:]]
    rival = [statistics.median(column) for column in zip(trials[best], *again, strict=True)]

    results = {
        f"Adam, then L-BFGS: median of {len(seeds)} seeds": (error, seconds),
        **{f"Adam, peak {peak:g}, betas {betas}": x for (peak, betas), x in trials.items()},
        f"The best Adam: median of {len(seeds)} seeds": rival,
    }
    rows = [
        [name, f"{e:.1e}", f"{s:.1f} s", f"{e / error:.1f}x"] for name, (e, s) in results.items()
    ]
    print(
        table([f"PINN ({steps:,} steps of Adam alone)", "error", "time", "ratio"], rows), end="\n\n"
    )


if __name__ == "__main__":
    main()
