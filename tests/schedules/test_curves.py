import json
from pathlib import Path

import numpy as np
import optax
import pytest

import substrax_eqx as sx
from tests.schedules.probes import Probe

CASES = json.loads((Path(__file__).parent / "reference" / "one_cycle.json").read_text())["cases"]


def test_one_cycle_equals_pytorch():
    assert len(CASES) == 80
    for case in CASES:
        curve = sx.one_cycle(case["total"], 1e-3, **case["arguments"])
        for t, rate in case["rates"].items():
            assert abs(curve(int(t)) - rate) <= 1e-18, (case["total"], case["arguments"], t)


def test_a_run_applies_pytorchs_rates_which_are_not_optaxs():
    defaults = {"pct_start": 0.3, "anneal_strategy": "cos"}
    (case,) = (c for c in CASES if (c["total"], c["arguments"]) == (20, defaults))
    expected = np.float32(list(case["rates"].values()))

    def applied(factory):
        schedules = {"learning_rate": lambda total: factory(total, 1e-3)}
        return sx.train(Probe(), max_steps=20, schedules=schedules).history["learning_rate"]

    np.testing.assert_array_equal(applied(sx.one_cycle), expected)
    assert abs(applied(optax.cosine_onecycle_schedule) - expected).max() > 1e-4


def test_a_warm_up_of_one_step_starts_at_the_peak():
    """PyTorch divides by zero here."""
    assert sx.one_cycle(10, 1e-3, pct_start=0.1)(1) == 1e-3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"total": 0}, "total to be positive"),
        ({"max_lr": float("nan")}, "max_lr to be positive"),
        ({"div_factor": -1}, "div_factor to be positive"),
        ({"total": 1e-3, "max_lr": 100}, "whole number of steps"),
        ({"pct_start": 30}, "pct_start between 0 and 1, not 30"),
        ({"anneal_strategy": "cosine"}, "'cos' or 'linear', not 'cosine'"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(sx.SetupError, match=words):
        sx.one_cycle(**{"total": 10, "max_lr": 1e-3} | arguments)


@pytest.mark.parametrize("t", [0, 11])
def test_a_step_outside_the_cycle_is_refused(t):
    with pytest.raises(sx.SetupError, match=f"from step 1 to 10, but was asked for {t}"):
        sx.one_cycle(10, 1e-3)(t)
