"""Faults that need a process of their own."""

import importlib.util
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run
from tests.store import scenarios
from tests.store.helpers import plain, read_lines, saved_steps

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
forks = pytest.importorskip("tests.store.forks")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = forks.Server(tmp_path_factory.mktemp("compilation-cache"))
    yield server
    server.close()


def assert_finishes_as(whole, whole_dir, result, run_dir):
    assert result["exit"] == 0, result
    assert result["fingerprint"] == whole["fingerprint"]
    assert read_lines(run_dir / "metrics.jsonl") == read_lines(whole_dir / "metrics.jsonl")
    assert not list(run_dir.rglob(".substrax-*")) + list(run_dir.rglob("*damaged*"))


def test_a_run_killed_in_a_save_between_saves_and_by_sigterm_ends_the_same(server, tmp_path):
    whole = server.run(forks.train, name="array", run_dir=tmp_path / "whole")
    path = tmp_path / "killed"

    def train(**signal):
        return server.run(forks.train, name="array", run_dir=path, **signal)

    assert train(step=8, in_save=True)["exit"] == -signal.SIGKILL
    assert list(path.glob("checkpoints/.substrax-tmp-*"))
    assert train(step=17)["exit"] == -signal.SIGKILL
    assert train(step=21, number=signal.SIGTERM)["exit"] == 128 + signal.SIGTERM
    last_logged = read_lines(path / "metrics.jsonl")[-1]["step"]
    result = train()
    assert 21 <= result["resumed"] == last_logged < whole["step"]
    assert_finishes_as(whole, tmp_path / "whole", result, path)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.NAMES)
def test_runs_killed_at_random_moments_end_the_same(server, tmp_path, name):
    """The environment variable KILLS gives the number of kills over all the scenarios."""
    if name == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    total = int(os.environ.get("KILLS", "100"))
    kills = len(range(total)[scenarios.NAMES.index(name) :: len(scenarios.NAMES)])
    rng = random.Random(name)
    whole = server.run(forks.train, name=name, run_dir=tmp_path / "whole")
    path, logged = tmp_path / "killed", 0
    while kills:
        moment = {
            "step": logged + rng.randint(1, whole["step"] // 3),
            "number": signal.SIGTERM if rng.random() < 0.2 else signal.SIGKILL,
            "in_save": (in_save := rng.random() < 0.4),
            "delay": rng.uniform(0, 0.01 if in_save else 0.1),
        }
        result = server.run(forks.train, name=name, run_dir=path, **moment)
        if result["exit"] == 0:
            assert_finishes_as(whole, tmp_path / "whole", result, path)
            shutil.rmtree(path)
            logged = 0
        else:
            assert result["exit"] in (-moment["number"], 128 + signal.SIGTERM), result
            kills, logged = kills - 1, max([0, *saved_steps(path)])
    result = server.run(forks.train, name=name, run_dir=path)
    assert_finishes_as(whole, tmp_path / "whole", result, path)


@pytest.mark.slow
def test_jobs_killed_while_they_save_and_branch_end_the_same(server, tmp_path):
    rng, kills = random.Random(0), int(os.environ.get("KILLS", "100")) // 4
    whole = server.run(forks.save_and_branch, folder=tmp_path / "whole")
    path = tmp_path / "killed"
    while True:
        moment = {"seals": rng.randint(1, 4), "delay": rng.uniform(0, 0.02)} if kills else {}
        result = server.run(forks.save_and_branch, folder=path, **moment)
        if result["exit"] != 0:
            assert result["exit"] == -signal.SIGKILL, result
            kills -= 1
            continue
        assert_finishes_as(whole, tmp_path / "whole/branch", result, path / "branch")
        shutil.rmtree(path)
        if not kills:
            return


@pytest.mark.slow
def test_sigterm_to_a_run_and_its_workers_saves_and_exits_143(server, tmp_path):
    """The environment variable SIGTERMS gives the number of runs."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")

    def train(run_dir, **moment):
        return server.run(forks.train_with_workers, name="torch", run_dir=run_dir, **moment)

    rng, whole = random.Random(0), train(tmp_path / "whole")
    for trial in range(int(os.environ.get("SIGTERMS", "50"))):
        path, step = tmp_path / str(trial), rng.randint(1, whole["step"] * 3 // 4)
        result = train(path, step=step, delay=rng.uniform(0, 0.1))
        assert result["exit"] == 128 + signal.SIGTERM, result
        last_logged = read_lines(path / "metrics.jsonl")[-1]["step"]
        result = train(path)
        assert step <= result["resumed"] == last_logged
        assert_finishes_as(whole, tmp_path / "whole", result, path)
        shutil.rmtree(path)


def test_a_second_process_is_refused_until_the_first_dies(server, tmp_path):
    server.start(forks.hold, run_dir=tmp_path)
    pid = server.receive()["pid"]
    try:
        with pytest.raises(sx.CheckpointError, match="in use by another run"):
            plain(run_dir=tmp_path, resume=True)
    finally:
        os.kill(pid, signal.SIGKILL)
        server.finish()
    assert_same_run(plain(run_dir=tmp_path, resume=True).train(), plain().train())


def test_the_orphans_of_a_killed_run_do_not_hold_its_lock(server, tmp_path):
    child = server.run(forks.hold_through_a_child, run_dir=tmp_path)["child"]
    try:
        assert plain(run_dir=tmp_path, resume=True).step == 0
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_full_disk_raises_loses_nothing_and_can_be_recovered_from(server, tmp_path):
    result = server.run(forks.fill_disk, run_dir=tmp_path)
    assert result["error"] == f"Could not save step 4 to {tmp_path}: File too large."
    assert (result["left"], result["exit"]) == (["2"], 0)
    assert sx.load(Regression(width=4000), tmp_path).history.steps("loss").tolist() == [
        *range(1, 9)
    ]


def test_a_read_only_directory_can_be_loaded_but_not_trained_in(server):
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's own.
        plain(run_dir=folder).train(until=2)
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        result = server.run(forks.read_only, run_dir=folder)
    assert result.get("loaded") == 2, result
    assert result["error"].startswith(f"CheckpointError: Could not write to {folder}")
    assert "Permission denied" in result["error"]
