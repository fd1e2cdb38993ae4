"""What the user holds, and the exceptions that carry it."""

import contextlib
import dataclasses
import functools
import html
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, Unpack

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from .._core.errors import SetupError, carrying
from .._core.names import summarised
from .._core.numbers import is_whole_number
from .._data.loaders import is_one_shot
from .._data.single_pass import blocks_of
from .._experiment.device_fields import as_given
from .._experiment.experiment import Experiment, Model, with_values
from .._experiment.hooks import require
from .._experiment.settings import Settings
from .._loop.evaluation import Evaluator
from .._loop.trainee import SingleRun
from .._progress.history import History
from .._progress.snapshot import Snapshot, StopReason
from .._progress.timing import Timing
from .._step.programs import EditedError
from .._step.state import Weights
from .assembly import loop
from .assembly.loading import Loaded
from .assembly.plan import Plan
from .assembly.replacing import replaced
from .assembly.report import change_lines, field_lines, report
from .assembly.saving import save
from .assembly.source import Source
from .divergence import diagnose
from .export import export

KEPT: Any = ...
"""Stands for the run's own loader, as `None` is a loader too."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run(Generic[Model]):
    """A training run at one step. It never changes: `train` returns a new one."""

    _evaluator: Evaluator
    _snapshot: Snapshot
    _plan: Plan | Loaded
    total_steps: int
    """The horizon."""

    @property
    def step(self) -> int:
        """The optimizer steps done, skipped ones included."""
        return self._snapshot.progress.step

    @property
    def skipped(self) -> int:
        """The steps whose update `on_nonfinite="skip"` left out."""
        return self._snapshot.progress.skipped

    @property
    def stop_reason(self) -> StopReason | None:
        """Why training stopped here. `None` before it starts, and while it goes on."""
        return self._snapshot.progress.stop_reason

    @property
    def history(self) -> History:
        """The losses, rates, scheduled values and validations so far."""
        return self._snapshot.progress.history

    @property
    def timing(self) -> Timing:
        """The seconds spent so far on compiling, steps, data, validation, callbacks and saving."""
        return self._snapshot.progress.timing

    @functools.cached_property
    def model(self) -> Model:
        """The model, in its own class and with its own inference flags.

        With a schedule-free optimizer or `optax.lookahead`, it has the weights that those prescribe
        for evaluation.
        """
        return self._model_with(self._evaluator.programs.params(self._snapshot.state))

    @property
    def params(self) -> Model:
        """The model's arrays, with `None` for its other leaves."""
        return eqx.filter(self.model, eqx.is_array)

    @functools.cached_property
    def ema_model(self) -> Model | None:
        """The moving average of the model, or `None` if the run keeps none."""
        if not self._snapshot.state.ema_weight:
            return None
        return self._model_with(self._weights.params)

    @functools.cached_property
    def eval_model(self) -> Model:
        """The model that `evaluate` uses: averaged if there is an average, in inference mode."""
        return eqx.nn.inference_mode(self._model_with(self._weights.params))

    @property
    def state(self) -> Any:
        """An unused `eqx.nn.State` of a stateful model, the tree of an `sx.State`, or `None`."""
        return self._evaluator.task.layer_state.fill(self._snapshot.state.layer_state)

    @property
    def eval_state(self) -> Any:
        """The layer state that goes with `eval_model` and `ema_model`."""
        return self._evaluator.task.layer_state.fill(self._weights.layer_state)

    @property
    def optimizer(self) -> Any:
        """The `Optimizer`, or in manual mode the dict of them."""
        return self._trainable.optimizers.skeleton.fill(self._snapshot.state.optimizer)

    @functools.cached_property
    def experiment(self) -> Any:
        """The experiment, with its Device fields as last applied."""
        given = self._evaluator.experiment
        applied = self._snapshot.progress.device_values
        return with_values(given, {name: as_given(given, name, v) for name, v in applied.items()})

    def train(self, until: int | None = None) -> "Run[Model]":
        """Trains on from this step.

        Args:
            until: The step to stop at. By default, the horizon.

        Returns:
            The run where it stopped. This one stays as it is.

        Raises:
            SetupError: `until` is not a step from this one to the horizon.
            DivergenceError: A step was not finite.
            Interrupted: Ctrl-C was pressed.
            Exception: Whatever a loader, a schedule, a hook or a callback raised. Like the two
                before, it carries the last good run as `.run`.
        """
        is_in_range = is_whole_number(until) and self.step <= (until or 0) <= self.total_steps
        if until is not None and not is_in_range:
            raise SetupError(
                f"until must be a step from {self.step} to the horizon, {self.total_steps}, "
                f"not {until!r}."
            )
        plan = self._trainable
        return Training(plan, self._snapshot, loop.Session.of(plan, until=until)).finish()

    def replace(
        self,
        experiment: Experiment[Model] | None = None,
        loader: object = KEPT,
        **settings: Unpack[Settings],
    ) -> "Run[Model]":
        """The run at this step, with some things changed. What is not named stays.

        Args:
            experiment: Other fields, or another class, whose model has the same arrays.
            loader: Other data, or the same in batches of another size.
            **settings: As for `train`. A horizon counts from step 0, `model` gives other weights,
                another kind of `optimizer` starts afresh, and a new `run_dir` makes a branch.

        Returns:
            A run to `train`. Its report lists each change. This one stays as it is.

        Raises:
            SetupError: The run cannot go on under that change. Nothing has then been written.

        Example:
            ```python
            longer = run.replace(max_steps=20_000).train()
            ```
        """
        named: dict[str, object] = {**settings}
        if loader is not KEPT:
            named["loader"] = loader
        if experiment is None:
            experiment = self._evaluator.experiment
        return run_of(*replaced(self._source, experiment, named))

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes what `run_dir` would hold at this step, for `sx.load` and `resume=True`.

        Args:
            directory: A new one, or one that holds an earlier step of this run.

        Raises:
            SetupError: It holds another run, or a step of this one that is no earlier.
            CheckpointError: It cannot be written.
        """
        save(self._source, directory, binding_report(self))

    def best(self) -> "Run[Model]":
        """The run at its best validation, by `monitor`.

        Raises:
            SetupError: There has been no finite validation, or the best is on the disk alone.
        """
        progress = self._snapshot.progress
        best_step = progress.standing.best_step
        if best_step == self.step:
            return self
        if progress.best is not None:
            placement = self._evaluator.task.placement
            state = placement.restored(progress.best.state, self._snapshot.state)
            return dataclasses.replace(self, _snapshot=progress.best._replace(state=state))
        if best_step is None:
            raise SetupError(
                "This run has no best: that needs val=, and a finite validation of monitor."
            )
        raise SetupError(
            f"The best run, of step {best_step}, is not in memory. "
            "Read it with sx.load(experiment, run_dir, 'best')."
        )

    def evaluate(self, loader: object) -> dict[str, Any]:
        """Evaluates `eval_model` on every example of a loader.

        Args:
            loader: Anything that yields batches, such as `[batch]`.

        Returns:
            The loss, its terms and the metrics by name, after `finalize_metrics`.

        Raises:
            SetupError: The loader is empty or endless, or a hook returns something unfit.
        """
        return self._one_pass(Evaluator.evaluate, loader)

    def predict(self, loader: object) -> PyTree:
        """Calls `forward` with `eval_model` on every example of a loader.

        Args:
            loader: Anything that yields batches, such as `[batch]`.

        Returns:
            The outputs as NumPy arrays, joined along their first axis in the loader's order.

        Raises:
            SetupError: The experiment has no `forward`, or its outputs cannot be joined.
        """
        require(self._evaluator.experiment, "forward", "to predict")
        return self._one_pass(Evaluator.predict, loader)

    def export(
        self,
        path: str | os.PathLike[str],
        example_batch: PyTree = None,
        *,
        weights: Literal["all", "trained"] = "all",
    ) -> None:
        """Writes `forward` as a program that runs without this package, and the weights.

        Args:
            path: The folder for `forward.stablehlo` and `weights.safetensors`.
            example_batch: It fixes the structure, the dtypes and every size but the batch's.
                Without one, `weights="trained"` writes no program.
            weights: `"trained"` leaves the frozen ones out of `weights.safetensors`.

        Raises:
            SetupError: `forward` is missing or cannot be exported, or the folder holds another
                tool's file of either name.
        """
        if weights not in ("all", "trained"):
            raise SetupError(f"weights must be 'all' or 'trained', not {weights!r}.")
        if example_batch is not None or weights == "all":
            require(self._evaluator.experiment, "forward", "to be exported")
        context = self._evaluator.context_at(self._snapshot)
        task = self._evaluator.task
        export(task, self._weights, context, self.step, path, example_batch, weights == "trained")

    @functools.cached_property
    def _weights(self) -> Weights:
        return self._evaluator.programs.weights(self._snapshot.state)

    @property
    def _trainable(self) -> Plan:
        if isinstance(self._plan, Loaded):
            raise SetupError(
                "A run from sx.load has no loader or optimizer yet. Give it those with "
                "run.replace(loader=...), or call sx.train with run_dir= and resume=True."
            )
        return self._plan

    @property
    def _source(self) -> Source:
        plan = self._plan
        if isinstance(plan, Loaded):
            return Source.of_loaded(plan, self._evaluator)
        return Source.of_planned(plan, self._snapshot)

    def _model_with(self, params: Sequence[object]) -> Model:
        return self._evaluator.task.model.fill([*params, *self._evaluator.context.frozen])

    def _one_pass(self, method: Callable[..., PyTree], loader: object) -> PyTree:
        """If a hook turns out to have been edited, the pass starts over on the new code."""
        evaluator = self._evaluator
        placement = evaluator.task.placement
        with placement.cluster.together():
            try:
                return method(evaluator, self._snapshot, blocks_of(loader, placement, "The loader"))
            except EditedError:
                if is_one_shot(loader):
                    raise
            evaluator = dataclasses.replace(evaluator, programs=evaluator.programs.emptied())
            return method(evaluator, self._snapshot, blocks_of(loader, placement, "The loader"))

    def __repr__(self) -> str:
        parts = [type(self._evaluator.experiment).__name__]
        parts.append(f"step {self.step:,} of {self.total_steps:,}")
        if self.stop_reason not in (None, "horizon"):
            parts.append(f"stopped: {self.stop_reason}")
        if self.skipped:
            parts.append(f"{self.skipped:,} skipped")
        return f"<Run of {', '.join(parts)}>"

    def __str__(self) -> str:
        history = self.history
        names = [n for n in summarised(history) if len(history[n])]
        width = max(map(len, names), default=0)
        lines = [repr(self).strip("<>")]
        lines += [f"  {name:{width}}  {history[name][-1]:.4g}" for name in names]
        if (best_step := self._snapshot.progress.standing.best_step) is not None:
            lines.append(f"  best validation at step {best_step:,}")
        return "\n".join([*lines, *self.timing.lines(), "", binding_report(self)])

    def _repr_html_(self) -> str:
        return as_html(str(self))


class DivergenceError(ArithmeticError):
    """A step was refused, because it was not finite.

    Attributes:
        step: That step.
        batch: Its batch, as NumPy arrays. With `accum`, a list of them.
        key: The `key` of that batch. With `accum`, a list of them.
        leaves: The paths of the arrays that were the first not to be finite.
        run: The last good run.
    """

    step: int
    batch: PyTree
    key: PRNGKeyArray | list[PRNGKeyArray]
    leaves: list[str]
    run: Run[Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the training.

    Attributes:
        run: The run so far, which can be used or trained further.
    """

    run: Run[Any]


def run_of(plan: Plan, snapshot: Snapshot) -> Run[Any]:
    """The run that this plan has at this snapshot."""
    return Run(plan.evaluator, snapshot, plan, plan.horizon.total)


class Training:
    """One call of `train` on one run. It does not hold on to the snapshot that it starts from."""

    def __init__(self, plan: Plan, start: Snapshot, session: loop.Session) -> None:
        self._plan = plan
        context = plan.evaluator.context_at(start)
        engine = loop.engine_for(plan, loop.first_carry(plan, start), context, start.progress)
        self._trainee = loop.trainee_for(
            plan, start.progress, engine, session, functools.partial(run_of, plan)
        )
        self._driver = loop.driver_for(plan, engine, self._trainee, session)

    def finish(self, *, may_diverge: bool = False) -> Run[Any]:
        """Trains, and returns the run where it stopped."""
        with carrying_last_run([(self._plan, self._trainee)]):
            self._driver.train()
            assert self._trainee.run.result is not None
            run = run_of(self._plan, self._trainee.run.result)
            if run.stop_reason == "diverged" and not may_diverge:
                assert self._trainee.refusal is not None
                diagnosis = diagnose(self._plan, run._snapshot, self._trainee.refusal)
                error = DivergenceError(diagnosis.message)
                vars(error).update(diagnosis.attributes)
                raise error
            return run


@contextlib.contextmanager
def carrying_last_run(trainees: Sequence[tuple[Plan, SingleRun]]) -> Iterator[None]:
    """Puts the first run that was cut short, or else the first, on any exception from inside."""
    try:
        yield
    except BaseException as error:
        runs = [run_of(plan, one.run.result) for plan, one in trainees if one.run.result]
        if not runs:  # The device failed, and took the arrays with it.
            raise
        run = next((run for run in runs if run.stop_reason in ("interrupted", "error")), runs[0])
        if isinstance(error, KeyboardInterrupt):
            stop = Interrupted(f"Stopped at step {run.step}. The run is this exception's `.run`.")
            carrying(stop, run=run)
            raise stop from error.__cause__
        carrying(error, run=run)
        if isinstance(error, Exception) and not isinstance(error, DivergenceError):
            error.add_note(f"The last good run, at step {run.step}, is this exception's `.run`.")
        raise


def as_html(text: str) -> str:
    """Plain text, to be shown as it is in a notebook."""
    # Jupyter's HTML export gives a bare <pre> a proportional font, which breaks columns.
    style = "font-family: monospace; line-height: 1.3; white-space: pre; overflow-x: auto"
    return f'<pre style="{style}">{html.escape(text)}</pre>'


def binding_report(run: Run[Any]) -> str:
    """What each schedule key and parameter group of a run resolved to, then its other facts.

    Args:
        run: Any run. One from `sx.setup` has compiled nothing, so this checks a configuration fast.

    Returns:
        Plain text, 80 columns wide.
    """
    if isinstance(run._plan, Loaded):
        lines = field_lines(run._evaluator.experiment) + change_lines(run._plan.changes)
        return "\n".join(["Loaded for inference.", *filter(None, lines)])
    return report(run._plan)
