"""What callbacks return: in the history, the logs and the ranking."""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from tests.common import Regression, assert_same_run, batches
from tests.loop.test_any_line import PACKAGE, Stray, raising_at, tracing
from tests.store.helpers import Scripted, plain, read_lines, saved_steps

VAL = batches(1, seed=1)


def distance(run):
    """Least at step 4."""
    return {"distance": abs(run.step - 4), "note": sx.Text(f"step {run.step}")}


def doubled(run):
    return {"probe/twice": 2 * run.history["distance"][-1]}


CALLBACKS = [sx.every(2, distance), sx.every(2, doubled)]


class Rows:
    def __init__(self):
        self.rows = []

    def start(self, info):
        self.rows = [row for row in self.rows if row[0] <= info.step]

    def log(self, step, metrics):
        self.rows.append((step, {k: v for k, v in metrics.items() if not k.startswith("speed/")}))

    def close(self):
        pass


class WithMedia(Rows):
    def log_media(self, step, media):
        self.rows.append((step, media))


def test_numbers_go_into_the_history_and_the_log():
    logger = Rows()
    kinds = {"a": True, "b": np.float16(0.5), "c": jnp.asarray(3), "d": jnp.bfloat16(2)}
    callbacks = [*CALLBACKS, sx.every(3, lambda run: kinds), sx.every(5, lambda run: 7)]
    run = plain(callbacks=callbacks, loggers=[logger]).train()
    assert run.history.steps("distance").tolist() == [2, 4, 6, 8]
    assert run.history["probe/twice"].tolist() == [4, 0, 4, 8]
    assert "note" not in run.history and "probe/twice" in str(run)
    assert logger.rows[:2] == [
        (2, {"distance": 2, "probe/twice": 4}),
        (3, {"a": 1, "b": 0.5, "c": 3, "d": 2}),
    ]


def test_only_a_logger_that_shows_media_hears_of_a_step_without_numbers():
    loggers = [Rows(), WithMedia()]
    plain(callbacks=[sx.every(5, lambda run: {"a": sx.Text("b")})], loggers=loggers).train()
    assert [step for step, _ in loggers[0].rows] == [8]
    assert loggers[1].rows == [(5, {"a": sx.Text("b")}), (5, {}), *loggers[0].rows]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        *(
            ({name: 1}, f"{name!r}, a name that the trainer uses")
            for name in ("loss", "loss/a", "val/a", "train/a", "step", "grad_norm", "device/a")
        ),
        ({3: 1}, "must be a string"),
        ({"a": "text"}, r"a str as 'a'.*sx\.Text"),
        ({"a": np.ones(2)}, r"shape \(2,\) as 'a'"),
        ({"a": 1j}, "real number"),
        ({"distance": 1}, "Two callbacks returned 'distance' at step 2"),
        ({"note": 1}, "Two callbacks returned 'note'"),
    ],
)
def test_what_cannot_be_recorded(answer, message):
    with pytest.raises(sx.SetupError, match=message) as caught:
        plain(callbacks=[*CALLBACKS, sx.every(2, lambda run: answer)]).train()
    assert caught.value.run.history["distance"].tolist() == [2]


@pytest.mark.parametrize("val", [None, VAL], ids=["alone", "with val"])
def test_monitor_names_a_value(val):
    schedules = {"learning_rate": sx.on_plateau(0.5**4, factor=0.5, patience=0)}
    settings = {"monitor": ("distance", "min"), "patience": 2, "schedules": schedules}
    run = plain(callbacks=CALLBACKS, val=val, max_steps=20, **settings).train()
    assert (run.step, run.stop_reason, run.best().step) == (8, "patience", 4)
    assert run.history["learning_rate"].tolist() == [0.5**4] * 6 + [0.5**5] * 2


def test_monitor_finds_its_value_where_only_running_tells_who_gives_it():
    experiment = Scripted(scores=(5, 1, 5, 5, 5, 5, 5, 5))
    for name, best in (("score", 2), ("distance", 4)):
        run = plain(experiment, val=VAL, val_every=1, callbacks=CALLBACKS, monitor=(name, "min"))
        assert run.train().best().step == best
    both = [sx.every(2, lambda run: {"score": 0})]
    with pytest.raises(sx.SetupError, match="both validation and a callback"):
        plain(experiment, val=VAL, callbacks=both, monitor=("score", "min")).train()


def test_a_monitor_that_nothing_gives_is_refused_after_the_first_calls():
    with pytest.raises(sx.SetupError, match=r"by step 2 .*Did you mean 'distance'"):
        plain(callbacks=CALLBACKS, monitor=("distanse", "min")).train()


def test_the_best_by_validation_has_the_values_of_its_step():
    run = plain(callbacks=CALLBACKS, val=VAL, val_every=2, monitor=("loss", "max")).train()
    assert run.best().step < run.step
    assert_same_run(run.best().train(), run)


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_sweep_is_ranked_by_a_value(parallel):
    callbacks = [sx.every(4, lambda run: {"gap": abs(run.experiment.scale - 0.5)})]
    settings = {"callbacks": callbacks, "monitor": ("gap", "min"), "parallel": parallel}
    runs = sx.sweep(Regression(), batches(), {"scale": [1.0, 0.5]}, **settings)
    assert [run.history["gap"].tolist() for run in runs] == [[0.5, 0.5], [0, 0]]
    assert runs.best().experiment.scale == 0.5 and runs[0].timing.callbacks > 0


def test_a_resume_between_two_callbacks_is_exact(tmp_path):
    failures = {4, 8}

    def fail_once(run):
        if run.step in failures:
            failures.remove(run.step)
            raise OSError("disk")

    callbacks = [sx.every(2, fail_once), *CALLBACKS]
    settings = {"callbacks": callbacks, "monitor": ("distance", "min"), "keep": 1}
    for _ in range(2):
        with pytest.raises(OSError, match="disk"):
            plain(run_dir=tmp_path, resume=True, **settings).train()
    run = plain(run_dir=tmp_path, resume=True, **settings).train()
    whole = plain(**settings).train()
    assert_same_run(run, whole)
    assert_same_run(run.best(), whole.best())
    assert saved_steps(tmp_path) == [4, 8]
    assert sx.load(Regression(), tmp_path, "latest").history == whole.history
    rows = [(r["step"], r["distance"], r["note"]) for r in read_lines(tmp_path / "metrics.jsonl")]
    assert rows == [(step, abs(step - 4), f"step {step}") for step in (2, 4, 6, 8)]


@pytest.mark.parametrize(
    "monitor", [("distance", "min"), pytest.param(("loss", "max"), marks=pytest.mark.slow)], ids=str
)
def test_an_exception_at_any_line_loses_no_value(monitor):
    logger = WithMedia()
    settings = {"val": VAL, "val_every": 2, "val_at_start": True, "monitor": monitor}
    start = plain(
        callbacks=CALLBACKS,
        loggers=[logger],
        log_every=1,
        max_steps=4,
        steps_per_call=2,
        **settings,
    )
    names = ("answers", "live_run", "observers/calling", "observers/validating")
    files = [PACKAGE / f"_loop/{name}.py" for name in names]
    visits = collections.Counter()
    with tracing(files, lambda *line: visits.update([line])):
        whole = start.train()
    rows = logger.rows
    for line, visit in itertools.chain(*({(x, 0), (x, n - 1)} for x, n in visits.items())):
        logger.rows = []
        with pytest.raises(Stray) as caught, tracing(files, raising_at(line, visit)):
            start.train()
        run = caught.value.run.train()
        assert (run.history, run.best().history) == (whole.history, whole.best().history), line
        assert logger.rows == rows, line
