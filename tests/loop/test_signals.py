import concurrent.futures
import os
import signal
import time
import warnings

import pytest

import substrax_eqx as sx
from substrax_eqx._compile.program import DONATED_BYTES, Program
from substrax_eqx._data.batches import BlockWriter
from substrax_eqx._store import sealed
from tests.common import Regression, assert_same_run, batches
from tests.store.helpers import plain, saved_steps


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


class Stalling:
    """A loader, or a callback, that hangs once after sending this process some signals."""

    def __init__(self, *numbers):
        self.numbers, self.is_armed, self.steps = numbers, False, []

    def stall(self):
        if self.is_armed:
            self.is_armed = False
            for number in self.numbers:
                signal.raise_signal(number)
            time.sleep(60)
            raise AssertionError("Nothing woke it.")

    def __iter__(self):
        for i, batch in enumerate(batches()):
            if i == 5:
                self.stall()
            yield batch

    def __call__(self, run):
        self.stall()
        self.steps.append(run.step)


def stalling_run(where, stalling, **settings):
    loader = stalling if where == "loader" else batches()
    if where == "val":
        settings |= {"val": stalling, "val_every": 4}
    if where == "callback":
        settings |= {"callbacks": [sx.every(4, stalling)]}
    return sx.setup(Regression(), loader, max_steps=8, **settings)


@pytest.mark.parametrize("where", ["loader", "val", "callback"])
def test_two_ctrl_cs_abandon_stalled_work_which_is_done_later(where):
    stalling = Stalling(signal.SIGINT, signal.SIGINT)
    start = stalling_run(where, stalling)
    stalling.is_armed = True
    with pytest.raises(sx.Interrupted) as caught:
        start.train()
    assert caught.value.run.step in (4, 5)
    run = caught.value.run.train()
    assert stalling.steps == [4, 8] * (where == "callback")
    assert_same_run(run, start.train())


def test_one_sigterm_abandons_a_stalled_loader_and_saves(tmp_path):
    stalling = Stalling(signal.SIGTERM)
    start = stalling_run("loader", stalling, run_dir=tmp_path)
    stalling.is_armed = True
    with pytest.raises(SystemExit) as caught:
        start.train()
    assert (caught.value.code, caught.value.run.step, saved_steps(tmp_path)) == (143, 5, [5])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_during_the_save_after_an_error(tmp_path, monkeypatch, caplog):
    seal = sealed.seal
    monkeypatch.setattr(
        sealed, "seal", lambda folder: (os.kill(os.getpid(), signal.SIGTERM), seal(folder))
    )
    with pytest.raises(SystemExit) as caught:
        plain(run_dir=tmp_path, callbacks=[sx.every(3, lambda run: 1 / 0)]).train()
    assert (caught.value.code, saved_steps(tmp_path)) == (143, [3])
    assert "ZeroDivisionError" in caplog.text


def time_out(number, frame):
    raise TimeoutError("alarm")


@pytest.fixture
def user_signal():
    """A signal whose handler a test may change."""
    previous = signal.getsignal(signal.SIGUSR1)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_handler_that_raises_just_after_the_state_was_donated(user_signal, monkeypatch, is_late):
    """Its exception would take the call's result with it. The loader cannot go back."""
    call, calls = Program.__call__, []

    def call_and_signal(program, *arguments):
        result = call(program, *arguments)
        calls.append(program.donates)
        if len(calls) == 3:
            signal.raise_signal(user_signal)
        return result

    def install(run=None):
        signal.signal(user_signal, time_out)

    def setup(loader, **settings):
        fixed = {"max_steps": 8, "steps_per_call": 1, "schedules": {"learning_rate": 1e-4}}
        return sx.setup(Regression(width=DONATED_BYTES // 16), loader, **fixed, **settings)

    if not is_late:
        install()
    start = setup(iter(batches()), callbacks=[sx.every(2, install)] * is_late)
    monkeypatch.setattr(Program, "__call__", call_and_signal)
    with pytest.raises(TimeoutError) as caught:
        start.train()
    assert all(calls) and caught.value.run.step == 3
    assert signal.getsignal(user_signal) is time_out
    assert_same_run(caught.value.run.train(), setup(batches()).train())


def test_a_handler_that_raises_while_a_batch_is_copied(user_signal, monkeypatch):
    add, added = BlockWriter.add, []

    def signal_and_add(writer, *batch):
        added.append(batch)
        if len(added) == 3:
            signal.raise_signal(user_signal)
        add(writer, *batch)

    signal.signal(user_signal, time_out)
    start = sx.setup(Regression(), iter(batches()), max_steps=8)
    monkeypatch.setattr(BlockWriter, "add", signal_and_add)
    with pytest.raises(TimeoutError) as caught:
        start.train()
    assert_same_run(caught.value.run.train(), plain().train())


def test_a_callback_can_catch_what_its_own_handler_raises(user_signal):
    def wait(run):
        with pytest.raises(TimeoutError):
            signal.raise_signal(user_signal)

    signal.signal(user_signal, time_out)
    assert plain(callbacks=[sx.every(4, wait)]).train().step == 8


def test_a_handler_that_was_kept_during_training_acts_as_the_programs_own(user_signal):
    kept = []
    signal.signal(user_signal, time_out)
    plain(callbacks=[sx.every(8, lambda run: kept.append(signal.getsignal(user_signal)))]).train()
    with pytest.raises(TimeoutError):
        kept[0](user_signal, None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_sigterm_ends_a_child_that_was_forked_during_training(tmp_path):
    statuses = []

    def fork(run):
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            time.sleep(10)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    plain(run_dir=tmp_path, callbacks=[sx.every(8, fork)]).train()
    assert statuses == [-signal.SIGTERM]


class Outcomes(list):
    def start(self, info):
        pass

    def log(self, step, metrics):
        self.append(step)

    def mark(self, outcome):
        self.append(outcome)

    def close(self):
        self.append("close")


@pytest.mark.parametrize(
    ("act", "outcome"),
    [
        (lambda run: sx.STOP, "finished"),
        (lambda run: signal.raise_signal(signal.SIGINT), "interrupted"),
        (lambda run: 1 / 0, "failed"),
    ],
)
def test_loggers_get_the_last_step_once_and_the_outcome(act, outcome):
    logger = Outcomes()
    try:
        run = plain(loggers=[logger], callbacks=[sx.every(5, act)]).train()
    except (sx.Interrupted, ZeroDivisionError) as error:
        run = error.run
    run.train(5).train()
    assert logger == [5, outcome, "close", "finished", "close", 8, "finished", "close"]
    assert logger == [5, outcome, "close", "finished", "close", 8, "finished", "close"]


def test_a_resume_calls_the_callback_that_was_abandoned(tmp_path):
    stalling = Stalling(signal.SIGINT, signal.SIGINT)
    stalling.is_armed = True
    with pytest.raises(sx.Interrupted):
        stalling_run("callback", stalling, run_dir=tmp_path).train()
    stalling_run("callback", stalling, run_dir=tmp_path, resume=True).train()
    assert stalling.steps == [4, 8]
