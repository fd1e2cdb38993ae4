"""The XLA options that a program is compiled with."""

import jax
import pytest

import substrax_eqx as sx
from substrax_eqx._compile import program as programs
from substrax_eqx._compile.executables import ExecutableCache
from tests.common import Regression, assert_same_run, batches

WIDTH, LEVEL = "xla_cpu_prefer_vector_width", "xla_backend_optimization_level"
THREADS = "xla_cpu_multi_thread_eigen"


@pytest.fixture
def options_of(monkeypatch):
    """Trains, and gives the options that XLA accepted."""
    compile_, accepted = jax.stages.Lowered.compile, []

    def recorded(lowered, options):
        executable = compile_(lowered, options)
        accepted.append(options)
        return executable

    def train(experiment=None, **settings):
        monkeypatch.setattr(programs, "_executables", ExecutableCache())
        sx.train(experiment or Regression(), batches(), max_steps=1, **settings)
        return accepted[-1]

    monkeypatch.setattr(jax.stages.Lowered, "compile", recorded)
    return train


def test_only_a_small_program_is_kept_to_one_thread(options_of):
    assert options_of().items() >= {WIDTH: 512, LEVEL: 2, THREADS: False}.items()
    assert options_of(Regression(width=100_000)) == {WIDTH: 512, LEVEL: 2}


def test_the_users_own_options_and_flags_win(options_of, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--{WIDTH}=256")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        options = options_of(compiler_options={THREADS: True})
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
    assert options[THREADS] is True
    assert not options.keys() & {WIDTH, LEVEL}


def test_an_option_that_xla_lacks_is_left_out(monkeypatch):
    expected, usual = sx.train(Regression(), batches()), programs.default_options
    monkeypatch.setattr(programs, "default_options", lambda *a: usual(*a) | {"xla_withdrawn": True})
    assert_same_run(sx.train(Regression(), batches()), expected)
