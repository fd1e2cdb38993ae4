import jax
import jax.numpy as jnp
import numpy as np
import pytest

import substrax_eqx as sx
from substrax_eqx.examples import pinn


def test_the_known_solution_has_no_loss_and_a_wrong_one_has():
    @jax.jit
    def loss(offset):
        return pinn.Helmholtz(side=6).loss(lambda point: pinn.solution(point) + offset, None)

    assert loss(0.0) < 1e-8
    assert loss(0.1) == pytest.approx(0.01 * (1 + pinn.Helmholtz().boundary_weight), rel=1e-4)


@pytest.mark.slow
def test_it_reaches_a_relative_error_under_a_thousandth():
    run = sx.cli(pinn.Helmholtz, pinn.data, [])
    x, y = np.meshgrid(*[np.linspace(0, 1, 101)] * 2)
    exact = (np.sin(np.pi * x) * np.sin(3 * np.pi * y)).ravel()
    found = jax.vmap(run.model)(jnp.stack([x.ravel(), y.ravel()], axis=1))
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert error < 1e-3
    assert run.history["val/relative_error"][-1] == pytest.approx(error, rel=0.2)
    assert run.history["device/boundary_weight"][[149, 299, -1]] == pytest.approx(
        [1e3**0.5, 1e3, 1e3]
    )
