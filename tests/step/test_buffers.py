"""Leaves that get no gradient by construction, and one array at two paths."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from jax import lax

import substrax_eqx as sx
from substrax_eqx import optim
from substrax_eqx.optim import OptimizerConfig, Rule

ADAMW = OptimizerConfig(optimizer_type="adamw", learning_rate=0.1, weight_decay=0.5)
MODEL = {"table": jnp.array([1.0, -2.0]), "w": jnp.array([0.5, 3.0])}
stop = lax.stop_gradient


def experiment(objective):
    class Custom(sx.Experiment):
        off: sx.Device[float] = 0.0

        def loss(self, model, batch):
            return objective(model["w"], model["table"], self.off).sum()

    return Custom()


def in_scan(w, table, off):
    return lax.scan(lambda h, _: (jnp.tanh(h * stop(table)), None), w, length=3)[0]


def as_scanned_slices(w, table, off):
    return lax.scan(lambda h, row: (h * stop(row), None), w, table)[0]


def in_an_unused_carry(w, table, off):
    def layer(carry, _):
        h, side = carry
        return (jnp.tanh(h), jnp.sin(side * table)), side

    return lax.scan(layer, (w, table), length=3)[0][0]


def in_a_solve(w, table, off):
    term = diffrax.ODETerm(lambda t, y, args: -y * args[0] * stop(args[1]))
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 0.2, 0.1, w, (w, table), max_steps=4).ys


BUFFERS = {
    "unused": lambda w, table, off: w**2,
    "stopped": lambda w, table, off: w * stop(table),
    "compared": lambda w, table, off: jnp.where(table > 0, w, 0),
    "jit": lambda w, table, off: jax.jit(lambda a, b: a * stop(b))(w, table),
    "checkpoint": lambda w, table, off: jax.checkpoint(lambda a, b: a * stop(b))(w, table),
    "cond": lambda w, table, off: lax.cond(off > 0, lambda: w * stop(table), lambda: w),
    "scan": in_scan,
    "scanned slices": as_scanned_slices,
    "unused carry": in_an_unused_carry,
    "diffrax": in_a_solve,
}
MERELY_ZERO = {
    "a Device weight of 0": lambda w, table, off: w + off * table,
    "a constant weight of 0": lambda w, table, off: w + 0.0 * table,
    "an input of zeros": lambda w, table, off: w + jnp.zeros(2) @ table,
    "a dead ReLU": lambda w, table, off: w + jax.nn.relu(table - 9),
    "a branch not taken": lambda w, table, off: lax.cond(off > 0, lambda: table, lambda: w),
    "a carry that starts at 0": lambda w, table, off: (
        w + off * lax.scan(lambda h, _: (h * table + 1, None), jnp.zeros(2), length=2)[0]
    ),
}


def listed(run):
    lines = [line for line in sx.binding_report(run).splitlines() if line.startswith("No gradient")]
    return [name for line in lines for name in line.removeprefix("No gradient").split()]


@pytest.mark.parametrize("name", [*BUFFERS, *MERELY_ZERO])
def test_the_report_lists_what_has_no_gradient_by_construction(name):
    objective = (BUFFERS | MERELY_ZERO)[name]
    run = sx.setup(experiment(objective), model=MODEL, optimizer=ADAMW, max_steps=1)
    assert listed(run) == (["table"] if name in BUFFERS else [])


def test_a_gradient_that_happens_to_be_zero_still_decays():
    objective = MERELY_ZERO["a Device weight of 0"]
    run = sx.train(experiment(objective), model=MODEL, optimizer=ADAMW, max_steps=3)
    np.testing.assert_allclose(run.model["table"], MODEL["table"] * 0.95**3, rtol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (ADAMW, {"ema": 0.5, "accum": 2}),
        (optax.chain(optax.add_decayed_weights(0.5), optax.add_noise(1.0, 0.5, 0)), {}),
        (Rule(optax.contrib.schedule_free_adamw, learning_rate=0.1, weight_decay=0.5), {}),
        (optim.switch_at(optax.adamw(0.1, weight_decay=0.5), optax.lbfgs(), step=2), {}),
    ],
    ids=["config", "noise", "schedule-free", "line search"],
)
def test_a_buffer_keeps_its_bits(optimizer, settings):
    squared = experiment(lambda w, table, off: (w * stop(table)) ** 2)
    run = sx.train(squared, model=MODEL, optimizer=optimizer, max_steps=3, **settings)
    for model in (run.model, run.eval_model):
        np.testing.assert_array_equal(model["table"], MODEL["table"])
        assert (model["w"] != MODEL["w"]).all()


class ByHand(sx.Experiment):
    def optimizers(self, model):
        return {"student": optim.create_optimizer(model[1], ADAMW)}

    def train_step(self, model, optimizers, batch):
        loss, grads = jax.value_and_grad(lambda m: (m["w"] * stop(m["table"])).sum())(model[1])
        student, optimizer = optimizers["student"].update(model[1], grads)
        return sx.Step((model[0], student), {"student": optimizer}, loss)


def test_manual_mode_spares_buffers_and_takes_a_target_that_is_the_same_arrays():
    run = sx.train(ByHand(), model=(MODEL, MODEL), max_steps=3)
    assert listed(run) == ["1.table"]
    np.testing.assert_array_equal(run.model[1]["table"], MODEL["table"])
    np.testing.assert_array_equal(run.model[0]["w"], MODEL["w"])
    assert (run.model[1]["w"] != MODEL["w"]).all()


class Heads(sx.Experiment):
    """Each batch names the head that it trains."""

    def loss(self, model, batch):
        return sum((model[name] ** 2 * value).sum() for name, value in batch.items())


def test_a_head_that_a_step_does_not_use_is_skipped_as_in_pytorch():
    torch = pytest.importorskip("torch")
    order = ["w", "table", "table", "w", "table"]
    weights = {name: torch.tensor(np.array(x), requires_grad=True) for name, x in MODEL.items()}
    reference = torch.optim.SGD(weights.values(), lr=0.1, momentum=0.9, weight_decay=0.5)
    for name in order:
        reference.zero_grad()
        (weights[name] ** 2).sum().backward()
        reference.step()

    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))
    loader = [{name: np.ones(2)} for name in order]
    run = sx.train(Heads(), loader, model=MODEL, optimizer=optimizer)
    for name, expected in weights.items():
        np.testing.assert_allclose(run.model[name], expected.detach(), rtol=1e-5)
    # One micro-batch that reaches a head is enough for the step.
    both = sx.train(Heads(), loader[:2], model=MODEL, optimizer=optax.sgd(0.1), accum=2)
    np.testing.assert_allclose(both.model["w"], MODEL["w"] * 0.9, rtol=1e-6)


@pytest.mark.parametrize("kind", ["config", "raw", "transformation"])
def test_the_adapter_leaves_non_trainable_alone(kind):
    model = {"table": paramax.NonTrainable(MODEL["table"]), "w": MODEL["w"]}
    grads = jax.tree.map(jnp.ones_like, model)
    if kind == "transformation":
        transformation = optim.create_transformation(model, ADAMW)
        updates, _ = transformation.update(grads, transformation.init(model), model)
        moved = eqx.apply_updates(model, updates)
    elif kind == "raw":
        moved, _ = optim.Optimizer(model, optax.adamw(0.1, weight_decay=0.5)).update(model, grads)
    else:
        moved, _ = optim.create_optimizer(model, ADAMW).update(model, grads)
    np.testing.assert_array_equal(moved["table"].tree, MODEL["table"])
    np.testing.assert_allclose(moved["w"], MODEL["w"] * 0.95 - 0.1, rtol=1e-5)


BOTH = experiment(lambda w, table, off: w * table**2)


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_one_array_at_two_trained_paths_is_refused(convert):
    tied = dict.fromkeys(MODEL, convert(MODEL["w"]))
    with pytest.raises(sx.SetupError, match=r"table and w are one array.*nn\.Shared.*jnp\.copy"):
        sx.setup(BOTH, model=tied, max_steps=1)
    sx.setup(BOTH, model=tied | {"w": jnp.copy(tied["w"])}, max_steps=1)


def test_no_tie_can_be_meant():
    tied = dict.fromkeys(MODEL, MODEL["w"])
    only_w = OptimizerConfig(learning_rate=0.1, wrt=optim.PathContains("w"))
    sx.setup(BOTH, model=tied, optimizer=only_w, max_steps=1)
    sx.setup(experiment(BUFFERS["stopped"]), model=tied, max_steps=1)

    ones = jnp.ones(1 << 17)  # Large enough to be donated.
    run = sx.train(BOTH, model=dict.fromkeys(MODEL, ones), optimizer=optax.sgd(0.25), max_steps=1)
    assert (run.model["w"][0], run.model["table"][0], ones[0]) == (0.75, 0.5, 1)
