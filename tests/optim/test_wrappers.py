import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from substrax_eqx.optim import Optimizer, switch_at, with_strong_state_types
from tests.optim.helpers import assert_close, config, fit, fit_optax, injected_sgd, wavy


class Process(eqx.Module):
    """Its field has the name under which optax keeps injected values."""

    hyperparams: dict


PARAMS = {"w": jnp.asarray(np.float32([0.5, -1]))}


def weak(state):
    return sum(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(state))


def test_strong_state_types_change_nothing_else():
    plain = optax.lbfgs()
    strong = with_strong_state_types(plain)
    assert weak(plain.init(PARAMS)) > 0
    assert weak(strong.init(PARAMS)) == 0
    chex.assert_trees_all_equal(strong.init(PARAMS), plain.init(PARAMS), strict=True)


def test_strong_state_types_pass_extra_arguments_on():
    strong = with_strong_state_types(optax.polyak_sgd())
    updates, _ = strong.update({"w": jnp.ones(2)}, strong.init(PARAMS), PARAMS, value=1.0)
    assert updates["w"].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("model", [PARAMS, Process(PARAMS)], ids=["dict", "hyperparams-field"])
@pytest.mark.parametrize(
    "second",
    [optax.adam(optax.linear_schedule(0.1, 0.01, 4)), optax.contrib.schedule_free_sgd(0.1)],
    ids=["scheduled", "keeps-parameters"],
)
def test_the_second_starts_afresh_from_the_parameters_at_the_switch(model, second):
    first = optax.sgd(0.1, momentum=0.9)
    ours, _ = fit(model, Optimizer(model, switch_at(first, second, step=3)), 7, wavy)
    assert_close(ours, fit_optax(fit_optax(model, first, 3, wavy), second, 4, wavy))


def test_switches_nest_and_extra_arguments_reach_whichever_takes_them():
    inner = switch_at(optax.polyak_sgd(), optax.sgd(3.0), step=2)
    switch = switch_at(optax.sgd(1.0), inner, step=1)

    def step(state, _):
        updates, state = switch.update({"w": jnp.ones(2)}, state, PARAMS, value=1.0)
        return state, -updates["w"][0]

    assert weak(switch_at(optax.lbfgs(), optax.lbfgs(), step=1).init(PARAMS)) == 0
    assert jax.lax.scan(step, switch.init(PARAMS), length=5)[1].tolist() == [1, 0.5, 0.5, 3, 3]


def test_a_rate_written_into_the_second_survives_its_restart():
    switch = switch_at(optax.sgd(1.0), injected_sgd(1.0), step=1)
    update = jax.jit(lambda state: switch.update(PARAMS, state, PARAMS))
    _, state = update(switch.init(PARAMS))
    state.second.hyperparams["learning_rate"] = jnp.float32(4)
    assert update(state)[0]["w"].tolist() == [-2, 4]


@pytest.mark.parametrize("step", [0, -1, 1.5])
def test_the_switch_needs_a_positive_whole_step(step):
    with pytest.raises(ValueError, match="above 0"):
        switch_at(optax.sgd(0.1), optax.sgd(0.1), step=step)


def test_the_switch_takes_transformations():
    with pytest.raises(TypeError, match="create_transformation"):
        switch_at(config(), optax.lbfgs(), step=1)
