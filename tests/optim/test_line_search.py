import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from substrax_eqx.optim import (
    Optimizer,
    ParamGroup,
    PathContains,
    Rule,
    create_optimizer,
    current_learning_rate,
    switch_at,
    update_with_line_search,
    with_strong_state_types,
)
from tests.optim.helpers import assert_close, injected_sgd, scan

START = np.float32([-0.5, 0.8, 0.3])
LBFGS = with_strong_state_types(optax.lbfgs(memory_size=3))


class Point(eqx.Module):
    x: jax.Array
    shift: jax.Array
    function: object = jnp.square

    def __call__(self):
        x = self.x - self.shift
        return jnp.sum(3 * self.function(x[1:] - x[:-1] ** 2) + self.function(1 - x[:-1]))


def point(x=START, shift=0.25):
    return Point(jnp.asarray(x), jnp.float32(shift))


def over_x(model, transformation=LBFGS):
    return Optimizer(model, transformation, PathContains("x"))


def search(model, optimizer, steps, loss_fn=Point.__call__, changed=False):
    def step(model, optimizer):
        *carry, value = update_with_line_search(
            model, optimizer, loss_fn, objective_changed=changed
        )
        return tuple(carry), value

    return scan(step, (model, optimizer), steps)


@jax.jit
def optax_loop(x):
    """Eight steps of the loop in optax's documentation."""
    solver = optax.lbfgs(memory_size=3)

    def value_fn(x):
        return point(x)()

    def step(x, state):
        value, grad = optax.value_and_grad_from_state(value_fn)(x, state=state)
        updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=value_fn)
        return (x + updates, state), value

    (x, _), losses = scan(step, (x, solver.init(x)), 8)
    return x, losses


@pytest.mark.parametrize(
    "build",
    [
        over_x,
        lambda m: create_optimizer(
            m, Rule(optax.lbfgs, memory_size=3), {"g": ParamGroup(PathContains("shift"), ratio=0)}
        ),
    ],
    ids=["raw", "rule"],
)
def test_lbfgs_equals_optaxs_own_loop(build):
    (model, _), losses = search(point(), build(point()), 8)
    assert_close((model.x, losses), optax_loop(START))
    assert model.shift == 0.25
    assert losses[-1] < losses[0] / 10


def test_under_vmap_it_matches_solo_runs():
    starts = np.stack([START, START[::-1]])

    def run(x, changed):
        return search(point(x), over_x(point(x)), 8, changed=changed)[0][0].x

    together = jax.jit(jax.vmap(run))(starts, np.array([False, True]))
    assert_close(together, np.stack([optax_loop(x)[0] for x in starts]))


def test_it_compiles_once_and_reuses_the_evaluation_unless_the_objective_changed():
    evaluations, start = [], (point(), over_x(point()))

    def loss_fn(model):
        jax.debug.callback(lambda: evaluations.append(1))
        return model()

    @eqx.filter_jit
    @eqx.debug.assert_max_traces(max_traces=1)
    def step(model, optimizer, changed):
        return update_with_line_search(model, optimizer, loss_fn, objective_changed=changed)

    def run(changed):
        evaluations.clear()
        model, optimizer = start
        for _ in range(5):
            model, optimizer, _ = step(model, optimizer, np.asarray(changed))
        jax.effects_barrier()
        return len(evaluations), model, optimizer

    (always, expected, _), (reusing, model, optimizer) = run(True), run(False)
    assert always - reusing == 4  # The first step has nothing stored.
    assert_close(model, expected)

    other = point(model.x, shift=2.0)
    assert step(other, optimizer, np.asarray(True))[2] == pytest.approx(float(other()), rel=1e-6)
    assert step(other, optimizer, np.asarray(False))[2] == pytest.approx(float(model()), abs=1e-6)


def test_sgd_then_lbfgs_then_sgd_reads_no_stale_rate_or_loss():
    tail = switch_at(LBFGS, injected_sgd(0.02), step=8)
    optimizer = over_x(point(), switch_at(injected_sgd(0.01), tail, step=2))

    def step(model, optimizer):
        moved, optimizer, value = update_with_line_search(
            model, optimizer, Point.__call__, objective_changed=False
        )
        step_size = optimizer.opt_state.second.first[-1].learning_rate
        return (moved, optimizer), (
            moved.x,
            value,
            model(),
            current_learning_rate(optimizer),
            step_size,
        )

    _, outputs = scan(step, (point(), optimizer), 13)
    xs, reported, losses, rates, step_sizes = map(np.asarray, outputs)
    assert_close(reported, losses)
    assert_close(xs[9], optax_loop(xs[1])[0])
    assert_close(rates, np.float32([0.01] * 2 + [*step_sizes[2:10]] + [0.02] * 3), atol=0)


@pytest.mark.parametrize("store_grad", [False, True])
def test_a_backtracking_search_reports_the_loss_before_each_update(store_grad):
    backtracking = optax.scale_by_backtracking_linesearch(10, store_grad=store_grad)
    solver = with_strong_state_types(optax.chain(optax.sgd(1.0), backtracking))
    run = eqx.filter_jit(
        lambda changed: search(point(), over_x(point(), solver), 5, changed=changed)
    )
    reusing, always = (run(np.asarray(changed))[1] for changed in (False, True))
    assert_close(reusing, always)
    assert np.all(np.diff(reusing) < 0)


@pytest.mark.parametrize(
    "linesearch",
    [
        optax.scale_by_zoom_linesearch(20),
        optax.scale_by_backtracking_linesearch(20, store_grad=True),
    ],
    ids=["zoom", "backtracking"],
)
def test_complex_parameters_reach_the_minimum(linesearch):
    target, scale = np.complex64([1 + 2j, -3j]), np.float32([1, 4])

    def loss_fn(z):
        return jnp.sum(scale * ((z - target) * (z - target).conj()).real)

    model = jnp.zeros(2, jnp.complex64)
    solver = with_strong_state_types(optax.lbfgs(memory_size=3, linesearch=linesearch))
    (model, _), losses = search(model, Optimizer(model, solver), 12, loss_fn)
    assert_close(model, target, atol=1e-5)
    assert losses.dtype == jnp.float32


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32",) * 2, ("float64",) * 2, ("bfloat16", "float32")]
)
def test_the_loss_is_taken_in_the_dtype_that_is_optimised(dtype, expected):
    with jax.enable_x64():
        model = jnp.ones(3, dtype)
        stepped, _, value = jax.eval_shape(
            lambda model: update_with_line_search(
                model,
                Optimizer(model, LBFGS),
                lambda x: jnp.sum(x.astype("float64") ** 2),
                objective_changed=True,
            ),
            model,
        )
    assert (stepped.dtype, value.dtype) == (model.dtype, expected)


def test_mixed_dtypes_and_a_weak_state_are_refused():
    mixed = Point(jnp.asarray(START), jnp.bfloat16(0))
    with pytest.raises(ValueError, match="one dtype"):
        search(mixed, Optimizer(mixed, LBFGS), 1)
    with pytest.raises(ValueError, match="with_strong_state_types"):
        search(point(), over_x(point(), optax.lbfgs()), 1)
