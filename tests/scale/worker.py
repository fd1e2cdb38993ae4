"""One of two processes, with two devices each: `python -m tests.scale.worker id port folder`.

Starting the pair is slow, so it runs every scenario in turn. Each compares with one process.
"""

import errno
import faulthandler
import functools
import json
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jaxlib import _jax

import substrax_eqx as sx
from substrax_eqx._store import sealed
from tests.common import Regression, batches, dataset, mlp
from tests.loop.test_validation_sets import NoBatches
from tests.scale.experiments import (
    Wide,
    assert_close,
    everything,
    validation_loader,
)

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def share(loader):
    me = jax.process_index()
    return [{k: np.array_split(v, 2)[me] for k, v in batch.items()} for batch in loader]


def gathered(tree):
    return multihost_utils.process_allgather(eqx.filter(tree, eqx.is_array), tiled=True)


def train(loader=None, **settings):
    return sx.train(
        Regression(), share(batches()) if loader is None else loader, mesh="all", **settings
    )


@scenario
def fsdp_matches_one_process_and_writes_one_log(folder):
    run = everything(mesh="all", fsdp=True, run_dir=folder, log_every=1).train()
    expected = np.load(folder.parent / "expected.npz")
    assert_close(run, {name: expected[name] for name in expected if name != "predictions"})
    np.testing.assert_allclose(run.predict(validation_loader()), expected["predictions"], atol=1e-5)
    assert run.model.first.weight.addressable_shards[0].data.shape == (2, 3)
    assert "step 8 of 8" in str(run)
    multihost_utils.sync_global_devices("logged")
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "loss" in row] == list(range(1, 9))


@scenario
def checkpoints_cross_process_counts(folder):
    resumed = everything(mesh="all", fsdp=True, run_dir=folder.parent / "from-one", resume=True)
    assert resumed.step == 3
    expected = np.load(folder.parent / "expected.npz")
    assert_close(resumed.train(), {n: expected[n] for n in expected if n != "predictions"})
    everything(mesh="all", fsdp=True, run_dir=folder.parent / "from-two").train(until=3)


@scenario
def loaders_yield_their_share(folder):
    val = [*batches(1, seed=1), *batches(1, size=5, seed=2), *batches(1, size=1, seed=3)]
    mine = [batch for batch in share(val) if len(batch["x"])]  # The second process has fewer.
    run, alone = train(val=mine), sx.train(Regression(), batches(), val=val)
    assert_close(run, alone)
    np.testing.assert_allclose(run.predict(mine), alone.predict(val), atol=1e-5)


@scenario
def an_array_loader_reads_only_its_share(folder):
    data = dataset()
    others = np.arange(64) % 8 // 4 != jax.process_index()
    others[0] = False  # It tells whether all processes were given the same data.
    data["x"][others] = np.nan
    assert_close(train(sx.ArrayLoader(data, 8)), sx.train(Regression(), batches()))


@scenario
def a_stream_resumes_to_the_bit(folder):
    setup = functools.partial(sx.setup, Wide(), share(batches()), mesh="all", fsdp=True)
    setup(run_dir=folder).train(until=3)
    if jax.process_index() == 0:
        shutil.copytree(folder, folder.parent / "stream-from-two")
    resumed, whole = setup(run_dir=folder, resume=True).train(), setup().train()
    assert eqx.tree_equal(gathered(resumed.model), gathered(whole.model))
    loaded = sx.load(Wide(), folder, mesh="all", fsdp=True)
    assert eqx.tree_equal(gathered(loaded.model), gathered(whole.model))


@scenario
def one_process_stops_both(folder):
    stop = sx.every(3, lambda run: sx.STOP if jax.process_index() == 1 else None)
    run = train(callbacks=[stop])
    assert (run.step, run.stop_reason) == (3, "callback")


@scenario
def the_first_process_gives_the_values_of_callbacks(folder):
    def score(run):
        return {"score": abs(run.step - 2) / 3} if jax.process_index() == 0 else None

    val = {"clean": batches(1, seed=1), "shifted": batches(1, seed=2)}
    settings = {"val_at_start": True, "monitor": ("score", "min"), "patience": 2}
    shares = {name: share(loader) for name, loader in val.items()}
    run = train(val=shares, callbacks=[sx.every(1, score)], run_dir=folder, **settings)
    assert (run.step, run.stop_reason, run.best().step) == (4, "patience", 2)
    assert run.history["score"].tolist() == [1 / 3, 0, 1 / 3, 2 / 3]
    expected = sx.setup(Regression(), batches()).evaluate(val["shifted"])["loss"]
    np.testing.assert_allclose(run.history["val/shifted/loss"], [expected], rtol=1e-5)


@scenario
def validation_without_batches(folder):
    run = sx.train(NoBatches(), None, max_steps=2, val=[None], mesh="all")
    assert_close(run, sx.train(NoBatches(), None, max_steps=2, val=[None]))


@scenario
def divergence_in_one_share(folder):
    loader = batches()
    loader[3]["y"][-1] = np.nan
    with pytest.raises(sx.DivergenceError) as caught:
        train(share(loader), run_dir=folder)
    assert (caught.value.step, caught.value.run.step) == (4, 3)
    assert caught.value.leaves == ["batch.y"]
    np.testing.assert_array_equal(caught.value.batch["y"], loader[3]["y"])


@scenario
def a_signal_to_one_process(folder):
    for number, kind in ((signal.SIGINT, sx.Interrupted), (signal.SIGTERM, SystemExit)):
        for step in (3, 8):

            def send(run, number=number):
                if jax.process_index() == 1:
                    signal.raise_signal(number)

            run_dir = folder / f"{number}-{step}"
            with pytest.raises(kind):
                train(callbacks=[sx.every(step, send)], run_dir=run_dir)
            (saved,) = (run_dir / "checkpoints").iterdir()
            assert step <= int(saved.name) <= min(step + 3, 8)


def fails_in(process, *_):
    if jax.process_index() == process:
        raise OSError(errno.EIO, "Only here")


def raises_in(process):
    if jax.process_index() == process:
        return pytest.raises(Exception, match="Only here")
    return pytest.raises(RuntimeError, match=f"Process {process} failed")


@scenario
def a_loader_fails_in_one_process(folder):
    def loader():
        yield from share(batches(3))
        fails_in(1)
        yield from share(batches(5))

    with raises_in(1) as caught:
        train(loader(), max_steps=8, run_dir=folder)
    assert caught.value.run.step == 3


@scenario
def a_callback_fails_in_one_process(folder):
    with raises_in(1) as caught:
        train(callbacks=[sx.every(2, functools.partial(fails_in, 1))], run_dir=folder)
    assert caught.value.run.step == 2


@scenario
def a_validation_loader_fails_in_one_process(folder):
    class Failing:
        def __iter__(self):
            yield from share(batches(2))
            fails_in(1)

    with raises_in(1):
        train(val=Failing())


@scenario
def a_loader_fails_at_setup_in_one_process(folder):
    def loader():
        fails_in(1)
        yield from share(batches())

    with raises_in(1):
        train(loader(), max_steps=8)


@scenario
def a_save_fails(folder):
    with mock.patch.object(sealed, "seal", functools.partial(fails_in, 0)), raises_in(0):
        train(run_dir=folder, checkpoint_every=2)


@scenario
def processes_that_disagree(folder):
    me = jax.process_index()
    with pytest.raises(sx.SetupError, match="same shapes"):
        train(share(batches(2)) + share(batches(1, size=8 + 4 * me)))
    for culprit, given in {
        "the number of steps": {"loader": share(batches(8 - me))},
        "the seed": {"seed": me, "model": mlp(jax.random.key(0))},
        "initial weights": {"model": mlp(jax.random.key(me))},
        "ArrayLoader": {"loader": sx.ArrayLoader(dataset(seed=me), 8)},
        "the steps that validate": {"val": share(batches(1)), "val_every": 2 + me},
    }.items():
        with pytest.raises(sx.SetupError, match=f"differ in .*{culprit}"):
            train(**given)


@scenario
def a_sweep(folder):
    over = {"scale": [0.5, 1.0]}
    runs = sx.sweep(Regression(), share(batches()), over, mesh="all", run_dir=folder)
    assert_close(runs[1], sx.train(Regression(), batches()))


@scenario
def without_a_mesh_each_trains_alone(folder):
    setup = functools.partial(sx.setup, Wide(), batches())
    if jax.process_index() == 0:
        setup(run_dir=folder).train(until=3)
    else:
        with pytest.raises(sx.SetupError, match="only from process 0"):
            setup(run_dir=folder)
    multihost_utils.sync_global_devices("saved")
    assert eqx.tree_equal(sx.load(Wide(), folder).params, setup().train(until=3).params)


def main(process, port, folder, *only):
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on the address of the host's name, and JAX has no option for it.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
    for name in only or SCENARIOS:
        print("Running", name, flush=True)
        faulthandler.dump_traceback_later(float(os.environ.get("HANG_SECONDS", 120)), exit=True)
        SCENARIOS[name](Path(folder) / name)
        multihost_utils.sync_global_devices(name)
        (Path(folder) / f"{name}.passed").touch()  # Both have come this far.


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # An ordinary exit would wait for the other process.
