import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import substrax_eqx as sx
from substrax_eqx.examples import fashion_mnist, gan
from substrax_eqx.optim import Optimizer, Rule
from tests.benchmarks.workloads import transformer
from tests.common import Regression, Stateful, batches, mlp, squared_error

BF16 = {"precision": "bfloat16"}
# By default XLA may skip a rounding that is followed by a widening.
ALWAYS_ROUNDED = BF16 | {"compiler_options": {"xla_allow_excess_precision": False}}


def product_types(run):
    """The operands' dtypes, in every matmul and convolution of training and of validation."""
    programs = [run._plan.training.for_block(run._plan.data.source.first)]
    programs += [
        p for kind in run._plan.evaluator.programs._programs.values() for p in kind.values()
    ]
    text = "\n".join(program._lowered.as_text() for program in programs)
    text = re.sub(r".*HIGHEST.* -> tensor<f32>", "", text)  # The norm of the gradient.
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.* : \((.*)\) ->", text)
    return {dtype for line in lines for dtype in re.findall(r"[<x]([a-w]+\d+)>", line)}


def float_dtypes(tree):
    return {x.dtype.name for x in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))}


class Text(sx.Experiment):
    def build_model(self, key):
        return transformer(1, 16, 4, 8, 32).build(key)

    def loss(self, model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(
            jax.vmap(model)(batch[:, :-1]), batch[:, 1:]
        ).mean()


def cnn():
    rng = np.random.default_rng(0)
    loader = [{"image": rng.integers(256, size=(8, 28, 28), dtype=np.uint8), "label": np.arange(8)}]
    return fashion_mnist.FashionMNIST(channels=4, width=8), loader, {"val": loader}


def text():
    loader = [np.random.default_rng(0).integers(32, size=(4, 9))]
    return Text(), loader, {"val": loader, "max_epochs": 8}


def players():
    return gan.GAN(width=8, critic_steps=1, max_steps=8), [gan.mixture(16)], {}


@pytest.mark.slow
@pytest.mark.parametrize("case", [cnn, text, players])
def test_an_unchanged_experiment(case):
    experiment, loader, settings = case()
    narrow, wide = (sx.setup(experiment, loader, **settings, **more) for more in (BF16, {}))
    assert (product_types(narrow), product_types(wide)) == ({"bf16"}, {"f32"})


@pytest.mark.slow
@pytest.mark.parametrize("case", [players, cnn, text])
def test_it_trains_as_in_float32(case):
    experiment, loader, settings = case()
    narrow, wide = (sx.train(experiment, loader, **settings, **more) for more in (BF16, {}))
    assert float_dtypes((narrow.model, narrow.state, narrow.optimizer)) == {"float32"}
    for name in {"loss", "val/loss"} & {*wide.history}:
        np.testing.assert_allclose(narrow.history[name], wide.history[name], rtol=0.05)
        assert (narrow.history[name] != wide.history[name]).any()


@jax.custom_vjp
def with_vjp(w, x):
    return w @ x


with_vjp.defvjp(
    lambda w, x: (w @ x, (w, x)), lambda saved, g: (jnp.outer(g, saved[1]), g @ saved[0])
)


@jax.custom_jvp
def with_jvp(w, x):
    return w @ x


with_jvp.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))


@eqx.filter_custom_vjp
def with_filtered_vjp(w, x):
    return w @ x


with_filtered_vjp.def_fwd(lambda _, w, x: (w @ x, None))
with_filtered_vjp.def_bwd(lambda _, g, perturbed, w, x: g[:, None] @ x[None])

HIDING_PLACES = {
    "scan": lambda w, x: lax.scan(lambda h, _: (jnp.tanh(w @ h), None), x, length=2)[0],
    "remat": jax.checkpoint(lambda w, x: jnp.tanh(w @ jnp.tanh(w @ x))),
    "cond": lambda w, x: lax.cond(w[0, 0] > 0, jnp.matmul, lambda w, x: x @ w, w, x),
    "while": lambda w, x: (
        w @ lax.while_loop(lambda h: h @ h > 0.1, lambda h: 0.1 * lax.stop_gradient(w) @ h, x)
    ),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "filter_custom_vjp": with_filtered_vjp,
    "attention": lambda w, x: jax.nn.dot_product_attention(*[(w * x)[:, None]] * 3)[0, 0],
    "hessian": lambda w, x: jax.hessian(lambda x: jnp.tanh(w @ x).sum())(x)[0],
}


class Hiding(sx.Experiment):
    place: sx.GraphConst[str]

    def build_model(self, key):
        return jax.random.normal(key, (3, 3))

    def loss(self, model, batch):
        return (jax.vmap(HIDING_PLACES[self.place], (None, 0))(model, batch["x"]) ** 2).mean()


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_products_are_found_wherever_they_are(place):
    run = sx.setup(Hiding(place=place), batches(), val=batches(1), **BF16)
    assert product_types(run) == {"bf16"}


def test_a_product_can_ask_for_the_highest_precision():
    class Exact(Regression):
        def metrics(self, model, batch):
            position, frequency = jnp.array([1001.0]), jnp.ones(1)
            with jax.default_matmul_precision("highest"):
                in_context = position @ frequency
            return {
                "plain": position @ frequency,
                "asked": jnp.dot(position, frequency, precision="highest"),
                "in context": in_context,
            }

    found = sx.setup(Exact(), batches(), **ALWAYS_ROUNDED).evaluate(batches(1))
    assert (found["plain"], found["asked"], found["in context"]) == (1000, 1001, 1001)
    with jax.default_matmul_precision("highest"):
        assert product_types(sx.setup(Regression(), batches(), **BF16)) == {"bf16"}


def test_linear_solves_stay_accurate():
    matrix, solution = np.float32([[2.001, 1], [1, 3.003]]), np.float32([1.001, -2.003])

    class Solving(Regression):
        def forward(self, model, batch):
            return jax.scipy.sparse.linalg.cg(lambda x: batch[0] @ x, batch[1])[0]

    found = sx.setup(Solving(), batches(), **ALWAYS_ROUNDED).predict([(matrix, matrix @ solution)])
    np.testing.assert_allclose(found, solution, rtol=1e-5)


def test_a_step_equals_one_that_is_cast_by_hand():
    class Linear(Regression):
        def build_model(self, key):
            return jax.random.normal(key, (3,))

        def loss(self, model, batch):
            return ((batch["x"] @ model - batch["y"]) ** 2).mean()

    def rounded(x):
        return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)

    ((x, y),) = (batch.values() for batch in batches(1))
    start = sx.setup(Linear(), batches(1), **BF16)
    errors = rounded(rounded(x) @ rounded(start.model)) - y
    gradient = rounded(rounded(2 * errors / len(y)) @ rounded(x))
    run = sx.train(Linear(), batches(1), **ALWAYS_ROUNDED)
    np.testing.assert_allclose(run.history["loss"], (errors**2).mean(), rtol=1e-6)
    np.testing.assert_allclose(run.model, start.model - 0.1 * gradient, rtol=1e-6)
    assert not np.allclose(sx.train(Linear(), batches(1)).model, run.model, rtol=1e-5)


def test_targets_are_never_rounded():
    class Echo(Regression):
        def forward(self, model, batch):
            return batch["y"] + 0 * super().forward(model, batch)

    grid = np.linspace(0, 1, 10_000, dtype=np.float32)
    loader = [{"x": np.ones((len(grid), 3), np.float32), "y": grid}]
    np.testing.assert_array_equal(sx.setup(Echo(), loader, **BF16).predict(loader), grid)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_a_batch_of_any_float_dtype_meets_a_convolution(dtype):
    class Convolving(Regression):
        def build_model(self, key):
            return eqx.nn.Conv1d(1, 2, 2, key=key)

        def loss(self, model, batch):
            return jax.vmap(model)(batch).var()

    loader = [np.ones((4, 1, 5), dtype)]
    assert product_types(sx.setup(Convolving(), loader, val=loader, **BF16)) == {"bf16"}


def test_updates_too_small_for_bfloat16_add_up():
    settings = {"optimizer": Rule(optax.sign_sgd, learning_rate=2e-5), "max_epochs": 4}
    start = sx.setup(Regression(), batches(1), **settings, **BF16)
    moved = abs(start.train().model.layers[0].weight - start.model.layers[0].weight)
    np.testing.assert_allclose(moved, 8e-5, rtol=0.01)


@pytest.mark.slow
def test_with_accumulation_layer_state_and_fsdp():
    settings = {"accum": 2, "val": batches(1), **BF16}
    start = sx.setup(Stateful(), batches(), mesh="all", fsdp=True, **settings)
    assert product_types(start) == {"bf16"}
    run = start.train()
    assert float_dtypes(run.state) == {"float32"}
    chex.assert_trees_all_close(
        run.history, sx.train(Stateful(), batches(), **settings).history, rtol=0.02
    )


@pytest.mark.slow
def test_a_stacked_sweep():
    runs = sx.sweep(Regression(), batches(), {"seed": [0, 1]}, parallel=2, **ALWAYS_ROUNDED)
    alone, wide = (
        sx.train(Regression(), batches(), seed=1, **more) for more in (ALWAYS_ROUNDED, {})
    )
    chex.assert_trees_all_close(runs[1].history, alone.history, rtol=1e-5)
    assert not np.allclose(runs[1].history["loss"], wide.history["loss"], rtol=1e-4)


def test_integer_and_complex_products_are_left_alone():
    class Exact(Regression):
        def metrics(self, model, batch):
            whole, turned = jnp.full(2, 1001), jnp.full(2, 1.001j)
            return {"whole": whole @ whole, "turned": abs(turned @ turned)}

    found = sx.setup(Exact(), batches(), **BF16).evaluate(batches(1))
    assert (found["whole"], found["turned"]) == pytest.approx((2 * 1001**2, 2 * 1.001**2))


@pytest.mark.parametrize("is_manual", [False, True])
def test_an_optimizer_s_own_products_stay_float32(is_manual):
    class Elementwise(Regression):
        def loss(self, model, batch):
            return (model.layers[0].weight ** 2).sum()

    class Stepping(Elementwise):
        def optimizers(self, model):
            return {"muon": Optimizer(model, optax.contrib.muon(0.1))}

        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(self.loss)(model, batch)
            model, muon = optimizers["muon"].update(model, grads)
            return sx.Step(model, {"muon": muon}, loss)

    if is_manual:
        run = sx.setup(Stepping(), batches(), **BF16)
    else:
        run = sx.setup(Elementwise(), batches(), optimizer=optax.contrib.muon(0.1), **BF16)
    assert product_types(run) == {"f32"}


def test_a_model_in_bfloat16_comes_back_in_it():
    model = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16) if eqx.is_array(x) else x, mlp(jax.random.key(0))
    )
    run = sx.train(Regression(), batches(), model=model, **BF16)
    assert float_dtypes(run.model) == {"bfloat16"}
    assert squared_error(run.model, batches()[0]) < squared_error(model, batches()[0]) / 2
