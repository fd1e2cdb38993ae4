"""All of optax in `train`, against the loops that its documentation prescribes."""

import functools
import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import substrax_eqx as sx
from substrax_eqx.optim import Optimizer, ParamGroup, PathContains, Rule, create_optimizer
from tests.optim.catalogue import (
    ASCENT,
    NOT_OPTIMIZERS,
    RATE,
    SGD,
    USES,
    function_of,
    public_names,
    transformation,
)

# optax deprecates two of its public names.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(optimistic_adam|inject_stateful_hyperparams):DeprecationWarning"
)

RNG = np.random.default_rng(0)
START = {"bias": jnp.array([0.3, 0.6]), "weight": jnp.asarray(RNG.uniform(0.1, 1, (3, 2)))}
# An odd number, so that the run ends between two updates of whatever has a period of two.
BATCHES = list(RNG.normal(size=(5, 4, 3)).astype(np.float32))

# The default run trains one of each kind that needs more than the gradient.
QUICK = {
    "raw": {"sam", "sophia", "monitor", "reduce_on_plateau", "add_noise", "MultiSteps"},
    "rule": {"sam opaque", "lookahead"},
}


def loss(params, batch):
    return jnp.mean((jnp.tanh(batch @ params["weight"] + params["bias"]) + batch[:, :2]) ** 2)


class Fit(sx.Experiment):
    groups: dict | None = None

    def loss(self, model, batch):
        return loss(model, batch)

    def param_groups(self):
        return self.groups or {}


def train(optimizer, groups=None, batches=BATCHES, **settings):
    return sx.train(Fit(groups=groups), batches, model=START, optimizer=optimizer, **settings)


def refusal(optimizer, groups=None, **settings):
    with pytest.raises(sx.SetupError) as caught:
        sx.setup(Fit(groups=groups), BATCHES[:4], model=START, optimizer=optimizer, **settings)
    return str(caught.value)


def documented_loop(solver, asks=(), params=START, batches=BATCHES):
    @jax.jit
    def step(params, state, batch):
        objective = functools.partial(loss, batch=batch)
        value, grad = jax.value_and_grad(objective)(getattr(params, "fast", params))
        offered = {
            "value": value,
            "grad": grad,
            "value_fn": objective,
            "obj_fn": objective,
            "grad_fn": jax.grad(lambda params, _: objective(params)),
        }
        updates, state = solver.update(grad, state, params, **{k: offered[k] for k in asks})
        return optax.apply_updates(params, updates), state

    state = solver.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


@functools.cache
def documented_weights(case):
    use = USES[case]
    start = START
    batches = BATCHES
    if case == "lookahead":
        start = optax.LookaheadParams.init_synced(START)
    if case == "sam":
        batches = BATCHES[:-1]  # The last step is adversarial, and moves no true weight.
    params, state = documented_loop(transformation(case), use.asks, start, batches)
    if use.evaluated is not None:
        return use.evaluated(params, state)
    return params


def as_given(case, form):
    if form == "rule":
        return Rule(function_of(case), **USES[case].fields)
    return transformation(case)


def cases(*, refused):
    for case, use in USES.items():
        for form in ("raw", "rule"):
            if refused != (use.refusal is not None) or (form == "rule" and use.build):
                continue
            marks = [] if refused or case in QUICK[form] else [pytest.mark.slow]
            yield pytest.param(case, form, marks=marks)


def test_every_public_name_of_optax_is_known():
    known = {case.split()[0] for case in USES} | set(NOT_OPTIMIZERS.split())
    assert public_names().keys() == known


@pytest.mark.parametrize(("case", "form"), list(cases(refused=False)))
def test_it_trains_as_documented(case, form):
    run = train(as_given(case, form))
    chex.assert_trees_all_close(run.model, documented_weights(case), atol=1e-5, rtol=1e-5)
    has_moved = not all(np.array_equal(run.model[name], START[name]) for name in START)
    assert has_moved == (case != "set_to_zero")


@pytest.mark.parametrize(("case", "form"), list(cases(refused=True)))
def test_it_is_refused_with_a_way_out(case, form):
    assert USES[case].refusal in refusal(as_given(case, form))


BIAS = PathContains("bias")
OPAQUE = USES["sam opaque"].fields
ASCENDING = {"up": ParamGroup(True, maximize=True)}


@pytest.mark.parametrize(
    ("optimizer", "options", "words"),
    [
        (contrib.sophia(RATE), {"accum": 2}, "Hessian cannot be combined with accum"),
        (contrib.sam(**OPAQUE), {"accum": 2}, "opaque mode cannot be combined with accum"),
        (Rule(contrib.sam, gradient_clip_norm=1.0, **OPAQUE), {}, "Chain optax's clip"),
        (Rule(contrib.sam, **OPAQUE), {"groups": {"b": ParamGroup(BIAS)}}, "has SAM"),
        (optax.flatten(contrib.schedule_free_sgd()), {}, "move it inside"),
        (optax.flatten(contrib.sam(SGD, ASCENT)), {}, "move it inside"),
        (Rule(optax.polyak_sgd), {"groups": ASCENDING}, "Negate the loss"),
        (Rule(contrib.sophia, learning_rate=RATE), {"groups": ASCENDING}, "Negate the loss"),
        (Rule(contrib.reduce_on_plateau, factor=0.5), {}, "nonschedulable"),
    ],
)
def test_a_combination_that_would_be_wrong_is_refused(optimizer, options, words):
    assert words in refusal(optimizer, **options)


def test_sophia_in_a_group_estimates_the_curvature_of_that_group():
    fields = USES["sophia"].fields
    groups = {"bias": ParamGroup(BIAS, rule=Rule(contrib.sophia, **fields))}
    run = train(Rule(optax.sgd, learning_rate=RATE), groups)

    sophia = contrib.sophia(**fields)

    @jax.jit
    def step(params, state, batch):
        def of_bias(bias):
            return loss(params | {"bias": bias}, batch)

        grad = jax.grad(loss)(params, batch)
        update, state = sophia.update(grad["bias"], state, params["bias"], obj_fn=of_bias)
        return optax.apply_updates(
            params, {"bias": update, "weight": -RATE * grad["weight"]}
        ), state

    params = START
    state = sophia.init(START["bias"])
    for batch in BATCHES:
        params, state = step(params, state, batch)
    chex.assert_trees_all_close(run.model, params, atol=1e-5)


def test_weights_for_evaluation_are_found_behind_a_mask_of_whole_branches():
    model = {"a": (jnp.ones(2), jnp.full(2, 2.0)), "b": jnp.full(2, 3.0)}
    free = contrib.schedule_free_sgd(0.5)
    optimizer = Optimizer(model, optax.masked(free, {"a": False, "b": True}))
    step = jax.jit(lambda model, optimizer: optimizer.update(model, model))
    for _ in range(2):
        model, optimizer = step(model, optimizer)
    state = optimizer.opt_state.inner_state
    average = contrib.schedule_free_eval_params(state._replace(z=state.z["b"]), model["b"])
    chex.assert_trees_all_close(optimizer.eval_model(model), model | {"b": average}, atol=1e-6)
    assert not np.allclose(average, model["b"])


def test_multi_steps_hands_the_loss_to_the_optimizer_inside():
    optimizer = Optimizer(START, optax.MultiSteps(optax.polyak_sgd(), 1))
    ones = optax.tree.ones_like(START)
    model, _ = jax.jit(lambda: optimizer.update(START, ones, value=4.0))()
    chex.assert_trees_all_close(model, jax.tree.map(lambda x: x - 4 / 8, START))


def test_lookahead_logs_no_warning(caplog):
    with caplog.at_level(logging.WARNING):
        Optimizer(START, transformation("lookahead"))
        create_optimizer(START, as_given("lookahead", "rule"))
        assert not caplog.records
        transformation("lookahead").init(START)
        assert len(caplog.records) == 1


class Roots(sx.Experiment):
    """Where a batch has a zero, the loss is finite and that entry of the gradient is NaN."""

    def loss(self, model, batch):
        return jnp.sqrt(model * batch).sum()


@pytest.mark.parametrize(
    "solver",
    [
        optax.chain(optax.zero_nans(), SGD),
        optax.apply_if_finite(SGD, 1),
        pytest.param(
            optax.MultiSteps(SGD, 1, should_skip_update_fn=optax.skip_not_finite),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["zero_nans", "apply_if_finite", "skip_not_finite"],
)
def test_an_optimizer_that_deals_with_a_nan_gradient_gets_it(solver):
    batches = list(np.float32([[1, 2], [0, 3], [2, 1]]))
    expected = jnp.ones(2)
    run = sx.train(Roots(), batches, model=expected, optimizer=solver)
    state = solver.init(expected)
    for batch in batches:
        updates, state = solver.update(jax.grad(Roots().loss)(expected, batch), state)
        expected += updates
    np.testing.assert_allclose(run.model, expected, atol=1e-6)


def test_the_guard_refuses_the_nan_that_apply_if_finite_gives_in_to():
    batches = list(np.float32([[1, 2], [0, 3], [0, 1]]))
    with pytest.raises(sx.DivergenceError) as caught:
        sx.train(Roots(), batches, model=jnp.ones(2), optimizer=optax.apply_if_finite(SGD, 1))
    assert caught.value.step == 3
    assert np.isfinite(caught.value.run.model).all()


def test_the_way_out_gives_the_updates_of_dpsgd():
    private = {"l2_norm_clip": 0.5, "noise_multiplier": 0.0}

    def per_example(params, batch):
        return jax.vmap(jax.grad(loss), (None, 0))(params, batch[:, None])

    class Private(sx.Experiment):
        def loss_and_gradient(self, model, batch, *, key):
            aggregate = contrib.differentially_private_aggregate(**private, key=key)
            gradient, _ = aggregate.update(per_example(model, batch), aggregate.init(model))
            return loss(model, batch), gradient

    run = sx.train(Private(), BATCHES, model=START, optimizer=optax.sgd(RATE))
    dpsgd = contrib.dpsgd(RATE, **private, key=0)

    @jax.jit
    def step(params, state, batch):
        updates, state = dpsgd.update(per_example(params, batch), state)
        return optax.apply_updates(params, updates), state

    params = START
    state = dpsgd.init(START)
    for batch in BATCHES:
        params, state = step(params, state, batch)
    chex.assert_trees_all_close(run.model, params, atol=1e-6)
