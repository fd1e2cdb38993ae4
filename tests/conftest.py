import gc
import os
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

# Tests of meshes need several devices, and the count cannot change once JAX has started.
jax.config.update("jax_num_cpu_devices", 4)
os.environ["MPLBACKEND"] = "Agg"

# A quarter of the time goes on compiling eager operations and references, which run only briefly.
# XLA reads its flags once. The trainer does not see this one, so its programs keep their own level.
flags = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
with mock.patch.dict(os.environ, XLA_FLAGS=flags):
    jax.numpy.zeros(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_are_not_searched_for_cycles():
    """Imported libraries and JAX's caches would make each full collection take a second."""
    gc.collect()
    gc.freeze()
