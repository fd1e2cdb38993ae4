"""Each logger on its real client, read back from the files that the client wrote."""

import collections
import json
import math
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, batches, squared_error
from tests.store.helpers import plain, read_lines, without_speeds

NAME = "précision/top 1"
NOTE = "<b>*é*</b> `x` ${HOME}"


class Named(Regression):
    note: str = NOTE

    def loss(self, model, batch):
        error = squared_error(model, batch)
        return sx.Loss(error, terms={"mean square": error})

    def metrics(self, model, batch):
        return {NAME: batch["y"] > 0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    return tmp_path / "été [1]"


def train_with_a_setback(folder, make_logger):
    """Two `train` calls, the second of which loses its checkpoint, then a longer resume."""
    settings = {"run_dir": folder / "run", "val": batches(1), "val_every": 3, "log_every": 2}
    first = plain(Named(), loggers=[make_logger()], **settings).train(until=3)
    shutil.copytree(folder / "run/checkpoints", folder / "kept")
    first.train(until=6)
    shutil.rmtree(folder / "run/checkpoints")
    (folder / "kept").rename(folder / "run/checkpoints")
    run = plain(Named(), loggers=[make_logger()], resume=True, max_steps=10, **settings)
    assert run.step == 3
    return run.train()


def expected(run, last_steps=()):
    return {
        name: [
            (step, pytest.approx(value, rel=1e-7))
            for step, value in zip(run.history.steps(name), values.tolist(), strict=True)
            if name.startswith("val/") or step % 2 == 0 or step in last_steps
        ]
        for name, values in run.history.items()
    }


def by_name(rows, step="step"):
    series = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name != step and not name.startswith("_"):
                series[name].append((row[step], value))
    return without_speeds(series)


def test_json_lines(folder):
    run = train_with_a_setback(folder, lambda: sx.loggers.JSONLines(folder / "log.jsonl"))
    assert f"val/{NAME}" in run.history
    for path in (folder / "log.jsonl", folder / "run/metrics.jsonl"):
        assert by_name(read_lines(path)) == expected(run, [3])
    report = (folder / "log.report.txt").read_text("utf-8")
    assert sx.binding_report(run) in report
    assert '"max_steps": 10' in report


def read_events(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


@pytest.mark.filterwarnings("ignore:html5lib's sanitizer:DeprecationWarning")
def test_tensorboard(folder):
    run = train_with_a_setback(folder, sx.loggers.TensorBoard)
    series = read_events(folder / "run/tensorboard")
    report, settings = (series.pop(f"{n}/text_summary")[-1][1] for n in ("report", "settings"))
    assert without_speeds(series) == expected(run, [3])
    assert json.loads(settings)["note"] == NOTE
    from tensorboard.plugin_util import markdown_to_safe_html

    for text in (report, settings):
        shown = markdown_to_safe_html(text)
        assert shown.startswith("<pre><code>")
        assert "&lt;b&gt;*é*&lt;/b&gt; `x`" in shown
    assert report.decode().split() == sx.binding_report(run).split()


def test_tensorboard_reads_on_past_a_torn_record(folder):
    run = plain(loggers=[sx.loggers.TensorBoard(folder)], log_every=2).train(until=4)
    run.train(until=6)
    torn = max(folder.iterdir())
    os.truncate(torn, torn.stat().st_size - 5)
    final = run.train()
    assert read_events(folder)["loss"] == expected(final)["loss"]


def test_tensorboard_keeps_two_runs_apart(folder):
    logger = sx.loggers.TensorBoard(folder)
    runs = [plain(loggers=[logger], log_every=2, seed=s).train(until=4).train() for s in (0, 1)]
    (inner,) = filter(Path.is_dir, folder.iterdir())
    for path, run in zip((folder, inner), runs, strict=True):
        assert read_events(path)["loss"] == expected(run)["loss"]


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, which hold pieces with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def end_badly(error, logger):
    def fail(run):
        raise error

    with pytest.raises(error):
        plain(loggers=[logger], callbacks=[sx.every(2, fail)]).train()


def test_wandb(folder):
    wandb = pytest.importorskip("wandb")
    options = {
        "mode": "offline",
        "config": {"mine": 1},
        "settings": {"console": "off", "x_disable_stats": True, "x_disable_meta": True},
    }
    try:
        run = train_with_a_setback(folder, lambda: sx.loggers.WandB("tests", **options))
        assert wandb.run is None
        plain(loggers=[sx.loggers.WandB(mode="disabled")], log_every=1).train()
        for error in (RuntimeError, KeyboardInterrupt):
            end_badly(error, sx.loggers.WandB(dir=folder / error.__name__, **options))
    finally:
        wandb.teardown()

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    files = sorted(folder.glob("run/wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    rows = [values(r.history.item) for r in records if r.HasField("history")]
    assert by_name(sorted(rows, key=lambda row: row["_step"]), "_step") == expected(run, [3])
    assert len({r.run.run_id for r in records if r.HasField("run")}) == 1
    configs = [values(r.config.update) for r in records if r.HasField("config")]
    assert any((c.get("note"), c.get("max_steps")) == (NOTE, 10) for c in configs)
    assert {"mine": 1} in configs
    reports = [(path.parent / "files/report.txt").read_text("utf-8") for path in files]
    assert sx.binding_report(run) + "\n" in reports

    def exit_codes(name):
        files = folder.glob(f"{name}/wandb/offline-run-*/*.wandb")
        return {r.exit.exit_code for f in files for r in wandb_records(f) if r.HasField("exit")}

    assert list(map(exit_codes, ["run", "RuntimeError", "KeyboardInterrupt"])) == [{0}, {1}, {255}]


@pytest.fixture(params=["sqlite", "file"])
def mlflow_uri(request, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return f"sqlite:///{folder}/mlflow.db" if request.param == "sqlite" else str(folder / "mlruns")


def test_mlflow(folder, mlflow_uri):
    mlflow = pytest.importorskip("mlflow")
    run = train_with_a_setback(folder, lambda: sx.loggers.MLflow("é x/1", tracking_uri=mlflow_uri))
    client = mlflow.MlflowClient(mlflow_uri)
    (found,) = client.search_runs([client.get_experiment_by_name("é x/1").experiment_id])
    run_id, separator = found.info.run_id, "/" if mlflow_uri.startswith("sqlite") else "."
    series = {
        key: sorted((m.step, m.value) for m in client.get_metric_history(run_id, key))
        for key in without_speeds(found.data.metrics)
    }
    assert series == {name.replace("/", separator): v for name, v in expected(run, [3]).items()}
    assert (found.data.params["note"], found.data.params["max_steps after step 3"]) == (NOTE, "10")
    assert (found.info.status, mlflow.active_run()) == ("FINISHED", None)
    report = Path(client.download_artifacts(run_id, "report.txt", str(folder)))
    assert report.read_text("utf-8") == sx.binding_report(run) + "\n"

    logger = sx.loggers.MLflow(tracking_uri=mlflow_uri)
    logger.start(sx.loggers.RunInfo(0, "", {}, None, "other"))
    logger.log(1, {"top@1": 1, "top#1": 2, "../a//": math.nan})
    logger.close()
    odd = {"top_1": 1, "top_1_": 2, "_/a/_/_".replace("/", separator): math.nan}
    np.testing.assert_equal(client.get_run(logger.run_id).data.metrics, odd)

    for error, status in ((RuntimeError, "FAILED"), (KeyboardInterrupt, "KILLED")):
        end_badly(error, logger)
        assert client.get_run(logger.run_id).info.status == status
