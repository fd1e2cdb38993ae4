"""A group that ascends the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains, Rule, create_optimizer
from substrax_eqx.optim._description import OptimizerDescription

START = {"down": jnp.array([1.0, -2.0]), "up": jnp.array([0.5, 3.0])}
UP = PathContains("up")


def saddle(params):
    return jnp.sum(params["down"] ** 2 + params["down"] * jnp.sin(params["up"]))


@pytest.mark.parametrize("anchor", ["zero", "init"])
def test_a_group_ascends_under_the_clip_while_decay_pulls_to_its_anchor(anchor):
    rate = 0.1
    decay = 0.5
    config = OptimizerConfig(
        optimizer_type="adamw", learning_rate=rate, weight_decay=decay, gradient_clip_norm=1.0
    )
    groups = {"up": ParamGroup(UP, maximize=True, anchor=anchor)}
    optimizer = create_optimizer(START, config, groups)
    step = jax.jit(lambda model, optimizer: optimizer.update(model, jax.grad(saddle)(model)))

    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    state = reference.init(START)
    target = {"down": 0.0, "up": START["up"] if anchor == "init" else 0.0}
    model = expected = START
    for _ in range(5):
        model, optimizer = step(model, optimizer)
        gradient = jax.grad(saddle)(expected)
        steps, state = reference.update(gradient | {"up": -gradient["up"]}, state)
        expected = {k: w + steps[k] - rate * decay * (w - target[k]) for k, w in expected.items()}
    for name in START:
        np.testing.assert_allclose(model[name], expected[name], atol=1e-5)


def test_the_trainer_tells_ascent_from_descent():
    def described(maximize):
        groups = {"up": ParamGroup(UP, maximize=maximize)}
        config = OptimizerConfig(learning_rate=0.1)
        return OptimizerDescription(create_optimizer(START, config, groups))

    assert described(True).statics == described(True).statics != described(False).statics
    assert [rule.group for rule in described(True).rules() if rule.maximize] == ["up"]


def test_a_line_search_cannot_ascend():
    with pytest.raises(ValueError, match=r"'all' sets maximize.*Negate the loss"):
        create_optimizer(START, Rule(optax.lbfgs), {"all": ParamGroup(True, maximize=True)})


def test_maximize_is_a_bool():
    with pytest.raises(TypeError, match="True or False, not 'no'"):
        ParamGroup(UP, maximize="no")
