import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from substrax_eqx.optim import ParamGroup, PathContains, create_transformation
from tests.optim.helpers import (
    arrays,
    assert_close,
    bits,
    config,
    filled,
    fit_optax,
    net,
    scan,
    values,
    wavy,
)


def test_with_unit_gradients_adams_step_is_the_schedule():
    schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, 5, 20, 0.001)
    params = {"w": jnp.zeros(())}

    def follows(transformation):
        def step(state):
            updates, state = transformation.update({"w": jnp.ones(())}, state, params)
            return (state,), -updates["w"]

        _, steps = scan(step, (transformation.init(params),), 20)
        # Adam's bias correction is itself good to about 1e-5 in float32.
        return np.allclose(steps, schedule(np.arange(20)), rtol=1e-4, atol=0)

    assert follows(create_transformation(params, config("adam", schedule)))
    assert not follows(optax.chain(optax.scale_by_schedule(schedule), optax.adam(1.0)))


def test_adam_equals_plain_adam_to_the_bit():
    def run(transformation):
        params = jnp.linspace(-1, 1, 4)
        state = transformation.init(params)
        for _ in range(20):
            updates, state = transformation.update(wavy(params), state, params)
            params = params + updates
        return bits(params)

    assert run(create_transformation(jnp.zeros(4), config())) == run(optax.adam(0.01))
    assert run(optax.inject_hyperparams(optax.adam)(0.01)) != run(optax.adam(0.01))


@pytest.mark.parametrize(
    ("option", "clip"),
    [("gradient_clip_norm", optax.clip_by_global_norm), ("gradient_clip_value", optax.clip)],
)
def test_clipping_comes_before_the_rule(option, clip):
    model = net()
    ours = create_transformation(model, config("sgd", momentum=0.9, **{option: 0.3}))
    plain = optax.chain(clip(0.3), optax.sgd(0.01, 0.9))
    assert_close(fit_optax(model, ours, 10, wavy), fit_optax(model, plain, 10, wavy))


def test_untrained_leaves_get_an_update_that_changes_no_bit():
    model = eqx.tree_at(lambda m: m.encoder.bias, net(), jnp.asarray([-0.0, 0.0, 1, 2]))
    adamw = config("adamw", weight_decay=0.5, wrt=~PathContains("norm"))
    groups = {"g": ParamGroup(PathContains("encoder"), ratio=0)}
    stepped = fit_optax(model, create_transformation(model, adamw, groups), 3, wavy)
    changed = {name for name, value in bits(stepped).items() if value != bits(model)[name]}
    assert changed == {"head.weight", "head.bias"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_do_not_narrow_b2_or_eps(dtype):
    """In bfloat16 b2 would be 1, and in float16 eps would be 0: either gives NaN."""
    params = {"w": jnp.zeros(2, dtype)}
    transformation = create_transformation(params, config("adam", 0.125))
    updates, _ = transformation.update(
        {"w": jnp.asarray([0, 1], dtype)}, transformation.init(params), params
    )
    assert eqx.apply_updates(params, updates)["w"].dtype == dtype
    assert updates["w"].tolist() == [0, -0.125]


def test_a_float64_schedule_does_not_promote_float32_parameters():
    with jax.enable_x64():
        model = net()
        rate = config("sgd", lambda count: jnp.asarray(0.5, jnp.float64))
        stepped = fit_optax(model, create_transformation(model, rate), 2, lambda m: filled(m, 1))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(arrays(stepped))} == {"float32"}
    assert_close(stepped, {name: x - 1 for name, x in values(model).items()})
