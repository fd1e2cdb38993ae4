"""Only accelerators move a run's best state to the host, so CPU tests must ask for it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx._core.arrays import bits_of
from substrax_eqx._core.placement import Placement
from tests.common import assert_same_run, batches
from tests.scale.experiments import Wide


@pytest.mark.parametrize(("mesh", "fsdp"), [(None, False), ("all", False), ("all", True)])
def test_offloaded_arrays_outlive_the_originals(mesh, fsdp):
    placement = Placement.of(mesh, fsdp, None)

    def placed():
        matrix = np.arange(24, dtype=np.float32).reshape(3, 8)
        arrays = matrix, matrix.astype(jnp.bfloat16), np.int32(3), jax.random.key(1)
        return [placement.put_parameter(array) for array in arrays]

    originals, expected = placed(), placed()
    offloaded = placement.offloaded(originals)
    assert [type(x) for x in offloaded[:3]] == [np.ndarray] * 3
    for array in originals:
        array.delete()
    restored = placement.restored(offloaded, expected)
    chex.assert_trees_all_equal(
        *([bits_of(x) for x in xs] for xs in (restored, expected)), strict=True
    )
    assert [x.sharding for x in restored] == [x.sharding for x in expected]


@pytest.mark.parametrize("layout", [{}, {"mesh": "all", "fsdp": True}], ids=["one device", "fsdp"])
@pytest.mark.slow
def test_the_best_run_comes_back_from_the_host(layout, monkeypatch, tmp_path):
    monkeypatch.setattr(Placement, "has_own_memory", True)
    settings = {"val": batches(1), "val_every": 2, "monitor": ("loss", "max"), **layout}
    at_best = sx.setup(Wide(), batches(), **settings).train(until=2)
    run = sx.setup(Wide(), batches(), run_dir=tmp_path, **settings).train(until=6)
    assert isinstance(run._snapshot.progress.best.state.params[0], np.ndarray)
    assert_same_run(run.best(), at_best)
    assert_same_run(
        sx.train(Wide(), batches(), run_dir=tmp_path, resume=True, **settings).best(), at_best
    )
    chex.assert_trees_all_equal(sx.load(Wide(), tmp_path, "best").params, at_best.params)
