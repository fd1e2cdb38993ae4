"""Refusing what looks like a hook or a setting, and is read by nothing."""

import contextlib
from collections.abc import Collection

import jax

from ..._core.errors import SetupError
from ..._data.batches import Block, read_batch
from ..._experiment.near_misses import unread_near_misses
from ..._loop.evaluation import Evaluator
from ..._step.inference import infer
from ..._step.state import Context, TrainState, Weights


def refuse_near_misses(
    evaluator: Evaluator, state: TrainState, block: Block, given: Collection[str]
) -> None:
    """For an experiment whose step has been traced. `given` holds the settings that are given."""
    experiment = evaluator.experiment
    if not unread_near_misses(experiment, given):
        return
    # A helper may serve only a hook that training has no need to trace.
    for hook in ("metrics", "forward"):
        with contextlib.suppress(Exception):
            _trace(hook, evaluator, state, block)
    for message in unread_near_misses(experiment, given):
        raise SetupError(message)


def _trace(hook: str, evaluator: Evaluator, state: TrainState, block: Block) -> None:
    def call(weights: Weights, context: Context) -> None:
        batch = read_batch(block.form, block.tables, block.resident, 0)
        infer(evaluator.task, weights, context, batch, jax.random.key(0), step=0)(hook)

    jax.eval_shape(call, evaluator.programs.weight_types(state), evaluator.task.context_types)
