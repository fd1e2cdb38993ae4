"""An update through the adapter against optax alone, in a loop of one's own."""

import equinox as eqx
import jax
import optax

from substrax_eqx import optim
from tests.benchmarks.peers import KEY
from tests.benchmarks.timing import race, show
from tests.benchmarks.workloads import CLIP, DECAY, RATE

CONFIG = optim.OptimizerConfig(
    optimizer_type="adamw",
    learning_rate=RATE,
    weight_decay=DECAY,
    weight_decay_filter=optim.EXCLUDE_BIAS_AND_NORM_SCALE,
    gradient_clip_norm=CLIP,
)


def adamw(learning_rate, weight_decay):
    return optax.adamw(learning_rate, weight_decay=weight_decay, mask=optim.mask_callable(CONFIG))


def chained(model, wrap):
    chain = optax.chain(wrap(optax.clip_by_global_norm)(CLIP), wrap(adamw)(RATE, DECAY))

    def update(model, state, grads):
        updates, state = chain.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state

    return update, chain.init(eqx.filter(model, eqx.is_inexact_array))


def call_by_call(model, update, state, steps):
    step, grads = eqx.filter_jit(update), eqx.filter(model, eqx.is_array)

    def run():
        carry = model, state
        for _ in range(steps):
            carry = step(*carry, grads)

    return run, steps


def scanned(model, update, state, steps):
    params = eqx.filter(model, eqx.is_array)

    def step(carry, _):  # The parameters serve as the gradient, so that it changes with each step.
        return update(*carry, carry[0]), None

    loop = jax.jit(lambda carry: jax.lax.scan(step, carry, length=steps))
    return lambda: jax.block_until_ready(loop((params, state))), steps


def main():
    builds = {}
    for leaves in (10, 1000):
        model = eqx.nn.MLP(32, 32, 32, leaves // 2 - 1, key=KEY)
        updates = {
            "optax, the same chain": chained(model, optax.inject_hyperparams),
            "optax, nothing injected": chained(model, lambda factory: factory),
            "adapter": (lambda m, o, g: o.update(m, g), optim.create_optimizer(model, CONFIG)),
        }
        for title, loop, work in (("filter_jit", call_by_call, 2000), ("scan", scanned, 40_000)):
            entrants = {name: loop(model, *u, work // leaves) for name, u in updates.items()}
            show(f"{leaves:,} leaves, under {title}", race(entrants, rounds=41))
        builds[f"{leaves:,} leaves"] = lambda m=model: optim.create_optimizer(m, CONFIG), leaves
    show("create_optimizer, per leaf", race(builds))


if __name__ == "__main__":
    main()
