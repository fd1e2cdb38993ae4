import math
import subprocess
import sys

import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run, batches
from tests.store.helpers import plain, read_lines, without_speeds


class Recorder:
    def __init__(self, fails=None):
        self.calls, self.rows, self.fails = [], {}, fails

    def note(self, method):
        self.calls.append(method)
        if method == self.fails:
            raise ConnectionError("down")

    def start(self, info):
        self.info = info
        self.note("start")

    def log(self, step, metrics):
        assert step > max(self.rows, default=0)
        self.rows[step] = without_speeds(metrics)
        self.note("log")

    def flush(self):
        self.note("flush")

    def close(self):
        self.note("close")


def test_a_logger_gets_every_nth_step_each_validation_and_the_last_step():
    logger = Recorder()
    start = plain(Regression(scale=2.0), val=batches(1), val_every=4, log_every=3, loggers=[logger])
    assert not logger.calls
    run = start.train(until=3).train()
    history = run.history

    def of_step(step):
        return {name: history[name][step - 1] for name in ("loss", "grad_norm", "learning_rate")}

    assert logger.rows == {
        3: of_step(3),
        4: {"val/loss": history["val/loss"][0]},
        6: of_step(6),
        8: of_step(8) | {"val/loss": history["val/loss"][1]},
    }
    assert logger.calls[:5] == ["start", "log", "flush", "close", "start"]
    assert (logger.info.step, logger.info.report) == (3, sx.binding_report(run))
    assert (logger.info.settings["scale"], logger.info.settings["log_every"]) == (2, 3)


@pytest.mark.parametrize("method", ["start", "log", "flush", "close"])
def test_a_logger_that_fails_warns_once_and_harms_nothing(method):
    sound = Recorder()
    with pytest.warns(UserWarning, match=f"Recorder.{method} failed.*down") as caught:
        run = plain(loggers=[Recorder(method), sound], log_every=1).train()
    assert (len(caught), list(sound.rows)) == (1, [*range(1, 9)])
    assert_same_run(run, plain().train())


def test_no_client_is_imported_until_it_is_needed():
    names = {"orbax", "tensorboardX", "wandb", "mlflow"}
    code = f"import sys, substrax_eqx; sys.exit(str({names} & set(sys.modules) or '') or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "module"), [("TensorBoard", "tensorboardX"), ("WandB", "wandb"), ("MLflow", "mlflow")]
)
def test_a_missing_client_names_its_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"substrax-eqx\[{name.lower()}\]"):
        getattr(sx.loggers, name)()


def started(path, step):
    logger = sx.loggers.JSONLines(path)
    logger.start(sx.loggers.RunInfo(step, "report", {}, None, "id"))
    return logger


def test_json_lines_are_strict(tmp_path):
    logger = started(tmp_path / "log.jsonl", 0)
    logger.log(1, {"a": math.nan, "b": math.inf, "c": -math.inf, 'é "\n': 0.1})
    logger.close()
    expected = {"step": 1, "a": "NaN", "b": "Infinity", "c": "-Infinity", 'é "\n': 0.1}
    assert read_lines(tmp_path / "log.jsonl") == [expected]


@pytest.mark.parametrize("step", [0, 7, 4999, 6000])
def test_json_lines_drop_later_steps_and_a_torn_line(tmp_path, step):
    path = tmp_path / "log.jsonl"
    logger = started(path, 0)
    for t in range(1, 5001):
        logger.log(t, {"loss": 1 / t})
    logger.close()
    path.write_bytes(path.read_bytes() + b'{"step": 5')
    started(path, step).close()
    assert [row["step"] for row in read_lines(path)] == [*range(1, min(step, 5000) + 1)]


def test_json_lines_leave_another_runs_log_alone(tmp_path):
    logger = sx.loggers.JSONLines(tmp_path / "log.jsonl")
    plain(loggers=[logger], log_every=8).train()
    with pytest.warns(UserWarning, match="holds another run's log"):
        plain(loggers=[logger], log_every=1).train()
    assert len(read_lines(logger.path)) == 1
