import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from substrax_eqx.optim import (
    EXCLUDE_BIAS_AND_NORM_SCALE,
    ParamGroup,
    PathContains,
    Rule,
    Where,
    create_optimizer,
    current_learning_rate,
    group_masks,
)
from tests.optim.helpers import (
    ALL,
    ENCODER,
    HEAD,
    assert_close,
    bits,
    config,
    distance,
    filled,
    fit,
    fit_optax,
    loss,
    named,
    net,
    taken,
    values,
    wavy,
)

encoder, head = PathContains("encoder"), PathContains("head")
FROZEN = {"encoder": ParamGroup(encoder, ratio=0)}
RAMP = optax.linear_schedule(0.1, 0.5, 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_grouped_clipped_adamw_follows_pytorch(dtype):
    record = json.loads((Path(__file__).parent / "reference/torch_adamw.json").read_text())[dtype]
    assert 10 < record["clipped_steps"] < 90
    x, y = np.array(record["x"], dtype), np.array(record["y"], dtype)
    leaves = [np.array(record["start"][name], dtype) for name in values(net())]
    model = jax.tree.unflatten(jax.tree.structure(net()), [*leaves, jnp.tanh])
    groups = {
        "frozen": ParamGroup(Where(lambda m: m.head.bias), ratio=0),
        "encoder": ParamGroup(encoder, learning_rate=2e-3, weight_decay=0.3),
    }
    gradient = eqx.filter_grad(lambda m: jnp.mean((jax.vmap(m)(x) - y) ** 2))

    def trained(clip):
        options = {"weight_decay_filter": EXCLUDE_BIAS_AND_NORM_SCALE, "gradient_clip_norm": clip}
        adamw = config("adamw", 1e-2, b2=record["b2"], weight_decay=0.1, **options)
        with jax.enable_x64(dtype == "float64"):
            return fit(model, create_optimizer(model, adamw, groups), 100, gradient)[0]

    expected = {name: np.array(value, dtype) for name, value in record["end"].items()}
    assert_close(trained(0.3), expected, atol=1e-5)
    assert distance(trained(1e3), expected) > 1e-2


def test_masks_partition_wrt_and_the_first_group_wins():
    groups = {"bias": ParamGroup(PathContains("bias")), "head": ParamGroup(head)}
    masks = group_masks(net(), config(wrt=~encoder), groups)
    assert {name: taken(mask) for name, mask in masks.items()} == {
        "bias": {"head.bias"},
        "head": {"head.weight"},
        "default": {"norm.weight"},
    }
    assert all(named(mask).keys() == ALL - ENCODER for mask in masks.values())


@pytest.mark.parametrize(
    "base",
    [
        config("lamb", weight_decay=0.1),
        Rule(optax.contrib.muon, learning_rate=0.01),
        Rule(optax.contrib.prodigy, learning_rate=1.0),
    ],
    ids=["lamb", "muon", "prodigy"],
)
def test_the_default_group_may_be_empty(base):
    model = net()
    optimizer = create_optimizer(model, base, {"all": ParamGroup(True, rule="sgd")})
    stepped, optimizer = fit(model, optimizer, 2, lambda m: filled(m, 1))
    rate = float(current_learning_rate(optimizer))
    assert_close(stepped, {name: x - 2 * rate for name, x in values(model).items()})
    assert all(np.isfinite(leaf).all() for leaf in values(optimizer).values())


@pytest.mark.parametrize(
    ("base", "options", "rate"),
    [
        (0.1, {}, 0.1),
        (0.1, {"ratio": 0.5}, 0.05),
        (0.1, {"learning_rate": 0.3}, 0.3),
        (RAMP, {"ratio": 0.5}, 0.1),
        (0.1, {"rule": Rule(optax.sgd)}, 0.1),
        (0.1, {"rule": Rule(optax.sgd, learning_rate=0.7)}, 0.7),
        (0.1, {"rule": Rule(optax.sgd, learning_rate=RAMP)}, 0.2),
        (0.1, {"rule": Rule(optax.sgd, learning_rate=0.7), "learning_rate": 0.3}, 0.3),
        (0.1, {"rule": Rule(optax.sgd, learning_rate=0.7), "ratio": 0.5}, 0.05),
        (0.1, {"rule": Rule(optax.sgd, learning_rate=RAMP), "ratio": 0.5}, 0.05),
    ],
)
def test_the_rate_of_a_groups_second_step(base, options, rate):
    model, ones = net(), filled(net(), 1)
    optimizer = create_optimizer(model, config("sgd", base), {"g": ParamGroup(head, **options)})
    first, optimizer = optimizer.update(model, ones)
    second, optimizer = optimizer.update(first, ones)
    np.testing.assert_allclose(first.head.bias - second.head.bias, rate, atol=1e-6)
    np.testing.assert_allclose(current_learning_rate(optimizer, "g"), rate, rtol=1e-6)


def test_each_group_follows_its_own_rule():
    model = net()
    groups = {
        "encoder": ParamGroup(encoder, rule="sgd", ratio=2),
        "head": ParamGroup(head, rule=Rule(optax.lion, b1=0.5), weight_decay=0.7),
        "norm": ParamGroup(PathContains("norm"), rule=Rule(optax.scale, step_size=-0.03)),
    }
    optimizer = create_optimizer(model, config("adamw", weight_decay=0.1), groups)
    ours, _ = fit(model, optimizer, 10, wavy)
    plain = {
        "encoder": optax.sgd(0.02),
        "head": optax.lion(0.01, b1=0.5, weight_decay=0.7),
        "norm": optax.sgd(0.03),
    }
    labelled = optax.partition(plain, lambda p: {name: name.split(".")[0] for name in p})
    assert_close(ours, fit_optax(values(model), labelled, 10, wavy))


@pytest.mark.parametrize(
    ("options", "groups"),
    [({}, FROZEN), ({}, {"g": ParamGroup(encoder, learning_rate=0)}), ({"wrt": ~encoder}, None)],
    ids=["ratio", "learning_rate", "wrt"],
)
def test_frozen_leaves_keep_their_bits_and_have_no_state(options, groups):
    odd = np.float32([-0.0, 1e-42, np.inf, 1])
    model = eqx.tree_at(lambda m: m.encoder.bias, net(), jnp.asarray(odd))
    optimizer = create_optimizer(model, config("adamw", weight_decay=0.5, **options), groups)
    stepped, optimizer = fit(model, optimizer, 3, lambda m: filled(m, 1))
    assert bits(stepped.encoder) == bits(model.encoder)
    assert distance(stepped.head, model.head) > 0.01
    moments = sum(leaf.size for leaf in jax.tree.leaves(optimizer) if leaf.ndim)
    assert moments == 2 * (4 + 8 + 2)


def test_the_clip_norm_spans_the_groups_and_leaves_out_frozen_leaves():
    model = net()
    groups = FROZEN | {"head": ParamGroup(head, ratio=2)}
    optimizer = create_optimizer(model, config("sgd", 0.1, gradient_clip_norm=1.0), groups)
    grads = eqx.tree_at(lambda m: m.encoder, filled(model, 1), filled(model.encoder, np.nan))
    step = 0.1 / np.sqrt(4 + 8 + 2)
    moves = dict.fromkeys(ENCODER, 0) | dict.fromkeys(HEAD, 2 * step) | {"norm.weight": step}
    expected = {name: x - moves[name] for name, x in values(model).items()}
    assert_close(optimizer.update(model, grads)[0], expected)


def test_partition_spares_the_gradient_of_frozen_leaves():
    model = net()

    def products(optimizer):
        trained, rest = optimizer.partition(model)
        gradient = jax.grad(lambda trained: loss(eqx.combine(trained, rest)))
        program = jax.make_jaxpr(lambda t: eqx.filter(optimizer.update(model, gradient(t)), False))
        return str(program(trained)).count("dot_general")

    # Two forward, two for the weights, and one to pass back through the head.
    assert products(create_optimizer(model, config())) == 5
    assert products(create_optimizer(model, config(), FROZEN)) == 4
    assert products(create_optimizer(model, config(wrt=head))) == 3


@pytest.mark.parametrize("anchor", ["zero", "init", net(1)], ids=["zero", "init", "model"])
def test_decay_toward_an_anchor_follows_the_closed_form(anchor):
    """Under a unit gradient Adam's direction is 1, so w <- w - rate (1 + decay (w - anchor))."""
    model, rate, decay, steps = net(), 0.05, 2.0, 20
    base = config("adamw", 0.1, b1=0, b2=0, weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE)
    groups = {"head": ParamGroup(head, ratio=0.5, weight_decay=decay, anchor=anchor)}
    stepped, _ = fit(model, create_optimizer(model, base, groups), steps, lambda m: filled(m, 1))

    start = np.float64(model.head.weight)
    target = {"zero": 0, "init": start}[anchor] if isinstance(anchor, str) else anchor.head.weight
    rest = np.float64(target) - 1 / decay
    expected = rest + (start - rest) * (1 - rate * decay) ** steps
    np.testing.assert_allclose(stepped.head.weight, expected, atol=1e-6, rtol=0)
    np.testing.assert_allclose(stepped.head.bias, model.head.bias - rate * steps, atol=1e-6)


def test_the_starting_weights_are_still_the_anchor_after_a_restore(tmp_path):
    start, moved, zeros = net(0), net(1), filled(net(), 0)
    arguments = config("adamw", 0.1, weight_decay=0.5), {"g": ParamGroup(True, anchor="init")}
    eqx.tree_serialise_leaves(tmp_path / "state", create_optimizer(start, *arguments))
    optimizer = eqx.tree_deserialise_leaves(tmp_path / "state", create_optimizer(moved, *arguments))
    expected = jax.tree.map(lambda w, a: w - 0.05 * (w - a), values(moved), values(start))
    assert_close(optimizer.update(moved, zeros)[0], expected)


def test_anchored_decay_is_outside_the_trust_ratio_of_lamb():
    model, anchor, ones = net(0), net(1), filled(net(), 1)
    groups = {"g": ParamGroup(True, anchor=anchor, weight_decay=0.5)}
    ours, _ = create_optimizer(model, config("lamb", 0.1), groups).update(model, ones)
    undecayed = fit_optax(model, optax.lamb(0.1, eps=1e-8), 1, lambda _: ones)
    trees = map(values, (undecayed, model, anchor))
    assert_close(ours, jax.tree.map(lambda u, w, a: u - 0.05 * (w - a), *trees))


def group(**options):
    return {"g": ParamGroup(head, **options)}


@pytest.mark.parametrize(
    ("base", "groups", "message"),
    [
        (config(), {"g": ParamGroup(PathContains("tail"))}, "'g' is empty.*encoder.weight"),
        (config(), {"all": ParamGroup(True), **group()}, "'g' is empty: earlier groups"),
        (config(wrt=encoder), group(), "'g' is empty"),
        (config(), {"default": ParamGroup(head)}, "cannot name a group"),
        (config(), {"a.b": ParamGroup(head)}, "cannot name a group"),
        (config(), {"g": ParamGroup(True, ratio=0)}, "nothing to train"),
        (config(learning_rate=RAMP), group(learning_rate=0.1), "ratio= instead"),
        (config(), group(weight_decay=0.1), "adam has no weight_decay"),
        (config(), group(anchor="init"), "adam has no weight_decay"),
        (config("adamw"), group(anchor=net().head), "model's tree and shapes"),
        (Rule(optax.adafactor), group(ratio=0.5), "no learning_rate"),
        (Rule(optax.adafactor), group(rule="adam"), "adam needs learning_rate"),
        (config(), group(rule=Rule(optax.scale, step_size=1), ratio=2), "no learning_rate"),
        (Rule(optax.adadelta, weight_decay=0.1), group(anchor="init"), "anchor.*learning_rate"),
        (Rule(optax.adabelief, learning_rate=0.1), group(anchor="init"), "anchor.*weight_decay"),
        (Rule(optax.lbfgs), group(), "line search"),
        (
            config("adamw", weight_decay_filter=EXCLUDE_BIAS_AND_NORM_SCALE),
            group(rule=Rule(optax.novograd, weight_decay=0.1)),
            "takes no mask",
        ),
    ],
)
def test_groups_that_do_not_fit_are_refused(base, groups, message):
    with pytest.raises(ValueError, match=message):
        create_optimizer(net(), base, groups)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1, "learning_rate": 1}, "not both"),
        ({"ratio": -1}, "zero or positive"),
        ({"weight_decay": np.nan}, "zero or positive"),
        ({"anchor": "start"}, "'zero', 'init' or a model"),
        ({"rule": "lion"}, "Unknown optimizer type"),
        ({"rule": Rule(optax.sgd, gradient_clip_norm=1.0)}, "span all groups"),
        ({"rule": Rule(optax.sgd, wrt=head)}, "span all groups"),
    ],
)
def test_a_bad_group_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ParamGroup(head, **options)


def test_a_group_takes_a_filter_and_a_mapping_takes_groups():
    with pytest.raises(TypeError, match="PathContains"):
        ParamGroup("head")
    with pytest.raises(TypeError, match="must be a ParamGroup"):
        create_optimizer(net(), config(), {"g": head})
