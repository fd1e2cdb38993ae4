import datetime
import time

import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run, batches


@pytest.mark.parametrize("limit", [1e-6, datetime.timedelta(microseconds=1)])
def test_a_run_out_of_time_takes_a_step_saves_and_goes_on_exactly(limit, tmp_path):
    settings = {"run_dir": tmp_path, "resume": True, "val": batches(1)}
    first = sx.train(Regression(), batches(), time_limit=limit, **settings)
    assert (first.step, first.stop_reason) == (1, "time_limit")
    assert first.train().step == 2  # The limit is for each call.
    resumed = sx.train(Regression(), batches(), time_limit=3600, **settings)
    assert resumed.stop_reason == "horizon"
    assert_same_run(resumed, sx.train(Regression(), batches(), val=batches(1)))


def test_it_stops_a_run_that_would_take_hours():
    def slow():
        while True:
            time.sleep(0.01)
            yield batches(1)[0]

    run = sx.setup(Regression(), slow(), max_steps=10**6, time_limit=0.5).train()
    assert run.stop_reason == "time_limit" and run.step >= 1


def test_a_field_of_that_name_is_not_captured():
    class Episodes(Regression):
        time_limit: float = 1e-9

    assert sx.train(Episodes(), batches()).stop_reason == "horizon"
    with pytest.raises(sx.SetupError, match="time_limit must be"):
        sx.setup(Regression(), batches(), time_limit=0)
