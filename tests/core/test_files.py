"""URLs are not paths, other people's files stay as they are, and outputs are whole or absent."""

import json
import os
import shutil
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import substrax_eqx as sx
from substrax_eqx._core.files import local_path, write_atomically
from tests.common import Regression, batches
from tests.store.helpers import plain, saved_steps

EXAMPLE = batches(1)[0]


def tree(folder):
    """Every name under `folder`, with a file's bytes or a link's target."""

    def content(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_file() and path.read_bytes()

    return {path: content(path) for path in folder.rglob("*")}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Downloading(os.PathLike):
    """Like the paths of some cloud libraries, which fetch the file to give it a local name."""

    def __str__(self):
        return "memory://me:S3C@bucket/run"

    def __fspath__(self):
        raise AssertionError("It was downloaded.")


@pytest.mark.parametrize("kind", [str, Path, os.path.abspath, lambda _: Downloading()])
def test_a_url_is_refused_wherever_a_path_is_needed(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = kind("memory://me:S3C@bucket/run")
    for use in (
        lambda: plain(run_dir=url),
        lambda: sx.load(Regression(), url),
        lambda: sx.sweep(Regression(), batches(), {"seed": [0]}, run_dir=url),
        lambda: plain().export(url, EXAMPLE),
        lambda: sx.loggers.JSONLines(url),
        lambda: sx.loggers.TensorBoard(url),
    ):
        with pytest.raises(sx.SetupError, match=r"local path, not the URL .*<hidden>@bucket"):
            use()
    with pytest.raises(SystemExit, match="run_dir must be a local path"):
        sx.cli(Regression, lambda _: batches(), ["--run-dir", str(url)])
    assert not tree(tmp_path)


@pytest.mark.parametrize("path", ["runs/12:30/a", "lr:0.1/a", "C:/runs", "a//b", "s3"])
def test_a_colon_does_not_make_a_url(path):
    assert local_path(path, "run_dir") == Path.cwd() / path


OTHER_TOOLS = [
    {"run.json": json.dumps({"run_id": uuid.UUID(int=1).hex, "format": 1})},
    {"run.json": "[]"},
    {"report.txt": "notes"},
    {"metrics.jsonl": '{"step": 1, "loss": 2}\n'},
    {"history/a.csv": "1"},
    {"frozen/manifest.json": '{"model.pb": [1, 2]}', "frozen/model.pb": "1"},
    {"checkpoints/100/checkpoint.json": '{"run_id": "a", "step": 100}'},
    {".lock": "1234"},
]


@pytest.mark.parametrize("files", OTHER_TOOLS, ids=lambda files: next(iter(files)))
def test_another_tools_folder_is_refused_and_left_as_it_was(files, tmp_path):
    waiting = plain(run_dir=tmp_path)
    (tmp_path / ".lock").unlink(missing_ok=True)
    write(tmp_path, files)
    before = tree(tmp_path)
    for start in (
        waiting.train,
        lambda: plain(run_dir=tmp_path),
        lambda: plain(run_dir=tmp_path, resume=True),
    ):
        with pytest.raises(sx.SetupError, match="is not a run's"):
            start()
        assert tree(tmp_path) == before


def test_a_broken_link_is_not_written_through(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(sx.SetupError, match="a link"):
        plain(run_dir=tmp_path)
    assert list(tree(tmp_path)) == [tmp_path / "metrics.jsonl"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    plain(run_dir=path, checkpoint_every=2).train(until=4)
    return path


@pytest.fixture
def run_dir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("name", ["run.json", "report.txt", "metrics.jsonl", "checkpoints/7/a.pt"])
def test_a_resume_does_not_replace_what_was_put_in_its_directory(run_dir, name):
    write(run_dir, {name: '{"epoch": 1}\n'})
    before = tree(run_dir)
    with pytest.raises(sx.SetupError, match="is not a run's"):
        plain(run_dir=run_dir, resume=True)
    assert tree(run_dir) == before


@pytest.mark.parametrize("name", ["checkpoints/2", "checkpoints/2/arrays", "checkpoints/4"])
def test_what_was_moved_and_linked_back_is_kept(run_dir, name):
    archive = (run_dir / name).rename(run_dir.parent / "archive")
    (run_dir / name).symlink_to(archive)
    before = tree(archive)
    assert plain(run_dir=run_dir, resume=True, keep=1).train().step == 8
    assert (run_dir / name).is_symlink() and tree(archive) == before
    assert saved_steps(run_dir) == [int(name.split("/")[1]), 8]


def test_a_file_in_the_way_of_a_checkpoint_is_kept_under_another_name(run_dir):
    write(run_dir, {"checkpoints/8": "mine"})
    plain(run_dir=run_dir, resume=True).train()
    assert (run_dir / "checkpoints/8.replaced-1").read_text() == "mine"
    assert sx.load(Regression(), run_dir).step == 8


@pytest.mark.parametrize("name", ["log.jsonl", "log.report.txt"])
def test_json_lines_leave_other_files_alone(tmp_path, name):
    write(tmp_path, {name: "mine"})
    before = tree(tmp_path)
    with pytest.warns(UserWarning, match=f"{name} .* Choose another path"):
        plain(loggers=[sx.loggers.JSONLines(tmp_path / "log.jsonl")]).train()
    assert tree(tmp_path) == before


def test_json_lines_write_two_files_and_touch_no_other(tmp_path):
    write(tmp_path, {"log.report.tmp": "mine"})
    plain(loggers=[sx.loggers.JSONLines(tmp_path / "log.jsonl")]).train()
    assert {p.name for p in tree(tmp_path)} == {"log.report.tmp", "log.jsonl", "log.report.txt"}
    assert (tmp_path / "log.report.tmp").read_text() == "mine"


def write_program(folder, name):
    def function(x):
        return x

    function.__name__ = name
    program = jax.export.export(jax.jit(function))(np.ones(1, np.float32)).serialize()
    (folder / "forward.stablehlo").write_bytes(program)


def write_weights(folder):
    save_file({"mine": np.ones(1)}, folder / "weights.safetensors")


def link_weights(folder):
    plain().export(folder / "earlier", EXAMPLE)
    (folder / "weights.safetensors").symlink_to(folder / "earlier/weights.safetensors")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda folder: write(folder, {"forward.stablehlo": "module {}"}),
        lambda folder: write(folder, {"weights.safetensors": "mine"}),
        lambda folder: write_program(folder, "forward"),
        write_weights,
        lambda folder: (plain().export(folder, EXAMPLE), write_weights(folder)),
        link_weights,
    ],
)
def test_export_leaves_other_files_alone(tmp_path, prepare):
    prepare(tmp_path)
    before = tree(tmp_path)
    with pytest.raises(sx.SetupError, match="not a file of an earlier export"):
        plain().export(tmp_path, EXAMPLE)
    assert tree(tmp_path) == before


def test_export_replaces_an_earlier_one(tmp_path):
    write_program(tmp_path, "hooks")  # With these weights, what version 0.1 wrote.
    write_weights(tmp_path)
    for seed in (0, 1):
        run = plain(seed=seed)
        run.export(tmp_path, EXAMPLE)
        stored = load_file(tmp_path / "weights.safetensors")["layers.0.weight"]
        np.testing.assert_array_equal(stored, run.model.layers[0].weight)
    assert len(tree(tmp_path)) == 2


def test_an_export_that_fills_the_disk_keeps_the_earlier_pair(tmp_path):
    resource = pytest.importorskip("resource")
    plain().export(tmp_path, EXAMPLE)
    before = tree(tmp_path)
    run = plain(seed=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room_for_the_weights_alone = len(before[tmp_path / "weights.safetensors"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_for_the_weights_alone, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            run.export(tmp_path, EXAMPLE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tree(tmp_path) == before


def test_a_failed_rename_takes_back_those_before_it(tmp_path):
    write(tmp_path, {"old": "before", "folder/file": ""})
    before = tree(tmp_path)
    with pytest.raises(OSError):
        write_atomically({tmp_path / name: "after" for name in ("old", "new", "folder")})
    assert tree(tmp_path) == before
