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
    create_optimizer,
    create_transformation,
    current_learning_rate,
    switch_at,
)
from substrax_eqx.optim._state import has_line_search, hyperparameters
from tests.optim.helpers import config, filled, injected_sgd, net

RAMP = optax.linear_schedule(0.1, 0.5, 4)
MODEL = {"w": np.zeros((), "float32")}


def rates_and_moves(optimizer, gradients):
    def step(optimizer, gradient):
        model, optimizer = optimizer.update(MODEL, {"w": gradient})
        return optimizer, (current_learning_rate(optimizer), -model["w"])

    return np.asarray(jax.lax.scan(step, optimizer, np.float32(gradients))[1])


def test_the_rate_is_the_one_that_the_last_update_applied():
    optimizer = create_optimizer(MODEL, config("sgd", RAMP))
    before = current_learning_rate(optimizer)
    assert isinstance(before, jax.Array)
    assert (before.shape, float(before)) == ((), pytest.approx(0.1))
    np.testing.assert_allclose(rates_and_moves(optimizer, [1, 1, 1]), [[0.1, 0.2, 0.3]] * 2, 1e-6)


def test_a_step_that_apply_if_finite_skips_leaves_the_rate():
    guarded = optax.apply_if_finite(create_transformation(MODEL, config("sgd", RAMP)), 5)
    found = rates_and_moves(Optimizer(MODEL, guarded), [1, 1, np.nan, 1])
    np.testing.assert_allclose(found, [[0.1, 0.2, 0.2, 0.3], [0.1, 0.2, 0, 0.3]], 1e-6)


def test_in_a_switch_the_rate_is_that_of_the_active_branch():
    switch = switch_at(injected_sgd(0.7), create_transformation(MODEL, config("sgd", RAMP)), step=2)
    found = rates_and_moves(Optimizer(MODEL, switch), [1] * 4)
    np.testing.assert_allclose(found, [[0.7, 0.7, 0.1, 0.2]] * 2, 1e-6)


def test_the_rate_is_found_in_a_named_chain():
    chain = optax.named_chain(("clip", optax.clip(1.0)), ("sgd", injected_sgd(0.5)))
    assert current_learning_rate(Optimizer(MODEL, chain)) == 0.5


def test_a_rate_that_is_not_there_is_an_error():
    with pytest.raises(ValueError, match="no injected learning rate"):
        current_learning_rate(Optimizer(MODEL, optax.adam(0.1)))
    optimizer = create_optimizer(net(), config(), {"g": ParamGroup(PathContains("head"), ratio=0)})
    for group in ("g", "missing"):
        with pytest.raises(ValueError, match=f"'{group}' is unknown or frozen"):
            current_learning_rate(optimizer, group)


def test_a_value_written_at_a_hyperparameters_position_is_applied():
    model = net()
    groups = {"g": ParamGroup(PathContains("head"))}
    optimizer = create_optimizer(model, config("sgd", gradient_clip_value=0.5), groups)
    found = {(h.group, h.field): h.position for h in hyperparameters(optimizer.opt_state)}
    assert found.keys() == {
        ("default", "max_delta"),
        ("default", "learning_rate"),
        ("g", "learning_rate"),
    }
    leaves, structure = jax.tree.flatten(optimizer.opt_state)
    leaves[found["g", "learning_rate"]] = jnp.float32(2)
    written = optimizer.replace(opt_state=structure.unflatten(leaves))
    stepped, _ = written.update(model, filled(model, 1))
    np.testing.assert_allclose(model.head.bias - stepped.head.bias, 1, atol=1e-6)


def test_hyperparameters_says_which_optax_schedules_itself():
    state = create_optimizer(MODEL, config("adamw", RAMP)).opt_state
    found = {h.field: h.scheduled for h in hyperparameters(state)}
    assert found == {"learning_rate": True, "weight_decay": False}


def test_a_models_own_hyperparams_field_is_not_taken_for_optaxs():
    class Process(eqx.Module):
        hyperparams: dict

    model = Process({"scale": jnp.ones(())})
    state = create_optimizer(model, config()).opt_state
    assert [h.field for h in hyperparameters(state)] == ["learning_rate"]


def test_has_line_search():
    assert has_line_search(switch_at(optax.adam(0.1), optax.lbfgs(), step=1).init(MODEL))
    assert not has_line_search(optax.lbfgs(0.1, linesearch=None).init(MODEL))
