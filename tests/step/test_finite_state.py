"""No run holds a NaN or an infinity that training wrote, wherever it wrote it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import substrax_eqx as sx
from substrax_eqx._step import guard
from tests.common import assert_same_run


class Noting(sx.Experiment):
    """A batch is a gradient, a value for a running sum, one for a cell, and the batch's weight."""

    def build_model(self, key):
        return {"p": jnp.zeros(()), "notes": eqx.nn.StateIndex((jnp.zeros(()), jnp.zeros(())))}

    def loss(self, model, batch, *, state):
        total, _ = state.get(model["notes"])
        state = state.set(model["notes"], (total + batch[1], batch[2]))
        return sx.Loss(model["p"] * batch[0], weight=batch[3], state=state)

    def optimizer(self):
        return optax.adam(0.1)


FAULTS = {
    "loss": [np.nan, 1, 1, 1],
    "moment": [1e25, 1, 1, 1],
    "running sum": [1, np.inf, 1, 1],
    "cell": [1, 1, np.nan, 1],  # The next step would overwrite it.
}


def good(i):
    return np.float32([np.sin(i) + 2, i, -i, 1])


def held(run):
    return jax.tree.leaves((run.model["p"], run.state, run.optimizer, run.eval_model["p"]))


@pytest.mark.parametrize("copied_bytes", [guard.COPIED_BYTES, 0], ids=["each pass", "each step"])
@pytest.mark.parametrize("accum", [1, 2])
@settings(max_examples=6)
@given(
    st.dictionaries(st.integers(0, 11), st.sampled_from(list(FAULTS)), min_size=1, max_size=5),
    st.integers(1, 12),
)
def test_a_bad_step_is_the_one_refused(copied_bytes, accum, faults, steps_per_call):
    def steps(numbers):
        return [
            np.float32(FAULTS[faults[i]]) if i in faults and j == accum - 1 else good(i + j)
            for i in numbers
            for j in range(accum)
        ]

    kept = [i for i in range(12) if i not in faults]
    common = {"accum": accum, "ema": 0.9, "steps_per_call": steps_per_call}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "COPIED_BYTES", copied_bytes)
        without = sx.setup(Noting(), steps(kept), **common)
        skipping = sx.train(Noting(), steps(range(12)), on_nonfinite="skip", **common)
        with pytest.raises(sx.DivergenceError) as caught:
            sx.train(Noting(), steps(range(12)), **common)
    assert (skipping.skipped, caught.value.step) == (len(faults), min(faults) + 1)
    np.testing.assert_array_equal(held(skipping), held(without.train()))
    np.testing.assert_array_equal(held(caught.value.run), held(without.train(min(faults))))


def test_a_micro_batch_of_weight_0_leaves_the_layer_state_alone():
    loader = [good(1), np.float32([np.nan, np.nan, np.nan, 0]), good(2), good(3)]
    run = sx.train(Noting(), loader, accum=2)
    assert run.state.get(run.model["notes"]) == (1 + 2 + 3, -3)


def test_an_update_that_overflows_is_refused_and_not_saved(tmp_path):
    settings = {"optimizer": optax.sgd(1e38), "run_dir": tmp_path}
    with pytest.raises(sx.DivergenceError, match="at step 2"):
        sx.train(Noting(), [good(0), good(0)], **settings)
    assert sx.load(Noting(), tmp_path).model["p"] == np.float32(-2e38)


def test_an_infinite_clip_and_a_mask_that_is_rewritten_are_no_faults():
    class Masked(sx.Experiment):
        def optimizers(self, model):
            config = sx.optim.OptimizerConfig(learning_rate=0.1, gradient_clip_norm=1.0)
            return {"p": sx.optim.create_optimizer(model["p"], config)}

        def train_step(self, model, optimizers, batch):
            p, optimizer = optimizers["p"].update(model["p"], jnp.ones(()))
            return sx.Step({"p": p, "mask": jnp.minimum(model["mask"], p)}, {"p": optimizer}, p)

    model = {"p": jnp.zeros(()), "mask": jnp.array([0, -jnp.inf])}
    schedules = {"max_norm": lambda total: lambda t: np.inf}
    assert sx.train(Masked(), model=model, schedules=schedules, max_steps=3).step == 3


ROWS = 4096


def by_row(buffer, at, values):
    return buffer.at[at].set(values[0])


def by_slice_under_jit(buffer, at, values):
    return jax.jit(lax.dynamic_update_slice)(buffer, values, (at, 0))


def added_twice(buffer, at, values):
    return buffer.at[jnp.stack([at, at]), 1:3].add(values[:, :2])


def overwritten_in_a_scan(buffer, at, values):
    def write(buffer, value):
        return buffer.at[at].set(value).at[at + 1, 0].set(value[0]), None

    return lax.scan(write, buffer, values[::-1])[0]


def in_a_branch(buffer, at, values):
    return lax.cond(at != 2, lambda: by_row(buffer, at, values), lambda: buffer)


def replaying(write, in_layer_state):
    """Writes the batch, then learns from the rows around it."""

    def learn(p, buffer, batch, step):
        buffer = write(buffer, step, batch)
        return ((p - buffer[step + jnp.arange(-1, 1), 0]) ** 2).sum(), buffer

    class InModel(sx.Experiment):
        def build_model(self, key):
            return {"p": jnp.zeros(()), "buffer": jnp.ones((ROWS, 8))}

        def optimizers(self, model):
            return {}

        def train_step(self, model, optimizers, batch, *, step):
            gradient, buffer = jax.grad(learn, has_aux=True)(
                model["p"], model["buffer"], batch, step
            )
            return sx.Step({"p": model["p"] - 0.1 * gradient, "buffer": buffer}, {}, gradient)

    class InState(sx.Experiment):
        def build_model(self, key):
            return {"p": jnp.zeros(()), "buffer": eqx.nn.StateIndex(jnp.ones((ROWS, 8)))}

        def loss(self, model, batch, *, state, step):
            value, buffer = learn(model["p"], state.get(model["buffer"]), batch, step)
            return sx.Loss(value, state=state.set(model["buffer"], buffer))

    return InState() if in_layer_state else InModel()


@pytest.mark.parametrize(
    ("write", "in_layer_state"),
    [
        (by_row, False),
        (by_row, True),
        (by_slice_under_jit, False),
        (added_twice, True),
        (overwritten_in_a_scan, False),
        (in_a_branch, False),
    ],
)
def test_a_write_into_a_large_buffer_is_checked_and_undone_without_a_copy(write, in_layer_state):
    loader = list(np.random.default_rng(0).standard_normal((6, 2, 8), np.float32))
    loader[2][0, 1] = np.inf  # The loss does not read this column.
    loader[4][0, :] = np.nan
    start = sx.setup(replaying(write, in_layer_state), loader, on_nonfinite="skip")
    run = start.train()

    expected = jnp.ones((ROWS, 8))
    for step in (1, 2, 4, 6):
        expected = write(expected, jnp.int32(step), jnp.asarray(loader[step - 1]))
    buffer = run.state.get(run.model["buffer"]) if in_layer_state else run.model["buffer"]
    np.testing.assert_array_equal(buffer, expected)
    assert run.skipped == 2
    assert_same_run(run, start.train(2).train(3).train())
    program = start._plan.training.for_block(start._plan.data.source.first).compiled()
    assert program.memory_analysis().temp_size_in_bytes < expected.nbytes / 2


def test_a_hook_that_prints_runs_once_in_each_step():
    seen = []

    class Printing(Noting):
        def loss(self, model, batch, *, state, step):
            jax.debug.callback(lambda step: seen.append(int(step)), step)
            return super().loss(model, batch, state=state)

    loader = [good(0), good(1), np.float32(FAULTS["moment"]), good(2)]
    assert sx.train(Printing(), loader, on_nonfinite="skip").skipped == 1
    assert sorted(seen) == [1, 2, 3, 4]
