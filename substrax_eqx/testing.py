"""Assertions for your own tests, on chex."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ._api.assembly.setup import plan_trial
from ._api.run import DivergenceError, Run, run_of
from ._api.train import setup, train
from ._compile import program as programs
from ._core.arrays import bits_of
from ._core.errors import SetupError
from ._core.names import TRAINING, VALIDATION
from ._core.trees import dotted, leaves_of, paths_of
from ._data.array_loader import ArrayLoader
from ._data.batches import read_batch
from ._experiment.experiment import Experiment
from ._progress.history import History
from ._step.automatic import Automatic
from ._step.rule import MicroBatch
from .optim._filters import PARAMETERS, FilterLike, select, select_among

__all__ = ["assert_frozen", "assert_max_compiles", "assert_resumes", "assert_trains"]

_MEASURED = ("loss", "grad_norm", TRAINING, VALIDATION)  # How the names of results begin.


@contextlib.contextmanager
def assert_max_compiles(n: int) -> Iterator[None]:
    """Fails if the block compiles more than `n` training, evaluation or prediction programs.

    The message says how each one differs from the program of its kind that came before it.
    """
    compiled: list[str] = []
    programs.compile_listeners.append(compiled.append)
    try:
        yield
    finally:
        programs.compile_listeners.remove(compiled.append)
    if len(compiled) > n:
        listed = "".join(f"\n  {i}. {reason}" for i, reason in enumerate(compiled, start=1))
        raise AssertionError(f"{len(compiled)} programs compiled, but {n} were allowed:{listed}")


def assert_trains(
    experiment: Experiment,
    batch: PyTree,
    *,
    steps: int = 300,
    fall: float | None = 0.5,
    **settings: Any,
) -> None:
    """Overfits one batch.

    Fails, naming them, if trained parameters never get a gradient; or if the loss falls by less
    than the share `fall` of its first value. `fall=None` suits a loss that need not, like a GAN's.
    """
    loader = None if batch is None else [batch]
    start = run_of(*plan_trial(experiment, loader, settings, steps))
    try:
        run = start.train()
    except DivergenceError as error:
        raise AssertionError(f"Training on one batch diverged. {error}") from error
    if idle := _without_gradient(start, run):
        raise AssertionError(
            f"{len(idle)} trained parameters got no gradient: {', '.join(idle)}. The loss does not "
            "depend on them; use them, or freeze them."
        )
    losses = run.history["loss"]
    first, last = losses[0], losses[-(steps // 20 + 1) :].mean()
    if fall is not None and not last < first - fall * abs(first):
        raise AssertionError(
            f"The loss went from {first:.4g} to {last:.4g} in {steps} steps on one batch, "
            f"not a fall of {fall:.0%}. Check the learning rate, and the loss's sign and targets."
        )


def _without_gradient(start: Run, end: Run) -> list[str]:
    """Both ends are checked, as a layer that starts at zero hides the ones before it."""
    plan = start._trainable
    mode, block, params = plan.training.rule, plan.data.source.first, start._snapshot.state.params
    if not mode.trains_all_params:  # Its gradients are out of sight, so movement stands for them.
        trained = {dotted(paths_of(start.model)[i]) for i in PARAMETERS.select(start.model)}
        pairs = zip(plan.task.model.names, params, end._snapshot.state.params, strict=True)
        return [name for name, a, b in pairs if name in trained and _same_bits(a, b)]

    batch = read_batch(block.form, block.tables, block.resident, 0)
    rule = mode if isinstance(mode, Automatic) else Automatic(plan.task, mode.optimizers)
    propose = plan.task.around_hooks(rule.propose)

    def reached(run: Run) -> list[Any]:
        context = plan.evaluator.context_at(run._snapshot)
        step = jnp.int32(max(run.step, 1))
        example = MicroBatch(batch, jax.random.key(run.step), step, jnp.bool_(True))
        return [
            np.asarray(g).any() for g in propose(run._snapshot.state, context, example).gradients
        ]

    names = plan.task.model.names
    flags = zip((names[i] for i in rule.trained), reached(start), reached(end), strict=False)
    return [name for name, *got in flags if not any(got)]


def assert_frozen(before: PyTree | Run, after: PyTree | Run, where: FilterLike) -> None:
    """Fails unless every array that `where` takes has the same bits in both models or runs."""
    before, after = (x.model if isinstance(x, Run) else x for x in (before, after))
    paths = paths_of(before)
    if paths != paths_of(after):
        unshared = sorted(map(dotted, set(paths) ^ set(paths_of(after))))
        raise AssertionError(f"The models differ in structure, at {', '.join(unshared)}.")
    chosen = sorted(select_among(where, before, select(eqx.is_array, before)))
    if not chosen:
        raise AssertionError(f"{where!r} takes no array of the model, so nothing was checked.")
    old, new = leaves_of(before), leaves_of(after)
    if moved := [dotted(paths[i]) for i in chosen if not _same_bits(old[i], new[i])]:
        raise AssertionError(f"{len(moved)} of {len(chosen)} arrays changed: {', '.join(moved)}.")


def assert_resumes(experiment: Experiment, loader: Any, *, at: int, **settings: Any) -> None:
    """Fails unless a run saved at step `at` and resumed from disk equals one never stopped.

    `loader` may be a function that builds a new loader, as a restarted script would. Otherwise
    each run gets a copy.
    """
    settings = {"progress": False, "loggers": (), **settings}
    unsaved = {"run_dir": None, "resume": False, "checkpoint_every": None}
    whole = train(experiment, _fresh(loader), **settings | unsaved)
    if not 0 < at < whole.step:
        raise SetupError(f"at={at} would test no resume, as the run ends at step {whole.step}.")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        saved = settings | {"run_dir": folder, "resume": True}
        setup(experiment, _fresh(loader), **saved).train(until=at)
        resumed = train(experiment, _fresh(loader), **saved)

    warned = [str(warning.message) for warning in caught if warning.category is UserWarning]
    cause = " ".join(dict.fromkeys(warned)) or (
        "Look for a loader, hook or schedule that keeps state of its own, or draws randomness "
        "from anything but `key`."
    )
    if difference := _first_difference(whole.history, resumed.history):
        step, name = difference
        when = f"Resumed at step {at}" if step > at else "Even before any resume"
        raise AssertionError(f"{when}, {name!r} differs from step {step}. {cause}")
    chex.assert_trees_all_equal(
        *(jax.tree.map(bits_of, run._snapshot.state) for run in (whole, resumed)),
        custom_message=f"Resumed at step {at}, the run ends differently. {cause}",
    )


def _fresh(loader: Any) -> Any:
    if callable(loader) and not isinstance(loader, Iterable):
        return loader()
    if type(loader) in (ArrayLoader, list):  # They keep no state, and may be large.
        return loader
    try:
        return copy.deepcopy(loader)
    except TypeError as error:
        raise SetupError(
            f"A {type(loader).__name__} cannot be copied. Pass a function that builds the loader."
        ) from error


def _first_difference(one: History, other: History) -> tuple[int, str] | None:
    """The step and the name. Within a step a scheduled value comes first, as the likelier cause."""
    found = []
    for name in {*one, *other}:
        a, b = (
            dict(zip(h.steps(name), h[name], strict=True)) if name in h else {}
            for h in (one, other)
        )
        same = {step for step in a.keys() & b.keys() if _same_bits(a[step], b[step])}
        if steps := (a.keys() | b.keys()) - same:
            found.append((int(min(steps)), _rank(name), name))
    return min(found)[::2] if found else None


def _rank(name: str) -> int:
    return next((i for i, start in enumerate(_MEASURED) if name.startswith(start)), -1)


def _same_bits(one: Any, other: Any) -> bool:
    one, other = np.asarray(bits_of(one)), np.asarray(bits_of(other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and one.tobytes() == other.tobytes()
