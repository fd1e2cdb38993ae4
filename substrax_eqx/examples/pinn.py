"""A physics-informed network for the Helmholtz equation on the unit square. It needs no data."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

import substrax_eqx as sx
from substrax_eqx.optim import switch_at

Point = Float[Array, "2"]
Schedule = Callable[[int], float]

TEST_POINTS = 10_000


def solution(point: Point) -> Array:
    """The exact `u`, from which the equation is made and against which the fit is measured."""
    return jnp.sin(jnp.pi * point[0]) * jnp.sin(3 * jnp.pi * point[1])


def source(point: Point) -> Array:
    """The right-hand side of `Δu + u = f`, with `u = 0` on the boundary."""
    # Each sine gives minus its squared frequency to the Laplacian: π² + (3π)² = 10π².
    return (1 - 10 * jnp.pi**2) * solution(point)


def laplacian(function: Callable[[Point], Array], point: Point) -> Array:
    """The sum of the two second derivatives, in forward mode, which is cheap for two inputs."""

    def curvature(axis: ArrayLike) -> Array:
        def slope(at: Point) -> Array:
            return jax.jvp(function, (at,), (axis,))[1]

        return jax.jvp(slope, (point,), (axis,))[1]

    return curvature(jnp.array([1.0, 0.0])) + curvature(jnp.array([0.0, 1.0]))


def grid(side: int) -> np.ndarray:
    """Chebyshev points, which crowd toward the edges, where a fit strays first."""
    ticks = (1 - np.cos(np.linspace(0, np.pi, side))) / 2
    return np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)


class Helmholtz(sx.Experiment):
    """Adam while the weight of the boundary condition rises, then L-BFGS."""

    width: sx.GraphConst[int] = 16
    side: sx.GraphConst[int] = 24
    """Collocation points along each axis."""
    boundary_weight: sx.Device[float] = 1000.0
    learning_rate: float = 2e-2
    adam_steps: int = 300
    max_steps: int = 1400

    def build_model(self, key: PRNGKeyArray) -> eqx.nn.Sequential:
        centred = eqx.nn.Lambda(lambda point: 2 * point - 1)
        network = eqx.nn.MLP(2, "scalar", self.width, depth=2, activation=jnp.sin, key=key)
        return eqx.nn.Sequential([centred, network])

    def loss(self, model: eqx.nn.Sequential, batch: object) -> Array:
        def residual(point: Point) -> Array:
            return laplacian(model, point) + model(point) - source(point)

        points = grid(self.side)
        edge = points[np.isin(points, (0, 1)).any(axis=1)]
        equation = (jax.vmap(residual)(jnp.asarray(points)) ** 2).mean()
        boundary = (jax.vmap(model)(jnp.asarray(edge)) ** 2).mean()
        return equation + self.boundary_weight * boundary

    def metrics(self, model: eqx.nn.Sequential, batch: Array) -> dict[str, Array]:
        exact = jax.vmap(solution)(batch)
        return {"error": (jax.vmap(model)(batch) - exact) ** 2, "size": exact**2}

    def finalize_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        # By now each of the two is a mean over all points.
        return {"relative_error": (metrics["error"] / metrics["size"]) ** 0.5}

    def optimizer(self) -> optax.GradientTransformation:
        adam = optax.adam(self.learning_rate, b1=0.95, b2=0.99)
        return switch_at(adam, optax.lbfgs(memory_size=250), step=self.adam_steps)

    def schedules(self) -> dict[str, Callable[[int], Schedule]]:
        # Steady by the switch, so L-BFGS meets one objective and can reuse its gradients.
        def rising(t: int) -> float:
            return self.boundary_weight ** min(1, t / self.adam_steps)

        return {"boundary_weight": lambda total: rising}


def data(experiment: Helmholtz) -> tuple[None, list[np.ndarray]]:
    """No training loader, and random points at which the error is measured."""
    return None, [np.random.default_rng(0).random((TEST_POINTS, 2))]


if __name__ == "__main__":
    sx.cli(Helmholtz, data)
