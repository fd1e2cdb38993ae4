"""The scenarios of `worker.py`, which two processes run in one launch, reported one by one."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import batches, slow
from tests.scale.experiments import (
    Wide,
    assert_close,
    everything,
    numbers,
    on_one_device,
    validation_loader,
)
from tests.scale.worker import SCENARIOS


def run_pair(folder, *scenarios):
    """Returns what the processes printed if one of them failed, and else nothing."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    logs, pair = [folder / f"process-{i}.log" for i in range(2)], []
    with contextlib.ExitStack() as stack:
        for i, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.scale.worker", str(i), str(port), folder, *scenarios],
                cwd=Path(__file__).parents[2],
                env=env | {"JAX_PLATFORMS": "cpu"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            pair.append(stack.enter_context(process))
            stack.callback(process.kill)
        while None in (codes := [process.poll() for process in pair]) and not any(codes):
            time.sleep(0.1)
    if codes == [0, 0]:
        return ""
    return "\n\n".join([f"Exit codes: {codes}", *(log.read_text() for log in logs)])


def run_scenarios(folder, names):
    """Leaves `<name>.passed` or `<name>.failed`. A failure ends the pair, and a new one goes on."""
    alone = on_one_device()
    predictions = alone.predict(validation_loader())
    np.savez(folder / "expected.npz", predictions=predictions, **numbers(alone))
    everything(run_dir=folder / "from-one").train(until=3)
    while names and (failure := run_pair(folder, *names)):
        left = [name for name in names if not (folder / f"{name}.passed").exists()] or names[-1:]
        # A pair that fails before its first scenario would do so again.
        culprits = left[:1] if "Running" in failure else left
        for name in culprits:
            (folder / f"{name}.failed").write_text(failure)
        names = left[len(culprits) :]


@pytest.fixture(scope="session")
def folder(request, tmp_path_factory):
    """Holds the results of the selected scenarios. The first xdist worker to ask runs them."""
    root = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        root = root.parent
    folder = root / "two-processes"
    selected = {
        item.callspec.params["scenario"]
        for item in request.session.items
        if item.path == Path(__file__)
    }
    with filelock.FileLock(root / "two-processes.lock"):
        if not folder.exists():
            folder.mkdir()
            run_scenarios(folder, [name for name in SCENARIOS if name in selected])
    return folder


def one_process_resumes_the_checkpoint(folder):
    resumed = everything(run_dir=folder / "from-two", resume=True)
    assert resumed.step == 3
    assert_close(resumed.train(), on_one_device())


def one_process_resumes_the_stream(folder):
    resumed = sx.setup(Wide(), batches(), run_dir=folder / "stream-from-two", resume=True)
    assert resumed.step == 3
    assert_close(resumed.train(), sx.train(Wide(), batches()))


AFTERWARDS = {
    "checkpoints_cross_process_counts": one_process_resumes_the_checkpoint,
    "a_stream_resumes_to_the_bit": one_process_resumes_the_stream,
}


QUICK = ["fsdp_matches_one_process_and_writes_one_log", *AFTERWARDS, "a_save_fails"]


@pytest.mark.parametrize("scenario", [*QUICK, *slow(*(n for n in SCENARIOS if n not in QUICK))])
def test_two_processes(scenario, folder):
    if (failure := folder / f"{scenario}.failed").exists():
        pytest.fail(failure.read_text(), pytrace=False)
    assert (folder / f"{scenario}.passed").exists()
    if scenario in AFTERWARDS:
        AFTERWARDS[scenario](folder)
