import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx._compile import executables
from substrax_eqx._compile import program as programs
from substrax_eqx.optim import OptimizerConfig
from tests.common import Regression, batches, dataset, squared_error, xla_compiles

FACTOR = 1.0


def helper(x):
    return FACTOR * x


def first_loss(experiment, **settings):
    return sx.train(experiment, batches(), max_steps=1, **settings).history["loss"][0]


class Fresh(Regression):
    weights: sx.Device[np.ndarray] = dataclasses.field(default_factory=lambda: np.ones(8))
    notes: list = dataclasses.field(default_factory=list)

    def build_model(self, key):
        slope = functools.partial(jax.nn.leaky_relu, negative_slope=0.1)
        layers = [eqx.nn.Linear(3, self.width, key=key), eqx.nn.Lambda(eqx.nn.PReLU())]
        return eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda x: slope(x).mean())])

    def loss(self, model, batch):
        return self.weights.mean() * super().loss(model, batch)


@pytest.mark.slow
def test_new_values_compile_nothing_even_with_fresh_lambdas():
    def run(experiment, rate, **settings):
        loader = sx.ArrayLoader(dataset(seed=settings["seed"]), 8, shuffle=True)
        config = OptimizerConfig(learning_rate=rate)
        return sx.train(experiment, loader, optimizer=config, val=loader, **settings)

    first = run(Fresh(), 1e-3, seed=0)
    schedules = {"learning_rate": lambda total: sx.one_cycle(total, 0.1), "scale": 5}
    with xla_compiles() as compiled:
        other = Fresh(scale=3, weights=np.arange(8.0), notes=list(range(100_000)))
        second = run(other, 1e-2, seed=1, max_epochs=3, on_nonfinite="skip")
        run(Fresh(scale=np.float32(2)), 1.0, seed=2, max_steps=5, schedules=schedules)
        run(Fresh(), 1.0, seed=2, steps_per_call=3, val_every=2)
    assert compiled == []
    assert second.history["loss"][0] > 3 * first.history["loss"][0]
    with xla_compiles() as compiled:
        run(Fresh(width=7), 1e-3, seed=0)
    assert compiled


def test_an_earlier_run_neither_traces_nor_compiles_again():
    traces = []

    class Counted(Regression):
        def loss(self, model, batch):
            traces.append(1)
            return super().loss(model, batch)

    start = sx.setup(Counted(), batches())
    assert len(traces) == 1
    start.train(3)
    with xla_compiles() as compiled:
        start.train()
    assert (traces, compiled) == ([1], [])


def test_programs_that_differ_only_in_which_input_they_read():
    class Chosen(Regression):
        one: sx.Device[np.ndarray]
        other: sx.Device[np.ndarray]
        name: sx.GraphConst[str]

        def loss(self, model, batch):
            return getattr(self, self.name).sum() * squared_error(model, batch)

    fields = {"one": np.ones(2), "other": np.full(2, 2.0)}
    losses = [first_loss(Chosen(name=name, **fields)) for name in fields]
    assert losses[1] == 2 * losses[0]


def test_equal_constants_of_other_types_differ():
    class Typed(Regression):
        value: sx.GraphConst[object]

        def loss(self, model, batch):
            return len(repr(self.value)) * squared_error(model, batch)

    losses = np.array([first_loss(Typed(value=value)) for value in (1, 1.0, True)])
    np.testing.assert_allclose(losses / losses[0], [1, 3, 4], rtol=1e-6)


def scanned(carry, _):
    return helper(carry), None


@pytest.mark.parametrize(
    "through",
    [
        helper,
        jax.jit(helper),
        eqx.filter_jit(helper),
        jax.checkpoint(helper),
        lambda x: jax.lax.scan(scanned, x, length=1)[0],
    ],
    ids=["call", "jit", "filter_jit", "checkpoint", "scan"],
)
def test_an_edited_global_takes_effect(through, monkeypatch):
    class Helped(Regression):
        def loss(self, model, batch):
            return through(squared_error(model, batch))

    before = first_loss(Helped())
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert first_loss(Helped()) == 2 * before


def test_a_redefined_helper_takes_effect_in_training_and_evaluation(monkeypatch):
    class Helped(Regression):
        def loss(self, model, batch):
            return helper(squared_error(model, batch))

    def losses():
        run = sx.train(Helped(), batches(1), val=batches(1), optimizer=optax.set_to_zero())
        return np.concatenate([run.history["loss"], run.history["val/loss"]])

    before = losses()
    monkeypatch.setitem(globals(), "helper", lambda x: -x)
    np.testing.assert_array_equal(losses(), -before)


def test_one_entry_of_a_large_constant_changed_in_place_takes_effect():
    table = np.linspace(0, 1, 100_000, dtype=np.float32)

    class Looked(Regression):
        def loss(self, model, batch):
            return squared_error(model, batch) + jnp.max(table)

    before = first_loss(Looked())
    table[54_321] = 11
    np.testing.assert_allclose(first_loss(Looked()) - before, 10, rtol=1e-6)


def test_programs_with_host_callbacks_are_not_shared():
    def seen():
        values = []

        class Watched(Regression):
            def loss(self, model, batch, *, step):
                jax.debug.callback(lambda t: values.append(int(t)), step)
                return squared_error(model, batch)

        sx.train(Watched(), batches(), max_steps=3)
        jax.effects_barrier()
        return values

    assert [seen(), seen()] == [[1, 2, 3], [1, 2, 3]]


def test_compiler_options_are_part_of_the_key():
    first_loss(Regression())
    with pytest.raises(sx.SetupError, match="XLA refused compiler_options"):
        first_loss(Regression(), compiler_options={"xla_no_such_option": True})


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(executables, "MOST_EXECUTABLES", 1)
    monkeypatch.setattr(programs, "_executables", executables.ExecutableCache())
    held = sx.setup(Regression(), batches()).train(1)
    first_loss(Regression(width=7))
    assert len(programs._executables) == 1
    with xla_compiles() as compiled:
        assert held.train().step == 8
    assert compiled == []


def test_each_shape_compiles_once_and_many_shapes_warn():
    class Total(Regression):
        def loss(self, model, batch):
            return model * batch["tokens"].sum()

    data = [{"tokens": np.ones((2, n))} for n in range(1, 9)]
    settings = {"model": jnp.ones(()), "max_epochs": 2}
    with xla_compiles() as compiled, pytest.warns(UserWarning, match=r"8 shapes.*batch\.tokens"):
        sx.train(Total(), data, **settings)
    assert sum("fused_step" in name for name in compiled) == 8


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_another_large_constant_of_the_same_shape_takes_effect(kind):
    def loss_with(table):
        class Looked(Regression):
            def loss(self, model, batch):
                return squared_error(model, batch) * jnp.max(table)

        return first_loss(Looked())

    ones, twos, ones_again = (kind(np.full(100_000, value)) for value in (1.0, 2.0, 1.0))
    before = loss_with(ones)
    assert loss_with(twos) == 2 * before
    with xla_compiles() as compiled:
        assert loss_with(ones_again) == before
    assert compiled == []
