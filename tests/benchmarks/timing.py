"""Interleaved timing. The machine's speed drifts, so only times from one race are compared."""

import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from substrax_eqx._core.text import table


class Timing(NamedTuple):
    median: float  # Seconds per unit of work.
    spread: float  # Half the range, as a share of the median.
    warm_up: float  # Seconds that the first call took beyond a later one: tracing and compiling.

    def __str__(self):
        micros = self.median * 1e6
        return f"{micros:,.{0 if micros >= 100 else 1}f} µs ±{self.spread:.0%}"


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def in_new_process(benchmark, call):
    """The number that `call`, an expression in that benchmark's module, gives."""
    code = f"from tests.benchmarks.{benchmark} import *; print({call})"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def race(entrants, rounds=7):
    """From `{name: (function, units of work)}` to a `Timing` for each name."""
    first = {name: seconds(function) for name, (function, _) in entrants.items()}
    times = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, (function, _) in entrants.items():
            times[name].append(seconds(function))
    results = {}
    for name, (_, units) in entrants.items():
        median = statistics.median(times[name])
        spread = (max(times[name]) - min(times[name])) / 2 / median
        results[name] = Timing(median / units, spread, first[name] - median)
    return results


def show(title, results, against=None):
    """Each time, and its ratio to that of `against`: by default, the first."""
    base = results[against or next(iter(results))].median
    rows = [[name, str(t), f"{t.median / base:.2f}x"] for name, t in results.items()]
    print(table([title, "time", "ratio"], rows), end="\n\n", flush=True)
