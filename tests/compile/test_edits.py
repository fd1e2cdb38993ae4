"""An edit is never served an old program, and a program does not outlive its runs."""

import gc
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx._compile import executables, freshness
from substrax_eqx._compile import program as programs
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, batches, xla_compiles


class Point(sx.Experiment):
    """The model is one number, which starts at 1. The loss is `function` of it."""

    function: sx.GraphConst[object] = jnp.positive

    def build_model(self, key):
        return jnp.ones(())

    def loss(self, point, batch):
        return self.function(point)

    def forward(self, point, batch):
        return self.function(point) * batch

    def optimizer(self):
        return optax.sgd(1.0)


def first_loss(function):
    return sx.train(Point(function=function), max_steps=1).history["loss"][0]


def scanned(function):
    def body(carry, _):
        return function(carry), None

    return lambda x: jax.lax.scan(body, x, length=1)[0]


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, g: (g,))
    return jax.jit(wrapped)


WRAPPERS = [jax.jit, lambda f: jax.jit(f, inline=True), scanned, jax.checkpoint, with_custom_vjp]


@pytest.mark.parametrize(
    ("dtype", "shape", "wrap"),
    [(np.float64, 3, jax.jit), (np.int64, 3, scanned), (np.float64, (), jax.checkpoint)],
)
def test_an_array_changed_in_place_though_the_user_has_traced_it_too(dtype, shape, wrap):
    weights = np.ones(shape, dtype)
    helper = wrap(lambda x: (x * weights).mean())
    users_own = jax.jit(helper)
    assert users_own(1.0) == 1
    for value in (2, 3):
        weights[...] = value
        assert first_loss(helper) == value


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_helper_in_the_optimizer(wrap):
    helper = wrap(lambda x: rate * x)
    optimizer = optax.GradientTransformation(
        lambda params: helper(params), lambda g, state, _=None: (state + helper(g), state)
    )
    for rate in (1.0, 3.0):
        assert sx.train(Point(), max_steps=1, optimizer=optimizer).model == 1 + 2 * rate


def test_a_helper_that_only_returns_a_global():
    helper = jax.jit(lambda: value)
    for value in (2.0, 3.0):
        assert first_loss(lambda x: x * helper()) == value
        optimizer = optax.stateless(lambda g, _: g * helper())
        assert sx.train(Point(), max_steps=1, optimizer=optimizer).model == 1 + value


def test_a_helper_in_an_optax_schedule():
    helper = jax.jit(lambda count: value + 0 * count)
    schedules = {"scale": lambda total: optax.join_schedules([helper, helper], [1])}
    for value in (2.0, 3.0):
        run = sx.train(Regression(), batches(), schedules=schedules, max_steps=1)
        assert run.history["device/scale"][0] == value


def test_an_export_has_the_current_code(tmp_path):
    weights, batch = np.ones(1), np.float32([1, 2])
    helper = jax.jit(lambda x: (factor * x * weights).sum())
    factor = 1.0
    run = sx.setup(Point(function=helper), max_steps=1)
    for factor in (2.0, 3.0):
        weights[0] = factor
        run.export(tmp_path / str(factor), batch)
        saved = (tmp_path / str(factor) / "forward.stablehlo").read_bytes()
        assert jax.export.deserialize(bytearray(saved)).call(batch)[0] == factor**2


def test_the_users_own_caches_are_left_alone():
    helper, one = jax.jit(lambda x: 2 * x), jnp.ones(())
    helper(one)
    first_loss(helper)
    with xla_compiles() as compiled:
        helper(one)
        first_loss(helper)
    assert compiled == []


def test_training_refuses_to_mix_two_versions_of_a_hook():
    value = 1.0
    start = sx.setup(Point(function=lambda x: value * x), [np.ones(2), np.ones(3)])
    value = 2.0
    with pytest.raises(sx.SetupError, match="has changed since this run first traced"):
        start.train()
    value = 1.0
    assert start.train().history["loss"].tolist() == [1, 0]


def test_a_prediction_that_meets_an_edit_starts_over_if_it_can():
    value = 1.0
    run = sx.setup(Point(function=lambda x: value * x), max_steps=1)
    ragged = [np.ones(2), np.ones(1)]
    assert run.predict(ragged[:1]).tolist() == [1, 1]
    value = 2.0
    assert run.predict(ragged).tolist() == [2, 2, 2]
    assert run.predict(ragged[:1]).tolist() == [1, 1]
    with pytest.raises(sx.SetupError, match="has changed since"):
        run.predict(iter(ragged))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_helper_in_build_model(wrap):
    helper = wrap(lambda x: start * x)

    class Built(Point):
        def build_model(self, key):
            return helper(jnp.ones(()))

    for start in (2.0, 3.0):
        assert sx.setup(Built(), max_steps=1).model == start


def test_a_hook_with_a_host_callback_is_not_taken_for_an_edited_one():
    checked = Point(function=lambda x: eqx.error_if(x, x > 5, "too large"))
    assert sx.train(checked, [np.ones(2), np.ones(3)]).history["loss"].tolist() == [1, 0]


def test_each_run_reads_the_current_value_of_its_own_ref():
    def start(ref):
        return sx.setup(Point(function=lambda x: ref[...] * x), max_steps=1)

    one, other = jax.new_ref(jnp.float32(2)), jax.new_ref(jnp.float32(5))
    run = start(one)
    assert run.train().history["loss"][0] == 2
    one[...] = 3.0
    assert run.train().history["loss"][0] == 3
    assert run.predict([np.ones(2)]).tolist() == [3, 3]
    assert start(other).train().history["loss"][0] == 5


def test_writing_to_an_outer_ref_is_refused():
    calls = jax.new_ref(jnp.zeros(()))

    def counting(x):
        calls[...] += 1
        return x

    with pytest.raises(sx.SetupError, match=r"writes to a jax\.Ref"):
        first_loss(counting)


def test_large_programs_are_not_kept_beyond_the_last(monkeypatch):
    monkeypatch.setattr(executables, "MOST_BYTES", 100_000)
    monkeypatch.setattr(programs, "_executables", executables.ExecutableCache())

    def trial(seed):
        table = np.random.default_rng(seed).random(100_000, np.float32)
        first_loss(lambda x: (x * table).max())
        return weakref.ref(table)

    tables = [trial(seed) for seed in range(3)]
    gc.collect()
    assert [table() is None for table in tables[:2]] == [True, True]
    with xla_compiles() as compiled:
        trial(2)
    assert compiled == []


def test_only_a_traced_helper_makes_jax_store_new_traces_and_only_of_the_hooks():
    def spent(experiment):
        sx.setup(experiment, batches(), val=batches(), optimizer=OptimizerConfig(learning_rate=1))
        return {purpose for purpose, used in freshness._generations.items() if used.is_spent}

    freshness._generations.clear()
    assert spent(Regression()) == set()
    assert spent(Point(function=jax.checkpoint(lambda x: 2 * x))) == {"hooks"}


TRIALS = """
import gc, resource
import jax.numpy as jnp, numpy as np
from tests.compile.test_edits import first_loss

def peak_after(trials, size):
    for seed in trials:
        table = np.random.default_rng(seed if size > 1 else 0).random(size, np.float32)
        first_loss(lambda x, table=table: jnp.tanh(x * table).mean())
        gc.collect()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

tiny = peak_after(range(50), 1), peak_after(range(200), 1)
large = peak_after(range(3), 10_000_000), peak_after(range(3, 10), 10_000_000)
print(tiny[1] - tiny[0], large[1] - large[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The resident size is read in Linux's unit.")
def test_the_process_does_not_grow_with_its_runs():
    printed = subprocess.check_output([sys.executable, "-c", TRIALS], text=True)
    tiny_kib, large_kib = map(int, printed.split())
    assert tiny_kib < 200 * 10
    if jax.__version_info__ < (0, 11):  # JAX 0.12 itself keeps each array that it has lowered.
        assert large_kib < 80 * 1024
