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
)
from tests.optim.helpers import (
    HEAD,
    arrays,
    assert_close,
    bits,
    config,
    filled,
    fit,
    fit_optax,
    named,
    net,
    update,
    values,
    wavy,
)

GROUPED = (
    config("adamw", optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.1, gradient_clip_norm=1.0),
    {
        "norm": ParamGroup(PathContains("norm"), ratio=0),
        "head": ParamGroup(PathContains("head"), ratio=0.5, anchor="init"),
    },
)


def test_filter_jit_compiles_once_and_agrees_with_scan():
    @eqx.filter_jit
    @eqx.debug.assert_max_traces(max_traces=1)
    def step(model, optimizer):
        return optimizer.update(model, wavy(model))

    model, optimizer = start = net(), create_optimizer(net(), *GROUPED)
    for _ in range(3):
        model, optimizer = step(model, optimizer)
    assert optimizer.step == 3
    assert model.activation is jnp.tanh
    assert_close((model, optimizer), fit(*start, 3, wavy))


def test_an_ensemble_under_vmap_matches_solo_runs():
    def run(model):
        return fit(model, create_optimizer(model, *GROUPED), 5, wavy)[0]

    models = [net(0), net(1)]
    stack = jax.tree.map(lambda *xs: np.stack(xs) if eqx.is_array(xs[0]) else xs[0], *models)
    optimizers = eqx.filter_jit(eqx.filter_vmap(lambda m: create_optimizer(m, *GROUPED)))(stack)
    together, _ = eqx.filter_vmap(lambda m, o: fit(m, o, 5, wavy))(stack, optimizers)
    solo = eqx.filter_jit(run)
    for i, model in enumerate(models):
        assert_close({name: x[i] for name, x in values(together).items()}, solo(model))


def test_it_wraps_any_transformation_and_passes_keywords_on():
    model, wrt = net(), PathContains("head")
    optimizer = Optimizer(model, optax.polyak_sgd(), wrt)
    stepped, _ = optimizer.update(model, filled(model, 1), value=2.0)
    assert optimizer.wrt is wrt
    assert named(optimizer.params(model)).keys() == HEAD
    expected = {name: x - (name in HEAD) * 2 / 10 for name, x in values(model).items()}
    assert_close(stepped, expected)


def test_integers_and_layer_state_are_left_alone():
    model = {"norm": eqx.nn.BatchNorm(4, "batch", mode="batch"), "ids": jnp.arange(3)}
    optimizer = create_optimizer(model, config("adamw", weight_decay=0.5))
    stepped, _ = optimizer.update(model, filled(model, 1))
    changed = {name for name, leaf in named(stepped).items() if leaf is not named(model)[name]}
    assert changed == {"norm.weight", "norm.bias"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_master_copy_keeps_updates_too_small_for_the_dtype(dtype):
    start = np.float32([1, -1.5, 0.75])
    model = {"w": jnp.asarray(start, dtype), "wide": jnp.asarray(start)}
    optimizer = create_optimizer(model, config("adam", 2e-5))
    model, optimizer = fit(model, optimizer, 1000, lambda m: filled(m, 1))
    np.testing.assert_allclose(model["wide"], start - 0.02, atol=1e-4)
    assert bits(model["w"]) == bits(model["wide"].astype(dtype))
    assert bits(optimizer.params(model)["w"]) == bits(model["wide"])
    assert len(optimizer.master) == 1


def test_an_edit_to_a_narrow_leaf_wins_over_its_master_copy():
    model = jnp.ones(2, jnp.bfloat16)
    model, optimizer = create_optimizer(model, config("sgd", 1e-4)).update(model, model)
    np.testing.assert_allclose(optimizer.params(model.at[0].set(5)), [5, 0.9999], atol=1e-7)


def test_complex_parameters_descend_at_a_real_rate():
    target = np.complex64([1 + 2j, -3j])
    gradient = jax.grad(lambda z: jnp.sum(jnp.abs(z - target) ** 2))
    model = jnp.zeros(2, jnp.complex64)
    stepped, optimizer = fit(model, create_optimizer(model, config("sgd", 0.1)), 10, gradient)
    assert_close(stepped, target * (1 - 0.8**10))
    assert {leaf.dtype.name for leaf in values(optimizer.opt_state).values()} == {"float32"}

    adam = create_optimizer(model, config("adam", 0.1, gradient_clip_norm=1.0))
    assert_close(fit(model, adam, 300, gradient)[0], target, atol=1e-4)


def test_float64_parameters_keep_their_precision():
    with jax.enable_x64():
        model = net(dtype="float64")
        optimizer = create_optimizer(model, config("adamw", weight_decay=0.1))
        ours, optimizer = fit(model, optimizer, 20, wavy)
        assert_close(ours, fit_optax(model, optax.adamw(0.01, weight_decay=0.1), 20, wavy), 1e-14)
        assert float(current_learning_rate(optimizer)) == 0.01


def test_mixed_dtypes_each_keep_their_own_under_x64():
    with jax.enable_x64():
        names = ["bfloat16", "complex64", "float32", "float64"]
        model = {name: jnp.ones(2, name) for name in names}
        optimizer = create_optimizer(model, config("sgd", 0.25, gradient_clip_norm=100.0))
        stepped, _ = fit(model, optimizer, 2, lambda m: filled(m, 1))
        halved = {name: jnp.full(2, 0.5, name) for name in names}
    assert bits(stepped) == bits(halved)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: Optimizer(m, optax.lbfgs(0.1, linesearch=None)),
        lambda m: Optimizer(m, optax.contrib.dog()),
        lambda m: Optimizer(m, optax.contrib.mechanize(optax.sgd(1.0))),
        lambda m: Optimizer(m, switch_at(optax.contrib.dog(), optax.contrib.dog(), step=1)),
        lambda m: create_optimizer(m, Rule(optax.contrib.prodigy)),
        lambda m: create_optimizer(m, config("adamw"), {"g": ParamGroup(True, anchor="init")}),
        lambda m: create_optimizer(m, config("adamw"), {"g": ParamGroup(True, anchor=m)}),
    ],
    ids=["lbfgs", "dog", "mechanize", "switch", "prodigy", "anchor-init", "anchor-model"],
)
def test_a_model_and_its_optimizer_can_be_donated_together(build):
    model = {"w": jnp.ones(2), "narrow": jnp.ones(2, jnp.bfloat16), "weak": jnp.asarray(0.5)}
    optimizer = build(model)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((model, optimizer))]
    assert len(set(buffers)) == len(buffers)
    step = jax.jit(lambda m, o: o.update(m, filled(m, 1)), donate_argnums=(0, 1))
    stepped, _ = step(model, optimizer)
    assert model["w"].is_deleted()
    assert np.isfinite(stepped["w"]).all()


def test_gradients_that_do_not_fit_the_model_are_refused():
    model = net()
    optimizer, ones = create_optimizer(model, config()), filled(model, 1)
    with pytest.raises(ValueError, match="structure of the model"):
        update(model, optimizer, ones.head)
    with pytest.raises(ValueError, match=r"None at head\.bias"):
        update(model, optimizer, eqx.tree_at(lambda m: m.head.bias, ones, None))
    per_example = jax.tree.map(lambda x: np.stack([x, x]), arrays(model))
    with pytest.raises(ValueError, match=r"encoder\.weight has shape \(2, 4, 3\)"):
        update(model, optimizer, per_example)


def test_each_constructor_points_to_the_other():
    with pytest.raises(TypeError, match="create_optimizer"):
        Optimizer(net(), config())
    with pytest.raises(TypeError, match=r"Optimizer\(model, transformation\)"):
        create_optimizer(net(), optax.adam(0.1))
