"""L-BFGS inside `train`: optax's own loop, and a gradient reused only where that is right."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import Rule, switch_at
from tests.common import Stateful, assert_same_run, batches, slow
from tests.schedules.probes import STEPS, assert_same_state, group, refusal

START = {"head": np.array([-1.2, 1.0, 0.5]), "stem": np.array([0.3])}


@pytest.fixture(autouse=True)
def double_precision():
    """A search amplifies rounding, so in float32 two correct programs drift apart."""
    with jax.enable_x64(True):
        yield


def valley(model, shift):
    x = model["head"]
    return (4 * (x[1:] - x[:-1] ** 2) ** 2 + (shift - x[:-1]) ** 2).sum() + model["stem"][0] ** 2


class Valley(sx.Experiment):
    shift: sx.Device[float] = 1.0
    max_steps: int = STEPS

    def build_model(self, key):
        return START

    def loss(self, model, batch):
        return valley(model, self.shift if batch is None else batch[0])

    def optimizer(self):
        return optax.lbfgs()


def searcher(solver):
    @jax.jit
    def step(params, state, shift):
        value, grad = jax.value_and_grad(valley)(params, shift)
        updates, state = solver.update(
            grad, state, params, value=value, grad=grad, value_fn=lambda p: valley(p, shift)
        )
        return optax.apply_updates(params, updates), state, value

    def descend(shifts, params=START):
        """With a fresh gradient at each step."""
        state, losses = sx.optim.with_strong_state_types(solver).init(jax.device_put(params)), []
        for shift in shifts:
            params, state, value = step(params, state, np.float64(shift))
            losses.append(value)
        return params, losses

    return descend


lbfgs = searcher(optax.lbfgs())


def assert_follows(run, reference):
    chex.assert_trees_all_close(run.model, reference[0], atol=1e-7)
    np.testing.assert_allclose(run.history["loss"], reference[1], atol=1e-7)


def listed(values):
    return {"shift": lambda total: lambda t: values[t - 1]}


SHIFTS = [1.0, 1.0, 1.25, 1.25, 1.25, 1.0, 0.75, 0.75]


def test_a_steady_objective_follows_optax():
    assert_follows(sx.train(Valley()), lbfgs([1.0] * STEPS))
    assert abs(lbfgs([1.0] * STEPS)[1][2] - lbfgs(SHIFTS)[1][2]) > 0.1


def test_no_gradient_crosses_schedule_values_wherever_calls_are_cut():
    whole = sx.train(Valley(), schedules=listed(SHIFTS), steps_per_call=STEPS)
    assert_follows(whole, lbfgs(SHIFTS))
    for size in (1, 2, 3):
        assert_same_run(whole, sx.train(Valley(), schedules=listed(SHIFTS), steps_per_call=size))
    for step in (2, 3):
        start = sx.setup(Valley(), schedules=listed(SHIFTS))
        assert_same_run(whole, start.train(until=step).train())


def test_no_gradient_crosses_batches():
    assert_follows(sx.train(Valley(), [np.array([s]) for s in SHIFTS]), lbfgs(SHIFTS))


def test_no_gradient_crosses_keys():
    class Noisy(Valley):
        def loss(self, model, batch, *, key):
            shift = jax.random.uniform(key, minval=0.75, maxval=1.25)
            return sx.Loss(valley(model, shift), terms={"shift": shift})

    run = sx.train(Noisy())
    assert len(set(run.history["loss/shift"])) == STEPS
    assert_follows(run, lbfgs(run.history["loss/shift"]))


def test_no_gradient_crosses_steps_where_the_loss_reads_the_step():
    class Drifting(Valley):
        def loss(self, model, batch, *, step):
            return valley(model, jnp.array(SHIFTS)[step - 1])

    assert_follows(sx.train(Drifting()), lbfgs(SHIFTS))


def test_no_gradient_is_reused_where_the_chain_moves_on_from_the_search():
    solver = optax.chain(optax.lbfgs(), optax.scale(0.5))
    assert_follows(sx.train(Valley(), optimizer=solver), searcher(solver)([1.0] * STEPS))


def test_no_gradient_crosses_a_resume_with_a_new_value(tmp_path):
    sx.setup(Valley(), run_dir=tmp_path).train(until=3)
    run = sx.train(Valley(shift=1.25), run_dir=tmp_path, resume=True)
    assert_follows(run, lbfgs([1.0] * 3 + [1.25] * 5))


EVALUATIONS = []


class Counted(Valley):
    def loss(self, model, batch):
        @jax.custom_vjp
        def counted(x):
            return x

        def backward(_, cotangent):
            jax.debug.callback(lambda _: EVALUATIONS.append(None), cotangent)
            return (cotangent,)

        counted.defvjp(lambda x: (x, None), backward)
        return counted(valley(model, self.shift))

    def optimizer(self):
        search = optax.scale_by_backtracking_linesearch(1, max_learning_rate=0.01, store_grad=True)
        return optax.lbfgs(linesearch=search)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedules", "fresh"),
    [({}, 1), ({"shift": 1.25}, 1), (listed(SHIFTS), 4), (listed(np.linspace(1, 2, 8)), STEPS)],
)
def test_the_gradient_is_reused_whenever_nothing_changed(schedules, fresh):
    """Each search here takes its first, short trial: one gradient a step, plus the fresh ones."""
    EVALUATIONS.clear()
    sx.setup(Counted(), schedules=schedules, steps_per_call=3).train(until=4).train()
    jax.effects_barrier()
    assert len(EVALUATIONS) == STEPS + fresh


@pytest.mark.slow
def test_a_switch_is_adam_then_a_fresh_lbfgs():
    adam = optax.inject_hyperparams(optax.adam)(1.0)
    schedules = listed(SHIFTS) | {"learning_rate": lambda total: lambda t: 0.01 * t}
    solver = switch_at(adam, optax.lbfgs(), step=3)
    runs = [
        sx.train(Valley(), optimizer=solver, schedules=schedules, steps_per_call=n) for n in (2, 3)
    ]
    params, first = searcher(optax.adam(lambda count: 0.01 * (count + 1)))(SHIFTS[:3])
    params, second = lbfgs(SHIFTS[3:], params)
    assert_follows(runs[0], (params, first + second))
    assert_same_run(*runs)
    np.testing.assert_allclose(runs[0].history["learning_rate"][:3], [0.01, 0.02, 0.03])


def test_a_frozen_group_stays_out_of_the_search():
    class Partial(Valley):
        def param_groups(self):
            return group("stem", ratio=0)

    run = sx.train(Partial(), optimizer=Rule(optax.lbfgs))
    params, losses = lbfgs([1.0] * STEPS, START | {"stem": jnp.zeros(1)})
    assert_follows(run, (params | {"stem": START["stem"]}, np.add(losses, 0.09)))


@pytest.mark.slow
def test_layer_state_advances_once_a_step():
    searched, plain = (
        sx.train(Stateful(), batches(), max_steps=1, optimizer=o) for o in (optax.lbfgs(), None)
    )
    chex.assert_trees_all_close(*(jax.tree.leaves(r.state) for r in (searched, plain)), atol=1e-6)
    assert not eqx.tree_equal(searched.model, plain.model)


@pytest.mark.parametrize("bad", [{2, 4, 7, 8}, *slow({1}, {3}, {4}, {5}, {8}, {3, 4, 5})], ids=str)
def test_the_guard_keeps_a_failed_search_out_wherever_it_falls_in_a_call(bad):
    def train(size, **settings):
        shifts = [np.inf if t in bad else shift for t, shift in enumerate(SHIFTS, start=1)]
        return sx.train(Valley(), schedules=listed(shifts), steps_per_call=size, **settings)

    runs = [train(size, on_nonfinite="skip") for size in (1, 4, STEPS)]
    params, _ = lbfgs([shift for t, shift in enumerate(SHIFTS, start=1) if t not in bad])
    chex.assert_trees_all_close(runs[0].model, params, atol=1e-7)
    last_good = sx.setup(Valley(), schedules=listed(SHIFTS)).train(until=min(bad) - 1)
    for size, run in zip((1, 4, STEPS), runs, strict=True):
        assert run.skipped == len(bad)
        assert_same_run(run, runs[0])
        with pytest.raises(sx.DivergenceError) as caught:
            train(size)
        assert caught.value.step == min(bad)
        assert_same_state(caught.value.run, last_good)


@pytest.mark.parametrize("solver", [optax.lbfgs(), switch_at(optax.sgd(1), optax.lbfgs(), step=2)])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accum": 2}, "line search cannot be combined with accum > 1"),
        ({"precision": "bfloat16"}, "line search cannot be combined with precision"),
        ({"model": START | {"stem": jnp.ones(1, jnp.bfloat16)}}, "one dtype"),
    ],
)
def test_what_a_search_cannot_do_is_a_setup_error(solver, settings, words):
    assert words in refusal(Valley(), optimizer=solver, **settings)
