"""Groups and raw transformations inside `train`, against plain optax loops."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import (
    EXCLUDE_BIAS_AND_NORM_SCALE,
    ParamGroup,
    PathContains,
    Rule,
    Where,
    switch_at,
)
from tests.common import Regression, batches, mlp, squared_error
from tests.schedules.probes import Probe, T, adamw, assert_descended, group, ramp, refusal, sgd

MODEL = mlp(jax.random.key(0))


def by_hand(transformation):
    params, static = eqx.partition(MODEL, eqx.is_array)

    def loss(layers, batch):
        model = eqx.tree_at(lambda m: m.layers, params, layers)
        return squared_error(eqx.combine(model, static), batch)

    @jax.jit
    def step(layers, state, batch):
        updates, state = transformation.update(jax.grad(loss)(layers, batch), state, layers)
        return optax.apply_updates(layers, updates), state

    layers, state = params.layers, transformation.init(params.layers)
    for batch in batches():
        layers, state = step(layers, state, batch)
    return layers


class Grouped(Regression):
    first: dict

    def param_groups(self):
        return {"first": ParamGroup(Where(lambda m: m.layers[0]), **self.first)}


def test_groups_with_a_schedule_a_clip_and_a_decay_filter_equal_optax():
    curve = optax.cosine_decay_schedule(0.05, 8)

    def rule(ratio, decay):
        def weights(tree):
            return jax.tree.map(lambda x: x.ndim == 2, tree)

        return optax.adamw(lambda count: ratio * curve(count), weight_decay=decay, mask=weights)

    def reference(ratio):
        rules = optax.partition({0: rule(ratio, 0.3), 1: rule(1, 0.1)}, (0, 1))
        return by_hand(optax.chain(optax.clip_by_global_norm(0.2), rules))

    config = adamw(
        weight_decay=0.1, weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE, gradient_clip_norm=0.2
    )
    run = sx.train(
        Grouped(first={"learning_rate": 0.025, "weight_decay": 0.3}),
        batches(),
        model=MODEL,
        optimizer=config,
        schedules={"learning_rate": lambda total: curve},
    )
    chex.assert_trees_all_close(run.model.layers, reference(0.25), atol=1e-6)
    assert not np.allclose(run.model.layers[0].weight, reference(1)[0].weight, atol=1e-2)


def test_a_frozen_group_has_no_state_no_gradient_and_no_share_in_the_norm():
    @jax.custom_vjp
    def undifferentiable(x):
        return x

    def fail(*_):
        raise AssertionError("The frozen leaf was differentiated.")

    undifferentiable.defvjp(lambda x: (x, None), fail)

    class Guarded(Probe):
        def loss(self, model, batch):
            return (model["head"] + model["backbone"] + 99 * undifferentiable(model["stem"])).sum()

    model = {"backbone": jnp.ones(2), "head": jnp.ones(2), "stem": jnp.array([-0.0, 0.3])}
    config = sgd(momentum=0.0, gradient_clip_norm=1.0)
    run = sx.train(Guarded(groups=group("stem", ratio=0)), model=model, optimizer=config)
    assert_descended(run.model["head"], 0.1 / 2)
    assert np.asarray(run.model["stem"]).tobytes() == np.asarray(model["stem"]).tobytes()
    assert sum(leaf.shape == (2,) for leaf in jax.tree.leaves(run.optimizer)) == 2
    with pytest.raises(AssertionError, match="differentiated"):
        sx.setup(Guarded(), model=model, optimizer=config)


def test_a_scheduled_decay_pulls_toward_the_anchor():
    experiment = Probe(groups=group("backbone", anchor="init"))
    run = sx.train(experiment, optimizer=adamw(), schedules={"weight_decay": ramp(0.5)})
    for name, anchor in (("backbone", 1), ("head", 0)):
        value = 1.0
        for t in T:
            value -= 0.1 * (1 + 0.5 * t * (value - anchor))
        assert run.model[name][0] == pytest.approx(value, abs=2e-5)


def test_a_raw_transformation_equals_its_own_loop():
    def raw():
        return optax.chain(optax.clip(0.1), optax.lion(optax.linear_schedule(0.02, 0.0, 8)))

    run = sx.train(Regression(), batches(), model=MODEL, optimizer=raw())
    chex.assert_trees_all_close(run.model.layers, by_hand(raw()), atol=1e-6)
    assert "learning_rate" not in run.history


def test_a_raw_transformation_gets_the_loss_if_it_asks():
    run = sx.train(Probe(), optimizer=optax.polyak_sgd(max_learning_rate=10.0, f_min=-30.0))
    np.testing.assert_allclose(run.history["loss"][:3], [6, -30, -30])


def test_a_state_that_shares_the_parameters_buffers_trains():
    run = sx.train(Regression(), batches(), model=MODEL, optimizer=optax.contrib.prodigy())
    chex.assert_trees_all_close(run.model.layers, by_hand(optax.contrib.prodigy()), atol=1e-6)


def test_a_raw_transformation_takes_keys_for_what_it_injects():
    injected = optax.inject_hyperparams(optax.sgd)
    run = sx.train(Probe(), optimizer=injected(1.0), schedules={"learning_rate": ramp(0.01)})
    assert_descended(run.model["head"], 0.01 * T)
    assert "inject_hyperparams" in refusal(
        Probe(), optimizer=optax.sgd(0.1), schedules={"learning_rate": 0.1}
    )
    assert "bound twice" in refusal(
        Probe(), optimizer=injected(optax.constant_schedule(0.1)), schedules={"learning_rate": 0.1}
    )


def test_a_schedule_reaches_both_branches_of_a_switch():
    first, second = (optax.inject_hyperparams(optax.sgd)(rate) for rate in (1.0, 2.0))
    optimizer = switch_at(first, optax.chain(second, optax.scale(3.0)), step=3)
    run = sx.train(Probe(), optimizer=optimizer, schedules={"learning_rate": ramp(0.01)})
    assert_descended(run.model["head"], 0.01 * T * np.where(T > 3, 3, 1))
    np.testing.assert_array_equal(run.history["learning_rate"], np.float32(0.01 * T))


@pytest.mark.parametrize(
    ("groups", "optimizer", "words"),
    [
        (group("head"), optax.sgd(0.1), ["takes no param_groups (head)", "Rule(factory"]),
        (group("haed"), None, ["'haed' is empty", "backbone, head"]),
        ({"head": PathContains("head")}, None, ["dict of ParamGroups", "ParamGroup(where"]),
        (group("head", weight_decay=0.1), None, ["'head'", "sgd has no weight_decay"]),
        ({"all": ParamGroup(True, ratio=0)}, None, ["nothing to train"]),
        (group("head"), Rule(optax.lbfgs), ["'head' has a line search"]),
        (None, optax.adam, ["must be an OptimizerConfig", "optax.adam(1e-3)"]),
        (None, "adam", ["must be an OptimizerConfig", "'adam'"]),
    ],
)
def test_a_mistake_is_a_setup_error(groups, optimizer, words):
    message = refusal(Probe(groups=groups), optimizer=optimizer)
    for word in words:
        assert word in message
