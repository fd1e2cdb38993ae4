import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains, Where, create_optimizer
from substrax_eqx.testing import assert_frozen, assert_max_compiles, assert_resumes, assert_trains
from tests.common import Regression, Stateful, batches, dataset, mlp, squared_error

BATCH = batches()[0]
FIRST_LAYER = Where(lambda m: m.layers[0])


def test_max_compiles_passes_new_values():
    sx.train(Regression(), batches())
    with assert_max_compiles(0):
        sx.train(Regression(scale=0.5), batches(), seed=3, max_epochs=2)


def test_max_compiles_names_what_changed():
    sx.train(Regression(), batches())
    with pytest.raises(AssertionError) as caught, assert_max_compiles(1):
        sx.train(Regression(width=23), batches())
        sx.train(Regression(width=23), batches(size=3))
    assert "2 programs compiled, but 1 were allowed" in str(caught.value)
    assert "width was 8, and is now 23" in str(caught.value)
    assert "batch.x was float32[8, 3], and is now float32[3, 3]" in str(caught.value)


def test_max_compiles_lets_an_error_through():
    with pytest.raises(ZeroDivisionError), assert_max_compiles(0):
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [(Regression(), {}), (Stateful(), {}), (Regression(), {"accum": 2, "mesh": "all"})],
    ids=["plain", "stateful", "mesh"],
)
def test_trains_passes(experiment, settings):
    assert_trains(experiment, BATCH, **settings)


def test_trains_writes_nothing_and_needs_no_validation(tmp_path):
    class Durable(Regression):
        run_dir: str = str(tmp_path)
        patience: int = 2

        def schedules(self):
            return {"learning_rate": sx.on_plateau(0.1)}

    assert_trains(Durable(), BATCH)
    assert not any(tmp_path.iterdir())


class Spare(Regression):
    def build_model(self, key):
        return {"used": mlp(key), "spare": eqx.nn.Linear(2, 2, key=key)}

    def loss(self, model, batch):
        return squared_error(model["used"], batch)

    def optimizer(self):  # Decay moves the spare layer, though no gradient does.
        return OptimizerConfig(optimizer_type="adamw", learning_rate=0.01, weight_decay=0.1)


def test_trains_names_each_parameter_without_a_gradient():
    with pytest.raises(AssertionError, match=r"2 .* no gradient: spare\.weight, spare\.bias\."):
        assert_trains(Spare(), BATCH)


def test_trains_leaves_out_frozen_parameters():
    class Frozen(Spare):
        def param_groups(self):
            return {"spare": ParamGroup(PathContains("spare"), ratio=0)}

    assert_trains(Frozen(), BATCH)


def test_trains_sees_past_a_layer_that_starts_at_zero():
    model = eqx.tree_at(
        lambda m: m.layers[1].weight, mlp(jax.random.key(0)), replace_fn=jnp.zeros_like
    )
    assert_trains(Regression(), BATCH, model=model)


def test_trains_reports_a_loss_that_stays():
    slow = OptimizerConfig(optimizer_type="sgd", learning_rate=1e-6)
    with pytest.raises(AssertionError, match=r"not a fall of 50%\. Check the learning rate"):
        assert_trains(Regression(), BATCH, optimizer=slow)
    assert_trains(Regression(), BATCH, optimizer=slow, fall=None)


def test_trains_reports_divergence():
    with pytest.raises(AssertionError, match=r"diverged.*[Ss]tep \d+"):
        assert_trains(Regression(scale=1e4), BATCH)


def test_trains_in_manual_mode():
    class ByHand(sx.Experiment):
        build_model = Spare.build_model

        def optimizers(self, model):
            return {"all": create_optimizer(model, OptimizerConfig(learning_rate=0.01))}

        def train_step(self, model, optimizers, batch):
            loss, grads = eqx.filter_value_and_grad(lambda m: squared_error(m["used"], batch))(
                model
            )
            model, optimizer = optimizers["all"].update(model, grads)
            return sx.Step(model, {"all": optimizer}, loss)

    with pytest.raises(AssertionError, match=r"no gradient: spare\.weight, spare\.bias\."):
        assert_trains(ByHand(), BATCH)
    assert_trains(ByHand(), BATCH, model={"used": mlp(jax.random.key(0))})


def test_frozen_takes_runs_and_models():
    class Frozen(Regression):
        def param_groups(self):
            return {"first": ParamGroup(FIRST_LAYER, ratio=0)}

    start = sx.setup(Frozen(), batches())
    end = start.train()
    assert_frozen(start, end, FIRST_LAYER)
    assert_frozen(start.model, end.params, FIRST_LAYER)
    with pytest.raises(AssertionError, match=r"2 of 4 .*: layers\.1\.weight, layers\.1\.bias\."):
        assert_frozen(start, end, True)


def test_frozen_compares_bits():
    before = {"a": np.float32([np.nan, 0.0]), "key": jax.random.key(0)}
    assert_frozen(before, before, True)
    for a in (np.float32([np.nan, -0.0]), before["a"][None], before["a"].view(np.int32)):
        with pytest.raises(AssertionError, match=r"changed: a\."):
            assert_frozen(before, before | {"a": a}, True)


def test_frozen_never_passes_on_nothing():
    model = {"a": np.ones(2)}
    with pytest.raises(AssertionError, match=r"'encoder'.*takes no array"):
        assert_frozen(model, model, PathContains("encoder"))
    with pytest.raises(AssertionError, match="structure, at a, b"):
        assert_frozen(model, {"b": np.ones(2)}, True)


def test_resumes_passes_mid_epoch():
    loader = sx.ArrayLoader(dataset(), 8, shuffle=True)
    assert_resumes(Stateful(), loader, at=11, max_epochs=2, val=batches(2))


def test_resumes_takes_a_function_that_builds_the_loader():
    assert_resumes(Regression(), batches, at=3)


def test_resumes_names_a_schedule_with_state():
    def counting(total):
        calls = itertools.count(1)
        return lambda t: 1 / next(calls)

    with pytest.raises(AssertionError, match="at step 3, 'device/scale' differs from step 4"):
        assert_resumes(Regression(), batches(), at=3, schedules={"scale": counting})


def test_resumes_tells_a_run_that_never_repeats():
    seeds = itertools.count()
    with pytest.raises(AssertionError, match="Even before any resume, 'loss' differs from step 1"):
        assert_resumes(Regression(), lambda: batches(seed=next(seeds)), at=3)


def test_resumes_refuses_what_it_cannot_test():
    with pytest.raises(sx.SetupError, match=r"at=8 .* ends at step 8"):
        assert_resumes(Regression(), batches(), at=8)
    with pytest.raises(sx.SetupError, match="function that builds the loader"):
        assert_resumes(Regression(), (batch for batch in batches()), at=3, max_steps=8)


def test_chex_compares_the_parts_of_a_run():
    adam = OptimizerConfig(learning_rate=0.01)
    one, same, other = (
        sx.train(Regression(), batches(), optimizer=adam, seed=s) for s in (0, 0, 1)
    )
    for part in (lambda r: r.history, lambda r: r.optimizer.opt_state, lambda r: r.params):
        chex.assert_trees_all_equal(part(one), part(same))
        chex.assert_trees_all_equal_shapes_and_dtypes(part(one), part(other))
        chex.assert_tree_all_finite(part(one))
        with pytest.raises(AssertionError):
            chex.assert_trees_all_close(part(one), part(other))


def test_chex_checks_shapes_inside_hooks():
    class Checked(Regression):
        def loss(self, model, batch):
            chex.assert_shape(batch["y"], (None,))
            return squared_error(model, batch)

    sx.setup(Checked(), batches())
    with pytest.raises(AssertionError, match=r"\(8, 1\)"):
        sx.setup(Checked(), [BATCH | {"y": BATCH["y"][:, None]}])
