"""A plan can be made from shapes alone."""

import jax
import optax
import pytest

from substrax_eqx._api.assembly.setup import plan_from_shapes, plan_training
from tests.common import Regression, batches
from tests.store.scenarios import Everything, Manual


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [(Everything(), {"ema": 0.9, "val": batches(1)}), (Manual(), {"mesh": "all", "fsdp": True})],
    ids=["groups, state and ema", "manual and fsdp"],
)
def test_it_has_the_program_that_training_has(experiment, settings):
    plans = [plan_from_shapes(experiment, batches(), settings)]
    plans.append(plan_training(experiment, batches(), settings)[0])
    keys = {plan.training.for_block(plan.data.source.first).key for plan in plans}
    assert len(keys) == 1


def test_it_allocates_no_parameter():
    width = 2**29  # With Adam's moments, 32 GB.
    plan = plan_from_shapes(Regression(width=width), batches(), {"optimizer": optax.adam(0.1)})
    assert plan.training.carry_types.state.params[0].shape == (width, 3)
    assert not any(width in array.shape for array in jax.live_arrays())
