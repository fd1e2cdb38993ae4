"""Unusual methods in automatic mode. Their arithmetic is in functions that know no trainer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import substrax_eqx as sx
from substrax_eqx.optim import OptimizerConfig, ParamGroup, PathContains
from tests.common import Regression, mlp, squared_error

RADIUS = 0.05
CLIP = 0.5
BOUND = 0.3
TARGET_PERIOD = 3


def uphill(model, grads):
    scale = RADIUS / optax.tree.norm(grads)
    return eqx.apply_updates(model, jax.tree.map(lambda g: scale * g, grads))


class Sam(Regression):
    def loss_and_gradient(self, model, batch, **keywords):
        loss, grads = super().loss_and_gradient(model, batch, **keywords)
        _, grads = super().loss_and_gradient(uphill(model, grads), batch, **keywords)
        return loss, grads


def clipped(grads):
    scale = jnp.minimum(1, CLIP / optax.tree.norm(grads))
    return jax.tree.map(lambda g: scale * g, grads)


class PerExample(Regression):
    def loss_and_gradient(self, model, batch):
        of_batch = super().loss_and_gradient

        def of_example(example):
            loss, grads = of_batch(model, jax.tree.map(lambda x: x[None], example))
            return loss, clipped(grads)

        return jax.tree.map(lambda x: x.mean(0), jax.vmap(of_example)(batch))


def mapped(function, *trees):
    """`function` on the arrays of some models."""
    return jax.tree.map(lambda *x: function(*x) if eqx.is_array(x[0]) else x[0], *trees)


def byol_loss(model, batch):
    targets = jax.vmap(model["teacher"])(batch["x"] + 0.5)
    return squared_error(model["student"], {"x": batch["x"], "y": targets})


def with_teacher_moved(model, decay):
    teacher = mapped(lambda t, s: decay * t + (1 - decay) * s, model["teacher"], model["student"])
    return model | {"teacher": teacher}


class Byol(Regression):
    decay: sx.Device[float] = 0.9

    def build_model(self, key):
        student = mlp(key)
        return {"fixed": jnp.arange(3.0), "student": student, "teacher": student}

    def param_groups(self):
        return {"still": ParamGroup(~PathContains("student"), ratio=0)}

    def loss(self, model, batch):
        return byol_loss(model, batch)

    def after_update(self, model):
        return with_teacher_moved(model, self.decay)


def within_bounds(model):
    return mapped(lambda x: jnp.clip(x, -BOUND, BOUND), model)


class Bounded(Regression):
    def after_update(self, model):
        return within_bounds(model)


def weighted_residual(model, batch):
    """Of u' = u, each point with a weight of its own."""
    points = jnp.linspace(0, 1, len(model["weights"]))
    values, slopes = jax.vmap(jax.value_and_grad(model["net"]))(points)
    return (model["weights"] ** 2 * (slopes - values) ** 2).mean() + (values[0] - 1) ** 2


class SelfAdaptive(Regression):
    def build_model(self, key):
        net = eqx.nn.MLP("scalar", "scalar", 8, 1, jnp.tanh, key=key)
        return {"net": net, "weights": jnp.ones(6)}

    def param_groups(self):
        return {"weights": ParamGroup(PathContains("weights"), maximize=True)}

    def loss(self, model, batch):
        return weighted_residual(model, batch)


def first_dqn_state(net, rows):
    """A row of the buffer is a position, an action, a reward and the next position."""
    return {"position": jnp.zeros(2), "buffer": jnp.zeros((rows, 6)), "size": 1, "target": net}


def td_error(net, state, key):
    filled = jnp.minimum(state["size"], len(state["buffer"]))
    rows = state["buffer"][jax.random.randint(key, (32,), 0, filled)]
    values = jax.vmap(net)(rows[:, :2])
    taken = jnp.where(rows[:, 2] > 0, values[:, 1], values[:, 0])
    targets = rows[:, 3] + 0.9 * jax.vmap(state["target"])(rows[:, 4:]).max(1)
    return ((taken - targets) ** 2).mean()


def acted(net, state, key, step):
    """The state after one move in the environment, with the target network kept up."""
    position = state["position"]
    action = jnp.argmax(net(position) + jax.random.normal(key, (2,))).astype(float)
    moved = 0.9 * position[::-1] + action - 0.5
    row = jnp.concatenate([position, jnp.stack([action, -jnp.abs(moved).sum()]), moved])
    is_due = step % TARGET_PERIOD == 0
    return {
        "position": moved,
        "buffer": state["buffer"].at[state["size"] % len(state["buffer"])].set(row),
        "size": state["size"] + 1,
        "target": mapped(lambda new, old: jnp.where(is_due, new, old), net, state["target"]),
    }


class Dqn(sx.Experiment):
    rows: sx.GraphConst[int] = 5000

    def build_model(self, key):
        net = eqx.nn.MLP(2, 2, 32, 1, jnp.tanh, key=key)
        return net, sx.State(first_dqn_state(net, self.rows))

    def loss(self, model, batch, *, state, key):
        return td_error(model, state, key)

    def after_update(self, model, *, state, key, step):
        return model, acted(model, state, key, step)

    def optimizer(self):
        return OptimizerConfig(optimizer_type="sgd", learning_rate=0.01)
