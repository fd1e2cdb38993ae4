import os

import jax
from hypothesis import HealthCheck, settings

# Tests of meshes need several devices, and the count cannot change once JAX has started.
jax.config.update("jax_num_cpu_devices", 4)
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
