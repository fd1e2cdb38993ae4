"""The key `ema`, which gives the moving average a decay for each step."""

import numpy as np
import pytest

import substrax_eqx as sx
from tests.schedules.probes import STEPS, Probe, T


@pytest.mark.parametrize("setting", [None, 0.5])
def test_the_average_is_a_weighted_mean_under_a_varying_decay(setting):
    # So near 1, an average without the correction would be mostly the initial weights.
    decays = 1 - 0.01 * T
    schedules = {"ema": lambda total: lambda t: decays[t - 1]}
    run = sx.train(Probe(), schedules=schedules, ema=setting, steps_per_call=3)

    # A step enters with 1 less its own decay, and every later step's decay then shrinks it.
    shares = [(1 - decays[i]) * decays[i + 1 :].prod() for i in range(STEPS)]
    weights_after_each_step = 1 - 0.1 * T
    expected = np.average(weights_after_each_step, weights=shares)
    np.testing.assert_allclose(run.ema_model["head"], expected, rtol=1e-6)
    np.testing.assert_allclose(run.history["ema"], decays, rtol=1e-6)
