"""What the user holds."""

import dataclasses
import functools
import html
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import PyTree

from ._data.array_loader import is_whole_number
from ._data.loaders import is_one_shot
from ._data.single_pass import blocks_of
from ._errors import SetupError
from ._experiment.device_fields import as_given
from ._experiment.experiment import with_values
from ._experiment.hooks import require
from ._export import export
from ._history import History
from ._loop.driver import Driver
from ._loop.evaluation import Evaluator
from ._plan.plan import Plan
from ._plan.report import field_lines, report
from ._snapshot import Snapshot, StopReason
from ._step.catalogue import InferencePrograms
from ._step.state import Weights
from ._step.task import Task


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A training run at one step. It never changes: `train` returns a new one."""

    _task: Task
    _inference: InferencePrograms
    _snapshot: Snapshot
    _plan: Plan | None  # A run from `load` has none.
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

    @functools.cached_property
    def model(self) -> Any:
        """The model, in its own class and with its own inference flags.

        With a schedule-free optimizer or `optax.lookahead`, it has the weights that those prescribe
        for evaluation.
        """
        params = self._inference.params(self._snapshot.state)
        return self._task.model.fill([*params, *self._task.context.frozen])

    @property
    def params(self) -> Any:
        """The model's arrays, with `None` for its other leaves."""
        return eqx.filter(self.model, eqx.is_array)

    @functools.cached_property
    def ema_model(self) -> Any:
        """The moving average of the model, or `None` without `ema=`."""
        if not self._snapshot.state.ema_weight:
            return None
        return self._task.model.fill([*self._weights.params, *self._task.context.frozen])

    @functools.cached_property
    def eval_model(self) -> Any:
        """The model that `evaluate` uses: averaged if there is an average, in inference mode."""
        model = self._task.model.fill([*self._weights.params, *self._task.context.frozen])
        return eqx.nn.inference_mode(model)

    @property
    def eval_state(self) -> Any:
        """The layer state that goes with `eval_model` and `ema_model`."""
        return self._task.layer_state.fill(self._weights.layer_state)

    @property
    def state(self) -> Any:
        """The `eqx.nn.State` of a stateful model, else `None`. Each read gives an unused one."""
        return self._task.layer_state.fill(self._snapshot.state.layer_state)

    @property
    def optimizer(self) -> Any:
        """The `Optimizer`, or in manual mode the dict of them."""
        return self._trainable.training.mode.optimizers.fill(self._snapshot.state.optimizer)

    @functools.cached_property
    def experiment(self) -> Any:
        """The experiment, with its Device fields as last applied."""
        given, applied = self._task.experiment, self._snapshot.progress.device_values
        return with_values(given, {name: as_given(given, name, v) for name, v in applied.items()})

    def train(self, until: int | None = None) -> "Run":
        """The run at the horizon, or at step `until`."""
        if until is not None and not (
            is_whole_number(until) and self.step <= until <= self.total_steps
        ):
            raise SetupError(
                f"until must be a step from {self.step} to the horizon, {self.total_steps}, "
                f"not {until!r}."
            )
        return Driver([(self._trainable, self._snapshot)], as_run).train(until)[0]

    def best(self) -> "Run":
        """The run at its best validation, by `monitor`."""
        progress = self._snapshot.progress
        if progress.standing.best_step == self.step:
            return self
        if progress.best is not None:
            state = self._task.placement.restored(progress.best.state, self._snapshot.state)
            return dataclasses.replace(self, _snapshot=progress.best._replace(state=state))
        if progress.standing.best_step is None:
            raise SetupError(
                "This run has no best: that needs val=, and a finite validation of monitor."
            )
        raise SetupError(
            f"The best run, of step {progress.standing.best_step}, is not in memory. "
            "Read it with sx.load(experiment, run_dir, 'best')."
        )

    def evaluate(self, loader: Any) -> dict[str, Any]:
        """The loss and metrics over every example of `loader`, in inference mode."""
        return self._infer(Evaluator.evaluate, loader)

    def predict(self, loader: Any) -> PyTree:
        """The outputs of `forward` for every example of `loader`, in order, as NumPy arrays."""
        require(self._task.experiment, "forward", "to predict")
        return self._infer(Evaluator.predict, loader)

    def export(self, path: str | os.PathLike[str], example_batch: PyTree) -> None:
        """Writes `forward.stablehlo`, for any batch size, and `weights.safetensors` into `path`."""
        require(self._task.experiment, "forward", "to be exported")
        export(self._task, self._weights, self._snapshot, path, example_batch)

    @functools.cached_property
    def _weights(self) -> Weights:
        return self._inference.weights(self._snapshot.state)

    def _infer(self, method: Callable[..., PyTree], loader: Any) -> PyTree:
        placement = self._task.placement

        def one_pass(programs: InferencePrograms) -> PyTree:
            evaluator = Evaluator(self._task, programs, self._snapshot)
            return method(evaluator, blocks_of(loader, placement, "The loader"))

        with placement.together():
            return self._inference.on_one_version(one_pass, can_repeat=not is_one_shot(loader))

    @property
    def _trainable(self) -> Plan:
        if self._plan is None:
            raise SetupError(
                "A run from sx.load is for inference, and has no optimizer. To train on, call "
                "sx.train with run_dir= and resume=True."
            )
        return self._plan

    def __repr__(self) -> str:
        name = type(self._task.experiment).__name__
        notes = (
            [f"stopped: {self.stop_reason}"] if self.stop_reason not in (None, "horizon") else []
        )
        notes += [f"{self.skipped:,} skipped"] if self.skipped else []
        return (
            f"<Run of {', '.join([name, f'step {self.step:,} of {self.total_steps:,}', *notes])}>"
        )

    def __str__(self) -> str:
        shown = [n for n in self.history if n.startswith(("loss", "val/")) and len(self.history[n])]
        width = max(map(len, shown), default=0)
        lines = [f"  {name:{width}}  {self.history[name][-1]:.4g}" for name in shown]
        if (best_step := self._snapshot.progress.standing.best_step) is not None:
            lines.append(f"  best validation at step {best_step:,}")
        return "\n".join([repr(self)[1:-1], *lines, "", binding_report(self)])

    def _repr_html_(self) -> str:
        return as_html(str(self))


def as_html(text: str) -> str:
    # Jupyter's HTML export gives a bare <pre> a proportional font, which breaks columns.
    style = "font-family: monospace; line-height: 1.3; white-space: pre; overflow-x: auto"
    return f'<pre style="{style}">{html.escape(text)}</pre>'


def as_run(plan: Plan, snapshot: Snapshot) -> Run:
    return Run(plan.task, plan.inference, snapshot, plan, plan.horizon.total)


def binding_report(run: Run) -> str:
    """What each schedule key and parameter group resolved to, then the run's other facts."""
    if run._plan is None:
        return "\n".join(["Loaded for inference.", *filter(None, field_lines(run._task))])
    return report(run._plan)
