import json
import os
import shutil

import pytest

import substrax_eqx as sx
from substrax_eqx._store import sealed
from substrax_eqx._store.checkpoint import Checkpoint
from substrax_eqx._store.directory import RunDirectory
from tests.common import Regression, assert_same_run
from tests.store.helpers import contents, flip_bit, largest_file, plain, saved_steps


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    plain(run_dir=path, checkpoint_every=2).train(until=6)
    return path


@pytest.fixture(scope="module")
def whole():
    return plain().train()


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


DAMAGE = {flip_bit: "fails its checksum", truncate: "is truncated", os.unlink: "is missing"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(path, whole, damage):
    file = largest_file(path / "checkpoints/6/arrays")
    damage(file)
    with pytest.raises(sx.CheckpointError, match=f"{file.name} {DAMAGE[damage]}"):
        sx.load(Regression(), path, 6)
    with pytest.warns(UserWarning, match=f"step 6 is damaged: .*{file.name} {DAMAGE[damage]}"):
        run = plain(run_dir=path, resume=True, checkpoint_every=2)
    assert run.step == 4
    assert_same_run(run.train(), whole)
    assert saved_steps(path) == [4, 6, 8]
    assert (path / "checkpoints/6.damaged-1").is_dir()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_noticed(path, damage):
    for file, data in contents(path / "checkpoints/6").items():
        if data:
            damage(file)
            with pytest.warns(UserWarning, match="step 6 is damaged"):
                assert Checkpoint.latest(RunDirectory(path)).step == 4
            file.write_bytes(data)


def test_no_flipped_bit_in_a_manifest_raises_anything_else(tmp_path):
    folder = tmp_path / "folder"
    sealed.temporary_for(folder).mkdir()
    (sealed.temporary_for(folder) / "file").write_text("x" * 123)
    sealed.seal(folder)
    manifest = folder / sealed.MANIFEST
    data = manifest.read_bytes()
    for bit in range(8 * len(data)):
        flipped = (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))
        manifest.write_bytes(flipped)
        try:
            sealed.verify(folder)
        except sx.CheckpointError:
            continue
        assert json.loads(flipped) == json.loads(data)


def test_without_a_whole_checkpoint_nothing_is_touched(path):
    for step in saved_steps(path):
        flip_bit(path / f"checkpoints/{step}/checkpoint.json")
    before = contents(path)
    with pytest.raises(sx.CheckpointError, match=r"no whole checkpoint: .*fails its checksum"):
        plain(run_dir=path, resume=True)
    assert contents(path) == before


def test_damage_late_in_the_history_falls_back_to_a_checkpoint_before_it(path, whole):
    flip_bit(largest_file(path / "history"), -1)
    with pytest.warns(UserWarning, match="step 6 is damaged: .* the history of"):
        run = plain(run_dir=path, resume=True)
    assert_same_run(run.train(), whole)
    assert sx.load(Regression(), path).history == whole.history


def test_a_lost_history_does_not_lose_the_run(path):
    shutil.rmtree(path / "history")
    with pytest.warns(UserWarning, match="goes on without that series"):
        plain(run_dir=path, resume=True).train()
    assert sx.load(Regression(), path).history.steps("loss").tolist() == [7, 8]


def test_a_history_deleted_during_the_run_is_written_again(path, whole):
    run = plain(run_dir=path, resume=True)
    shutil.rmtree(path / "history")
    run.train()
    assert sx.load(Regression(), path).history == whole.history


@pytest.mark.parametrize("damage", [truncate, os.unlink])
@pytest.mark.parametrize("name", ["run.json", "report.txt"])
def test_the_files_for_people_are_not_needed(path, name, damage):
    run_id = json.loads((path / "run.json").read_text())["run_id"]
    damage(path / name)
    with pytest.raises(sx.SetupError, match="already holds a run"):
        plain(run_dir=path)
    plain(run_dir=path, resume=True).train(until=6)
    assert json.loads((path / "run.json").read_text())["run_id"] == run_id


def test_a_newer_format_is_refused(path):
    (path / "run.json").write_text('{"format": 3}')
    before = contents(path)
    for read in (lambda: plain(run_dir=path, resume=True), lambda: sx.load(Regression(), path)):
        with pytest.raises(sx.CheckpointError, match=r"format 3, newer .* Upgrade"):
            read()
    assert contents(path) == before


def test_what_a_kill_leaves_needs_no_cleaning(path, whole):
    checkpoints = path / "checkpoints"
    (path / ".lock").touch()
    shutil.copytree(checkpoints / "6", checkpoints / ".substrax-tmp-8")
    shutil.copytree(checkpoints / "4", checkpoints / ".substrax-old-4")
    (checkpoints / "6").rename(checkpoints / ".substrax-old-6")
    for file in (*(path / "history").iterdir(), path / "metrics.jsonl"):
        file.write_bytes(file.read_bytes() + b'{"step": 7, "lo')
    run = plain(run_dir=path, resume=True)
    assert run.step == 6
    assert_same_run(run.train(), whole)
    assert sorted(p.name for p in checkpoints.iterdir()) == ["4", "6", "8"]
    assert sx.load(Regression(), path).history == whole.history


def test_files_that_the_run_did_not_write_are_never_deleted(path):
    names = ["notes.txt", "history/notes", "checkpoints/2/notes", "checkpoints/mine/notes"]
    for name in names:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("mine")
    plain(run_dir=path, resume=True, keep=1).train()
    assert saved_steps(path) == [2, 8]
    assert all((path / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize("resume", [False, True])
def test_a_file_under_one_of_the_runs_names_is_not_overwritten(tmp_path, resume):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(sx.SetupError, match=r"metrics\.jsonl is not a run's"):
        plain(run_dir=tmp_path, resume=resume)


def test_another_tools_run_json_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "yaml", "owner": "me"}')
    with pytest.raises(sx.SetupError, match=r"run\.json is not a run's"):
        plain(run_dir=tmp_path, resume=True)


def test_a_run_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(sx.CheckpointError, match=r"Could not write to .*file"):
        plain(run_dir=tmp_path / "file")


def test_a_directory_in_use_is_refused_but_can_be_loaded(path):
    def meddle(run):
        with pytest.raises(sx.CheckpointError, match="in use by another run"):
            plain(run_dir=path, resume=True)
        loaded.append(sx.load(Regression(), path).step)

    loaded = []
    plain(run_dir=path, resume=True, callbacks=[sx.every(7, meddle)]).train()
    assert loaded == [6]
