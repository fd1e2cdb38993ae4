"""Writes one_cycle.json: the rates of PyTorch's OneCycleLR. Needs torch."""

import itertools
import json
from pathlib import Path

import torch


def rates(total, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, total_steps=total, cycle_momentum=False, **arguments
    )
    applied = {}
    for t in range(1, total + 1):
        if total <= 20 or t % 97 in (0, 1) or abs(t - arguments["pct_start"] * total) < 2:
            applied[t] = scheduler.get_last_lr()[0]
        if t < total:
            optimizer.step()
            scheduler.step()
    return applied | {total: scheduler.get_last_lr()[0]}


def main():
    cases = []
    factors = [{}, {"div_factor": 3.0, "final_div_factor": 0.5}]
    grid = itertools.product([1, 2, 7, 20, 1000], [0.0, 0.3, 0.45, 0.9], ["cos", "linear"], factors)
    for total, pct_start, strategy, factor in grid:
        arguments = {"pct_start": pct_start, "anneal_strategy": strategy, **factor}
        cases.append({"total": total, "arguments": arguments, "rates": rates(total, arguments)})
    record = {"torch": torch.__version__, "cases": cases}
    Path(__file__).with_name("one_cycle.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
