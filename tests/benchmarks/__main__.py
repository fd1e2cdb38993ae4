"""`python -m tests.benchmarks [name ...]` runs the benchmarks named, or all of them."""

import importlib
import sys

ALL = (
    "compare",
    "interfaces",
    "startup",
    "adapter",
    "durability",
    "pinn",
    "replay",
    "steering",
    "continuing",
)

for name in sys.argv[1:] or ALL:
    print(f"# {name}\n", flush=True)
    importlib.import_module(f"tests.benchmarks.{name}").main()
