"""`loss_and_gradient`, `after_update` and `sx.State`, against hand-written loops."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import Regression, Stateful, assert_same_run, batches, mlp, squared_error
from tests.step import methods
from tests.step.methods import Bounded, Byol, Dqn, PerExample, Sam, SelfAdaptive
from tests.step.reference import distance, joined

gradient = eqx.filter_jit(eqx.filter_grad(squared_error))
slow = pytest.mark.slow


def descended(model, gradients, rate=0.1):
    """One step of SGD on the mean of some gradients."""
    step = jax.tree.map(lambda *g: -rate * np.mean(g, axis=0), *gradients)
    return eqx.apply_updates(model, step)


def by_hand(model, data, accum, gradient_of, after=lambda model: model):
    for i in range(0, len(data), accum):
        model = after(descended(model, [gradient_of(model, b) for b in data[i : i + accum]]))
    return model


def sam_gradient(model, batch):
    return gradient(methods.uphill(model, gradient(model, batch)), batch)


def per_example_gradient(model, batch):
    rows = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(len(batch["x"]))]
    each = [methods.clipped(gradient(model, row)) for row in rows]
    return jax.tree.map(lambda *g: np.mean(g, axis=0), *each)


@eqx.filter_jit
def student_gradient(model, batch):
    grads = eqx.filter_grad(methods.byol_loss)(model, batch)
    return grads | {"teacher": jax.tree.map(jnp.zeros_like, grads["teacher"])}


@eqx.filter_jit
def minimax_gradient(model, batch):
    grads = eqx.filter_grad(methods.weighted_residual)(model, batch)
    return grads | {"weights": -grads["weights"]}


@pytest.mark.parametrize(
    ("experiment", "gradient_of", "after"),
    [
        (Sam(), sam_gradient, lambda model: model),
        (PerExample(), per_example_gradient, lambda model: model),
        (Byol(), student_gradient, lambda model: methods.with_teacher_moved(model, 0.9)),
        (Bounded(), gradient, methods.within_bounds),
        (SelfAdaptive(), minimax_gradient, lambda model: model),
    ],
    ids=["SAM", "per-example clipping", "BYOL", "weight clipping", "self-adaptive PINN"],
)
@pytest.mark.parametrize("accum", [pytest.param(1, marks=slow), 4])
def test_a_method_equals_its_hand_written_loop(experiment, gradient_of, after, accum):
    start = sx.setup(experiment, batches(12), accum=accum)
    expected = by_hand(start.model, batches(12), accum, gradient_of, after)
    assert distance(start.train().model, expected) < 1e-5 < distance(start.model, expected)


def dqn_by_hand(net, accum, steps, skipped=()):
    root = jax.random.split(jax.random.key(0))[1]
    state = methods.first_dqn_state(net, Dqn().rows) | {"size": jnp.int32(1)}
    td_gradient = eqx.filter_jit(eqx.filter_grad(methods.td_error))
    acted = eqx.filter_jit(methods.acted)
    for done in sorted(set(range(steps)) - {step - 1 for step in skipped}):
        positions = range(done * accum, (done + 1) * accum)
        keys = [jax.random.fold_in(jax.random.fold_in(root, 0), i) for i in positions]
        net = descended(net, [td_gradient(net, state, key) for key in keys], rate=0.01)
        key = jax.random.fold_in(jax.random.fold_in(root, 2), done)
        state = acted(net, state, key, jnp.int32(done + 1))
    return net, state


class Spoilt(Dqn):
    """Step 5 writes a NaN into the buffer."""

    def after_update(self, model, *, state, key, step):
        position = state["position"]
        spoilt = state | {"position": jnp.where(step == 5, np.nan, position)}
        state = methods.acted(model, spoilt, key, step)
        return model, state | {"position": jnp.where(step == 5, position, state["position"])}


def passes_over_buffer(run):
    """The operations inside the compiled loop that write the whole buffer."""
    plan = run._trainable
    text = plan.training.for_block(plan.data.source.first).compiled().as_text()
    return re.findall(r"= f32\[5000,6\]\S* (copy|select|add)\(", text[: text.index("ENTRY")])


@pytest.mark.parametrize("accum", [pytest.param(1, marks=slow), 4])
def test_dqn_equals_its_hand_written_loop_and_never_copies_its_buffer(accum):
    start = sx.setup(Spoilt(), max_steps=10, accum=accum, on_nonfinite="skip", ema=0.9)
    run = start.train(4).train()
    assert distance((run.model, run.state), dqn_by_hand(start.model, accum, 10, [5])) < 1e-5
    assert run.skipped == 1
    assert distance(run.eval_state, run.state) == 0
    assert not passes_over_buffer(start)


def test_a_write_that_does_not_wait_for_the_update_copies_no_buffer():
    class Exploring(Dqn):
        def after_update(self, model, *, state, step):
            return model, state | {"buffer": state["buffer"].at[step].set(step)}

    assert not passes_over_buffer(sx.setup(Exploring(), max_steps=1))


class WritingInLoss(Dqn):
    def loss(self, model, batch, *, state, key, step):
        state = state | {"buffer": state["buffer"].at[step].set(jax.random.normal(key, (6,)))}
        return sx.Loss(methods.td_error(model, state, key), state=state)

    def after_update(self, model, *, state, step):
        arrays, rest = eqx.partition((model, state["target"]), eqx.is_array)
        target = jax.lax.cond(step % 3 == 0, lambda: arrays[0], lambda: arrays[1])
        return model, state | {"target": eqx.combine(target, rest[1])}


class BufferInModel(Dqn):
    def build_model(self, key):
        return {"net": mlp(key), "buffer": jnp.zeros((self.rows, 6))}

    def param_groups(self):
        return {"buffer": ParamGroup(PathContains("buffer"), ratio=0)}

    def loss(self, model, batch, *, key):
        rows = model["buffer"][jax.random.randint(key, (8,), 0, self.rows)]
        return squared_error(model["net"], {"x": rows[:, :3], "y": rows[:, 3]})

    def after_update(self, model, *, key, step):
        return model | {"buffer": model["buffer"].at[step].set(jax.random.normal(key, (6,)))}


@slow
@pytest.mark.parametrize(("experiment", "accum"), [(WritingInLoss(), 1), (BufferInModel(), 2)])
def test_a_buffer_is_as_cheap_in_other_places(experiment, accum):
    assert not passes_over_buffer(sx.setup(experiment, max_steps=1, accum=accum))


@slow
def test_the_hook_follows_a_manual_step_too():
    class ByHand(Bounded):
        def optimizers(self, model):
            return {"all": sx.optim.create_optimizer(model, self.optimizer())}

        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(squared_error)(model, batch)
            model, optimizer = optimizers["all"].update(model, grads)
            return sx.Step(model, {"all": optimizer}, loss)

    start = sx.setup(ByHand(), batches())
    expected = by_hand(start.model, batches(), 1, gradient, methods.within_bounds)
    assert distance(start.train().model, expected) < 1e-5


class Flickering(Regression):
    """Step 3 writes an infinity that the next step would overwrite."""

    def loss(self, model, batch):
        return model["w"][0] ** 2

    def after_update(self, model, *, step):
        return {"w": model["w"].at[1].set(jnp.where(step == 3, np.inf, step))}


@pytest.mark.parametrize("mask", [1.0, -np.inf])
def test_an_infinity_that_a_later_step_would_hide_is_refused(mask):
    model = {"w": jnp.array([1, 1, mask])}
    run = sx.train(Flickering(), model=model, max_steps=8, steps_per_call=8, on_nonfinite="skip")
    assert run.skipped == 1
    np.testing.assert_allclose(run.model["w"], [0.8**7, 8, mask], rtol=1e-6)


def test_frozen_leaves_that_change_are_saved_and_the_others_shared(tmp_path):
    settings = {"accum": 4, "schedules": {"decay": lambda total: lambda t: 0.5 + t / 10}}
    start = sx.setup(Byol(), batches(12), **settings)
    whole = start.train()
    assert whole.model["fixed"] is start.model["fixed"]
    expected = start.model
    for t in (1, 2, 3):
        data = batches(12)[4 * t - 4 : 4 * t]
        expected = by_hand(expected, data, 4, student_gradient)
        expected = methods.with_teacher_moved(expected, 0.5 + t / 10)
    assert distance(whole.model, expected) < 1e-5

    saved = {"run_dir": tmp_path, "resume": True, **settings}
    sx.setup(Byol(), batches(12), **saved).train(2)
    assert_same_run(sx.train(Byol(), batches(12), **saved), whole)
    assert distance(sx.load(Byol(), tmp_path).model, whole.model) == 0


class Counting(Sam):
    """The loss writes the state, through the default `loss_and_gradient`."""

    def build_model(self, key):
        return mlp(key), sx.State({"rows": 0, "key": jax.random.key(1)})

    def loss(self, model, batch, *, state):
        state = {"rows": state["rows"] + len(batch["x"]), "key": jax.random.split(state["key"])[0]}
        metrics = {"most": sx.Max(batch["y"])}
        return sx.Loss(squared_error(model, batch), metrics=metrics, state=state)


@slow
def test_state_goes_through_model_a_checkpoint_and_load(tmp_path):
    given = mlp(jax.random.key(2)), sx.State({"rows": 100, "key": jax.random.key(1)})
    run = sx.train(Counting(), batches(), model=given, accum=2, run_dir=tmp_path)
    assert run.state["rows"] == sx.load(Counting(), tmp_path).state["rows"] == 164
    assert run.history["train/most"][0] == joined(batches(), 8)[0]["y"].max()
    assert distance(run.model, by_hand(given[0], batches(), 2, sam_gradient)) < 1e-5


class BoundedSam(Sam, Bounded):
    pass


@slow
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"mesh": "all", "fsdp": True}, 1e-5), ({"precision": "bfloat16"}, 0.02)],
)
def test_both_hooks_on_a_mesh_and_in_bfloat16(settings, tolerance):
    start = sx.setup(BoundedSam(), batches(), accum=2, **settings)
    model = mlp(jax.random.split(jax.random.key(0))[0])
    expected = by_hand(model, batches(), 2, sam_gradient, methods.within_bounds)
    assert distance(start.train().model, expected) < tolerance


@slow
def test_dqn_in_a_stacked_sweep_and_on_a_mesh():
    alone = sx.train(Dqn(), max_steps=8, seed=1)
    stacked = sx.sweep(Dqn(), None, {"seed": [0, 1]}, parallel=2, max_steps=8)[1]
    for run in (stacked, sx.train(Dqn(), max_steps=8, seed=1, mesh="all")):
        assert distance((run.model, run.state), (alone.model, alone.state)) < 1e-5


@slow
def test_super_may_be_called_twice_with_layer_state():
    class Twice(Stateful):
        def loss_and_gradient(self, model, batch, **keywords):
            super().loss_and_gradient(model, batch, **keywords)
            return super().loss_and_gradient(model, batch, **keywords)

    one, other = (sx.train(kind(), batches()) for kind in (Twice, Stateful))
    assert distance((one.model, one.state), (other.model, other.state)) < 1e-6


@slow
def test_a_line_search_takes_its_gradient_anew_after_the_hook():
    class Fixed(Bounded):
        def loss(self, model, batch):
            return squared_error(model, batches(1)[0])

    start = sx.setup(Fixed(), optimizer=optax.lbfgs(), max_steps=3)
    expected = float(squared_error(start.train(2).model, batches(1)[0]))
    assert start.train().history["loss"][2] == pytest.approx(expected, rel=1e-5)


@slow
def test_groups_clipping_and_buffers_hold_for_a_gradient_of_ones_own():
    class Partly(PerExample):
        def build_model(self, key):
            return {"net": mlp(key), "gain": jnp.float32(2), "unused": jnp.ones(2)}

        def param_groups(self):
            return {"gain": ParamGroup(PathContains("gain"), ratio=0)}

        def loss(self, model, batch):
            return model["gain"] / 2 * squared_error(model["net"], batch)

    config = OptimizerConfig(optimizer_type="sgd", learning_rate=0.1, gradient_clip_norm=0.01)
    start = sx.setup(Partly(), batches(1), optimizer=config)
    grads = per_example_gradient(start.model["net"], batches(1)[0])
    expected = descended(start.model["net"], [grads], rate=0.1 * 0.01 / optax.tree.norm(grads))
    assert distance(start.train().model["net"], expected) < 1e-6
    assert re.search(r"No gradient\W+unused", sx.binding_report(start))


def hooked(base=Regression, **hooks):
    return type("Hooked", (base,), hooks)()


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        (hooked(loss_and_gradient=lambda self, model, batch: 0.0), {}, r"\(loss, grads\)"),
        (hooked(loss_and_gradient=lambda self, model, batch: (0.0, [])), {}, "model's structure"),
        (Sam(), {"optimizer": optax.lbfgs()}, "line search cannot .* loss_and_gradient"),
        (hooked(PerExample, loss=lambda self, model, batch, key: 0.0), {}, r"key.*\*\*keywords"),
        (hooked(after_update=lambda self, model: None), {}, "must return the model"),
        (hooked(after_update=lambda self, model, state: model), {}, r"\(model, state\)"),
        (hooked(after_update=lambda self, model: model.layers), {}, "differs .* structure"),
        (hooked(after_update=lambda self, model, batch: model), {}, "takes 'batch'"),
        (Regression(), {"model": (jnp.ones(1), sx.State({"a": "b"}))}, "str at state.a"),
        (Regression(), {"model": (sx.State({}), jnp.ones(1))}, "second of two"),
        (hooked(loss=lambda self, model, batch: sx.Loss(0.0, state=[1.0])), {}, "has none"),
    ],
)
def test_mistakes_are_refused_at_setup(experiment, settings, message):
    with pytest.raises(sx.SetupError, match=message):
        sx.setup(experiment, batches(), **settings)
