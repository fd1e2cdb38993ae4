import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from tests.common import NormDropout, Regression, Stateful, batches, squared_error, xla_compiles


def variant(base=Regression, **members):
    return type(base)("Variant", (base,), {"__module__": __name__, **members})()


def refused(experiment, message, **settings):
    with xla_compiles() as compiled, pytest.raises(sx.SetupError, match=message):
        sx.setup(experiment, batches(), **settings)
    assert not any("__call__" in name for name in compiled)


class Probe(Regression):
    def loss(self, model, batch, *, key, step, training, state):
        assert state is None and type(training) is bool
        terms = {"draw": jax.random.uniform(key), "step": step, "training": training}
        return sx.Loss(squared_error(model, batch), terms=terms)


def documented_draws(seed, count):
    _, key = jax.random.split(jax.random.key(seed))
    root = jax.random.fold_in(key, 0)
    return np.array([jax.random.uniform(jax.random.fold_in(root, i)) for i in range(count)])


def test_keywords_in_training_and_in_evaluation():
    run = sx.train(Probe(), batches(), seed=3, val=batches(2), val_every=4)
    history = run.history
    np.testing.assert_array_equal(history["loss/draw"], documented_draws(3, 8))
    np.testing.assert_array_equal(history["loss/step"], np.arange(1, 9))
    np.testing.assert_array_equal(history["loss/training"], np.ones(8))
    np.testing.assert_array_equal(history["val/loss/step"], [4, 8])
    np.testing.assert_array_equal(history["val/loss/training"], [0, 0])
    first, second = history["val/loss/draw"]
    assert first == second == run.evaluate(batches(2))["loss/draw"]
    assert first != run.evaluate(batches(1))["loss/draw"], "each batch has its own key"


def test_each_micro_batch_has_its_own_key():
    history = sx.train(Probe(), batches(), seed=4, accum=2).history
    expected = documented_draws(4, 8).reshape(4, 2).mean(1)
    np.testing.assert_allclose(history["loss/draw"], expected, rtol=1e-6)
    np.testing.assert_array_equal(history["loss/step"], [1, 2, 3, 4])


def test_an_override_passes_on_the_keywords_of_its_base():
    class Child(Stateful):
        def loss(self, model, batch, **keywords):
            assert keywords.keys() == {"key", "state"}
            return super().loss(model, batch, **keywords)

    sx.setup(Child(), batches())


def test_hooks_and_helpers_may_be_transformed():
    class Transformed(Regression):
        def _term(self, carry, x):
            return carry + self.scale * x, None

        @eqx.filter_jit
        def loss(self, model, batch, *, key):
            errors = (jax.vmap(model)(batch["x"]) - batch["y"]) ** 2
            return jax.lax.scan(self._term, jnp.float32(0), errors)[0] / len(errors)

    losses = [sx.train(e(scale=2.0), batches()).history["loss"] for e in (Transformed, Regression)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("metric", "metrics"),
        ("optimiser", "optimizer"),  # Although the base class has an `optimizer`.
        ("configure_optimizers", "optimizer"),
        ("build_optimizer", "optimizer"),
        ("compute_metrics", "metrics"),
        ("schedule", "schedules"),
        ("param_group", "param_groups"),
        ("finalise_metrics", "finalize_metrics"),
    ],
)
def test_a_misspelt_hook(name, hook):
    refused(variant(**{name: lambda self: {}}), f"Variant.{name} is not a hook.*mean '{hook}'")


def test_a_helper_that_a_hook_calls_may_have_any_name():
    class Helped(Regression):
        def metric(self, batch):
            return batch["y"].mean()

        def loss(self, model, batch):
            return self.metric(batch)

        def print_metrics(self): ...

    sx.setup(Helped(), batches())


def test_a_getter_and_a_helper_of_forward_are_no_misspelt_hooks():
    class Helped(Regression):
        def get_metrics(self, run): ...

        def schedule(self, x):
            return x

        def forward(self, model, batch):
            return self.schedule(batch["x"])

    sx.setup(Helped(), batches())
    refused(variant(get_optimizer=lambda self: {}), "Did you mean 'optimizer'")


def test_a_hook_in_a_mixin_that_the_default_would_shadow():
    class Decayed:
        def schedules(self):
            return {"scale": 0.5}

    class Late(Regression, Decayed):
        pass

    class Early(Decayed, Regression):
        pass

    refused(Late(), r"Decayed\.schedules would never be called.*List Decayed before")
    assert sx.setup(Early(), batches()).experiment.scale == 0.5


def test_required_hooks():
    model = Regression().build_model(jax.random.key(0))
    refused(sx.Experiment(), r"must define build_model\(\) unless model=")
    refused(variant(sx.Experiment, loss_fn=lambda s, m, b: 0), r"loss\(\).*loss_fn", model=model)
    run = sx.setup(variant(sx.Experiment, loss=lambda s, m, b: 0.0), batches(), model=model)
    with pytest.raises(sx.SetupError, match=r"forward\(\) to predict"):
        run.predict(batches())


def test_optimizers_without_train_step_is_not_ignored():
    refused(variant(optimizers=lambda self, model: optax.sgd(1.0)), "train_step")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda self, model: 0}, r"loss must be .*\(self, model, batch\)"),
        ({"loss": lambda self, model, key: 0}, r"loss must be .*\(self, model, batch\), then"),
        ({"loss": lambda self, model, state, batch: 0}, r"loss must be .*model, batch\)"),
        ({"loss": lambda self, model, batch, rng: 0}, "takes 'rng'.*Did you mean 'key'"),
        ({"build_model": lambda self: 0}, r"build_model must be .*\(self, key\)"),
        ({"optimizer": lambda self, model: 0}, r"optimizer must be .*\(self\)"),
        ({"optimizer": optax.adam(1e-3)}, "optimizer must be a method"),
        ({"build_model": lambda self, key: None}, "NoneType, holds no floating-point array"),
    ],
)
def test_a_wrong_signature(members, message):
    refused(variant(**members), message)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x * jnp.ones(8), r"must be a scalar, but has shape \(8,\)"),
        (lambda x: x[None], r"has shape \(1,\)"),
        (lambda x: None, "must be a scalar, not None"),
        (lambda x: (x, {}), "returned a tuple.*sx.Loss"),
        (lambda x: x > 0, "is bool, not a real float"),
        (lambda x: x * 1j, "complex64, not a real float"),
        (lambda x: sx.Loss(x, weight=jnp.ones(2)), "Loss.weight must be a scalar"),
        (lambda x: sx.Loss(x, terms={"kl": jnp.ones(2)}), "term 'kl' must be a scalar"),
        (lambda x: sx.Loss(x, terms=[x]), "terms must be a dict"),
    ],
)
def test_a_loss_that_is_not_a_scalar(result, message):
    refused(variant(loss=lambda self, model, batch: result(squared_error(model, batch))), message)


def test_a_stateful_model_must_take_and_return_its_state():
    message = r"loss\(\) must take `state`.*sx.Loss\(value, state=state\)"
    refused(variant(Stateful, loss=lambda self, model, batch: 0.0), message)
    refused(variant(Stateful, loss=lambda self, model, batch, state: 0.0), message)
    stripped, _ = eqx.nn.make_with_state(NormDropout)(jax.random.key(0))
    refused(Stateful(), "state is missing.*make_with_state", model=stripped)


def test_a_state_that_vmap_batched():
    def loss(self, model, batch, *, state, key):
        run = jax.vmap(model, (0, None, None), axis_name="batch")
        outputs, state = run(batch["x"], state, key)
        return sx.Loss(outputs.mean(), state=state)

    refused(variant(Stateful, loss=loss), "out_axes=None")


def test_the_class_in_place_of_an_instance():
    refused(Regression, r"Write Regression\(\)")
