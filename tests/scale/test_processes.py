import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import substrax_eqx as sx
from tests.common import batches
from tests.scale.experiments import (
    Wide,
    assert_close,
    everything,
    numbers,
    on_one_device,
    validation_loader,
)


def run_pair(folder, *scenarios):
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
    assert codes == [0, 0], "\n\n".join(log.read_text() for log in logs)


def test_two_processes(tmp_path):
    """The scenarios are in `worker.py`."""
    alone = on_one_device()
    predictions = alone.predict(validation_loader())
    np.savez(tmp_path / "expected.npz", predictions=predictions, **numbers(alone))
    everything(run_dir=tmp_path / "from-one").train(until=3)

    run_pair(tmp_path)

    resumed = everything(run_dir=tmp_path / "from-two", resume=True)
    assert resumed.step == 3
    assert_close(resumed.train(), alone)
    resumed = sx.setup(Wide(), batches(), run_dir=tmp_path / "stream-from-two", resume=True)
    assert resumed.step == 3
    assert_close(resumed.train(), sx.train(Wide(), batches()))
