"""Real processes that start quickly, and what they run.

A server imports everything, without starting JAX's backend, and forks once for each request.
"""

import importlib
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
import zlib
from pathlib import Path

import jax

import substrax_eqx as sx
from substrax_eqx._compile.program import DONATED_BYTES
from substrax_eqx._store import sealed
from tests.common import batches
from tests.store import scenarios
from tests.store.helpers import plain


class Server:
    def __init__(self, cache):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(cache)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
        )

    def start(self, function, **arguments):
        print(json.dumps([function.__name__, arguments], default=str), file=self._process.stdin)
        self._process.stdin.flush()

    def receive(self):
        return json.loads(self._process.stdout.readline())

    def finish(self):
        """All that the process sent, with its `exit` status: a signal's is negative."""
        messages = {}
        while "exit" not in messages:
            messages |= self.receive()
        return messages

    def run(self, function, **arguments):
        self.start(function, **arguments)
        return self.finish()

    def close(self):
        self._process.communicate()


def send(**message):
    os.write(1, f"{json.dumps(message)}\n".encode())  # In one piece, as a kill may come.


def train(name, run_dir, number=signal.SIGKILL, step=None, delay=0.0, in_save=False):
    """Sends itself a signal, `delay` seconds after it logs `step` or next starts on a save."""
    due = threading.Event()

    def fire():
        if due.is_set():
            due.clear()
            if delay:
                threading.Timer(delay, os.kill, (os.getpid(), number)).start()
            else:
                os.kill(os.getpid(), number)

    class Trigger:
        def start(self, info):
            pass

        def log(self, now, metrics):
            if now == step:
                due.set()
                if not in_save:
                    fire()

        def close(self):
            pass

    seal = sealed.seal
    sealed.seal = lambda folder: (fire(), seal(folder))
    settings = {"run_dir": run_dir, "resume": True, "checkpoint_every": 5, "log_every": 1}
    run = scenarios.setup(name, loggers=[Trigger()], **settings)
    send(resumed=run.step)
    run = run.train()
    send(step=run.step, fingerprint=scenarios.fingerprint(run))


def save_and_branch(folder, seals=None, delay=0.0):
    """A job that can be run again. It is killed `delay` seconds after starting that many seals."""
    seal, count = sealed.seal, itertools.count(1)

    def counted(path):
        if next(count) == seals:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        seal(path)

    def holds(path, step):
        return Path(path, "run.json").exists() and max([0, *sx.read(path).checkpoints]) >= step

    sealed.seal = counted
    trunk, branch = f"{folder}/trunk", f"{folder}/branch"
    changes = {"accum": 4, "precision": "float32", "patience": 6, "checkpoint_every": 3}
    if not holds(trunk, 10):
        scenarios.setup("array", log_every=1).train(until=10).save(trunk)
    if holds(branch, 10):
        run = scenarios.setup("array", run_dir=branch, resume=True, log_every=1, **changes)
    else:
        loaded = sx.load(scenarios.Everything, trunk, "latest")
        loaders = {"loader": scenarios.array_loader(), "val": batches(2, seed=1)}
        run = loaded.replace(run_dir=branch, **loaders, **changes)
    run = run.train()
    send(step=run.step, fingerprint=scenarios.fingerprint(run))


def train_with_workers(name, run_dir, step=None, delay=0.0):
    """Sends SIGTERM to itself and its loaders' workers, `delay` seconds after it logs `step`."""
    os.setpgid(0, 0)
    # Another process sends it, so it does not wait for this one to let go of the interpreter.
    sender = f"read go && sleep {delay:.4f} && kill -TERM -{os.getpid()}"
    shell = subprocess.Popen(["sh", "-c", sender], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    class Trigger:
        def start(self, info):
            pass

        def log(self, now, metrics):
            if now == step:
                os.write(shell.stdin.fileno(), b"go\n")

        def close(self):
            pass

    def await_signal(run):
        """So that no trial ends before its signal."""
        if step is not None and run.step == run.total_steps:
            time.sleep(100)

    steps = 200
    run = sx.setup(
        scenarios.Regression(width=DONATED_BYTES // 16),
        scenarios.torch_loader(num_workers=2, rows=800),
        val=batches(2, seed=1),
        val_every=20,
        max_steps=steps,
        steps_per_call=4,
        schedules={"learning_rate": lambda total: lambda t: 1e-4 / t},
        callbacks=[sx.every(steps, await_signal)],
        loggers=[Trigger()],
        log_every=1,
        run_dir=run_dir,
        resume=True,
    )
    send(resumed=run.step)
    run = run.train()
    send(step=run.step, fingerprint=zlib.crc32(repr(scenarios.fingerprint(run)).encode()))


def hold(run_dir):
    """Stays in a callback, with the lock, until it is killed."""

    def wait(run):
        send(pid=os.getpid())
        time.sleep(100)

    plain(run_dir=run_dir, resume=True, callbacks=[sx.every(1, wait)]).train()


def hold_through_a_child(run_dir):
    """Dies, and leaves a forked child behind, as a DataLoader's workers are left."""

    def die(run):
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            time.sleep(100)
            os._exit(0)
        time.sleep(0.2)
        send(child=child)
        os.kill(os.getpid(), signal.SIGKILL)

    plain(run_dir=run_dir, resume=True, callbacks=[sx.every(1, die)]).train()


def fill_disk(run_dir):
    """Past this limit, a write fails as it does on a full disk."""
    run = plain(scenarios.Regression(width=4000), run_dir=run_dir, checkpoint_every=2)
    run = run.train(until=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        run.train()
    except sx.CheckpointError as error:
        send(error=str(error), left=sorted(os.listdir(f"{run_dir}/checkpoints")))  # noqa: PTH208
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        error.run.train()


def read_only(run_dir):
    sx.load(scenarios.Regression(), run_dir)  # Imports what the user below may not read.
    plain()
    if os.getuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
    send(loaded=sx.load(scenarios.Regression(), run_dir).step)
    plain(run_dir=run_dir, resume=True).train()


def serve(cache):
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    importlib.import_module("orbax.checkpoint")
    while line := sys.stdin.readline():
        function, arguments = json.loads(line)
        if arguments.get("name") in ("grain", "torch"):
            importlib.import_module(arguments["name"])
        if child := os.fork():
            send(exit=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            continue
        status = 0
        try:
            signal.alarm(300)
            warnings.simplefilter("error", UserWarning)
            globals()[function](**arguments)
        except SystemExit as error:
            status = error.code
        except BaseException as error:
            status = 1
            send(error=f"{type(error).__name__}: {error}")
        os._exit(status)


if __name__ == "__main__":
    serve(sys.argv[1])
