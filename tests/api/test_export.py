import subprocess
import sys
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import substrax_eqx as sx
from tests.common import Regression, Stateful, batches, dataset, mlp

X = dataset(13, seed=1)["x"]
EXAMPLE = {"x": X[:4]}


def exported(run, folder, example=EXAMPLE):
    run.export(folder, example)
    return jax.export.deserialize(bytearray((folder / "forward.stablehlo").read_bytes())).call


def with_forward(function, **settings):
    class Custom(Regression):
        def forward(self, model, batch):
            return function(model, batch)

    return sx.setup(Custom(), batches(), **settings)


def assert_close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-6, strict=True)


WITH_JAX_ALONE = """
import sys
for name in ("equinox", "substrax_eqx", "optax"):
    sys.modules[name] = None  # Importing it now raises.
import jax, numpy as np
forward = jax.export.deserialize(bytearray(open("forward.stablehlo", "rb").read())).call
x = np.load("x.npy")
np.save("y.npy", np.concatenate([forward({"x": part}) for part in (x[:1], x[1:])]))
"""


@pytest.mark.slow
def test_predicts_at_other_sizes_without_equinox(tmp_path):
    """Its `forward` has BatchNorm, dropout and `len(x)`."""
    start = sx.setup(Stateful(), batches())
    run = start.train()
    run.export(tmp_path, EXAMPLE)
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", WITH_JAX_ALONE], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy"), run.predict([{"x": X}]))
    assert np.abs(np.load(tmp_path / "y.npy") - start.predict([{"x": X}])).max() > 0.05

    weights = load_file(tmp_path / "weights.safetensors")
    np.testing.assert_array_equal(weights["first.weight"], run.model.first.weight)
    saved = [array for name, array in weights.items() if name.startswith("layer_state.")]
    for array in jax.tree.leaves(run.state):
        assert any(np.array_equal(array, other) for other in saved)


def test_uses_the_moving_average_and_the_last_scheduled_value(tmp_path):
    class Scaled(Regression):
        def forward(self, model, batch, *, step, training):
            return self.scale * jax.vmap(model)(batch["x"]) + step / 8 + training

    run = sx.train(Scaled(), batches(), ema=0.9, schedules={"scale": lambda _: lambda t: t / 16})
    result = exported(run, tmp_path)({"x": X})
    assert_close(result, 0.5 * jax.vmap(run.ema_model)(X) + 1)
    assert np.abs(result - (0.5 * jax.vmap(run.model)(X) + 1)).max() > 1e-3
    saved = load_file(tmp_path / "weights.safetensors")["layers.0.weight"]
    np.testing.assert_array_equal(saved, run.ema_model.layers[0].weight)


def test_weights_keep_their_layout_and_dtype(tmp_path):
    transposed = np.arange(6, dtype=np.float32).reshape(2, 3).T
    model = {"t": transposed, "half": jnp.ones(3, jnp.bfloat16), "ids": np.int32([3, 1])}

    class Plain(sx.Experiment):
        def loss(self, model, batch):
            return self.forward(model, batch).mean()

        def forward(self, model, batch):
            return (batch["x"] * model["half"]) @ model["t"]

    sx.setup(Plain(), batches(), model=model).export(tmp_path / "new" / "folder", EXAMPLE)
    weights = load_file(tmp_path / "new" / "folder" / "weights.safetensors")
    assert weights.keys() == model.keys()
    for name, array in model.items():
        np.testing.assert_array_equal(weights[name], array, strict=True)


def test_a_time_grid_keeps_its_size(tmp_path):
    run = with_forward(lambda model, batch: jax.vmap(model)(batch["x"])[:, None] * batch["t"])
    t = np.linspace(0, 1, 5)
    result = exported(run, tmp_path, {"t": t, "x": X[:4]})({"t": t, "x": X})
    assert_close(result, jax.vmap(run.model)(X)[:, None] * t)


def test_classes_become_dicts(tmp_path):
    class Pair(NamedTuple):
        x: jax.Array
        offset: jax.Array

    run = with_forward(lambda model, batch: Pair(jax.vmap(model)(batch.x), 2 * batch.offset))
    result = exported(run, tmp_path, Pair(X[:4], X[:4] + 1))({"x": X, "offset": X + 1})
    assert_close(result["x"], jax.vmap(run.model)(X))
    assert_close(result["offset"], 2 * (X + 1))


def test_strings_are_none(tmp_path):
    run = sx.setup(Regression(), batches())
    forward = exported(run, tmp_path, EXAMPLE | {"file": list("abcd")})
    assert_close(forward({"x": X, "file": None}), jax.vmap(run.model)(X))


def test_a_sharded_run_exports_for_one_device(tmp_path):
    run = sx.setup(Regression(), batches(), mesh="all", fsdp=True)
    assert_close(exported(run, tmp_path)({"x": X}), run.predict([{"x": X}]))


@pytest.mark.parametrize(("size", "atol"), [(lambda x: x.shape[0], 1e-6), (len, 2**-9)])
def test_bfloat16_is_kept(tmp_path, size, atol):
    """Mapped over rows it is another program, which agrees to one rounding in bfloat16."""

    def forward(model, batch):
        return jax.vmap(model)(batch["x"]).reshape(size(batch["x"]))

    run = with_forward(forward, precision="bfloat16")
    result = exported(run, tmp_path)({"x": X})
    np.testing.assert_allclose(result, run.predict([{"x": X}]), atol=atol)
    assert np.abs(result - jax.vmap(run.model)(X)).max() > 1e-5


def test_rows_that_mix_are_exported_exactly(tmp_path):
    run = with_forward(lambda model, batch: batch["x"] - batch["x"].mean(0))
    assert_close(exported(run, tmp_path)({"x": X}), X - X.mean(0))


@pytest.mark.parametrize(
    ("example", "reason"), [(X[:4], "depend on each other"), (np.zeros((4, 3)), "all alike")]
)
def test_rows_that_mix_are_never_mapped_singly(tmp_path, example, reason):
    run = with_forward(lambda model, batch: batch["x"] - batch["x"].sum(0) / len(batch["x"]))
    with pytest.raises(sx.SetupError, match=rf"{reason}.*x\.shape\[0\] for len\(x\)"):
        run.export(tmp_path, {"x": example})
    assert not any(tmp_path.iterdir())


def test_a_callback_is_explained(tmp_path):
    run = with_forward(lambda model, batch: eqx.error_if(batch["x"], batch["x"].sum() > 9, "big"))
    with pytest.raises(sx.SetupError, match="EQX_ON_ERROR=nan"):
        run.export(tmp_path, EXAMPLE)


def test_needs_forward_and_a_batch_axis(tmp_path):
    class NoForward(sx.Experiment):
        loss = Regression.loss
        scale: sx.Device[float] = 1.0

    with pytest.raises(sx.SetupError, match="forward"):
        sx.setup(NoForward(), batches(), model=mlp(jax.random.key(0))).export(tmp_path, EXAMPLE)
    with pytest.raises(sx.SetupError, match="batch axis"):
        with_forward(lambda model, batch: batch).export(tmp_path, np.float32(1))


def test_trained_weights_alone(tmp_path):
    class Adapter(Regression):
        def param_groups(self):
            return {"base": sx.optim.ParamGroup(sx.optim.PathContains(0), ratio=0)}

    run = sx.setup(Adapter(), batches())
    run.export(tmp_path, weights="trained")
    assert [path.name for path in tmp_path.iterdir()] == ["weights.safetensors"]
    weights = load_file(tmp_path / "weights.safetensors")
    assert sorted(weights) == ["layers.1.bias", "layers.1.weight"]
    np.testing.assert_array_equal(weights["layers.1.weight"], run.model.layers[1].weight)
