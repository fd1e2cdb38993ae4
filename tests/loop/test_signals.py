import concurrent.futures
import signal
import time

import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run, batches


@pytest.fixture(autouse=True)
def default_handler():
    """A process started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def pressing(step, times=1):
    """A constant schedule that sends this process a real SIGINT, once, when asked for `step`."""
    presses = [signal.SIGINT] * times

    def schedule(t):
        while t == step and presses:
            signal.raise_signal(presses.pop())
        return 1.0

    return {"scale": lambda total: schedule}


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_leaves_a_run_that_trains_on_exactly(times):
    settings = {"max_steps": 40, "steps_per_call": 4}
    with pytest.raises(sx.Interrupted, match="Stopped at step") as caught:
        sx.train(Regression(), batches(), schedules=pressing(14, times), **settings)
    run = caught.value.run
    assert isinstance(caught.value, KeyboardInterrupt) and run.stop_reason == "interrupted"
    assert 12 <= run.step <= 16
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    whole = sx.train(Regression(), batches(), schedules=pressing(0), **settings)
    assert_same_run(run.train(), whole)


def test_ctrl_c_saves(tmp_path):
    settings = {"max_steps": 40, "steps_per_call": 4, "run_dir": tmp_path}
    with pytest.raises(sx.Interrupted) as caught:
        sx.train(Regression(), batches(), schedules=pressing(14), **settings)
    resumed = sx.setup(Regression(), batches(), schedules=pressing(0), resume=True, **settings)
    assert_same_run(resumed, caught.value.run)


def test_ctrl_c_in_the_last_call_is_not_swallowed():
    callback = sx.every(8, lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(sx.Interrupted) as caught:
        sx.train(Regression(), batches(), callbacks=[callback])
    assert caught.value.run.step == 8


def test_ctrl_c_loses_no_batch_of_a_one_shot_iterator():
    def stream():
        for i, batch in enumerate(batches()):
            if i == 4:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with pytest.raises(sx.Interrupted) as caught:
        sx.train(Regression(), stream(), max_steps=8)
    assert_same_run(caught.value.run.train(), sx.train(Regression(), batches()))


def test_ctrl_c_does_not_wait_for_a_long_validation():
    class Slow:
        served, is_armed = 0, False

        def __iter__(self):
            for batch in batches(100):
                if self.is_armed:
                    if not self.served:
                        signal.raise_signal(signal.SIGINT)
                    self.served += 1
                    time.sleep(0.05)
                yield batch

    val = Slow()
    start = sx.setup(Regression(), batches(), val=val, val_every=4)
    val.is_armed = True
    with pytest.raises(sx.Interrupted) as caught:
        start.train()
    assert caught.value.run.step == 4 and val.served < 100
    val.is_armed = False
    assert_same_run(caught.value.run.train(), start.train())


def test_a_handler_of_the_program_is_left_in_charge():
    seen = []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    assert sx.train(Regression(), batches(), schedules=pressing(3)).step == 8
    assert seen == [signal.SIGINT]


def test_training_outside_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(sx.train, Regression(), batches()).result().step == 8
