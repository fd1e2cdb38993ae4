"""Evaluation and prediction on the host: send blocks, then combine the batches' results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

from .._compile.debugging import is_eager
from .._core.errors import SetupError
from .._data.batches import Block, Form
from .._data.validation import ValidationSet
from .._experiment.experiment import Experiment
from .._experiment.hooks import defines, keywords_of
from .._experiment.metrics import Concat
from .._progress.snapshot import Snapshot
from .._step.inference import EVALUATION, PREDICTION, Control, Purpose
from .._step.programs import InferencePrograms, unweighted
from .._step.state import Context, TrainState
from .._step.statistics import Statistics
from .._step.task import Task

_Around: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class _Result(NamedTuple):
    """What one call of a program gave: tables, of which the first `size` rows are batches."""

    form: Form
    size: int
    tables: PyTree

    def on_host(self) -> "_Result":
        tables = jax.tree.map(lambda table: np.asarray(table)[: self.size].copy(), self.tables)
        return self._replace(tables=tables)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """All that a run needs in order to evaluate and predict, beside its state.

    Attributes:
        task: The experiment and the model, without their arrays.
        context: The frozen weights and the Device fields.
        programs: The compiled hooks.
    """

    task: Task
    context: Context
    programs: InferencePrograms

    @property
    def experiment(self) -> Experiment:
        return self.task.experiment

    def evaluate(
        self,
        snapshot: Snapshot,
        blocks: Iterable[Block],
        compiling: _Around = contextlib.nullcontext,
    ) -> dict[str, Any]:
        """The loss and the metrics over all batches, after `finalize_metrics`.

        `compiling` gives a context manager to go around whatever may compile.
        """
        results = list(self._results(EVALUATION, snapshot, blocks, compiling))
        _check_alike(results)
        statistics: list[Statistics] = [result.tables for result in results]
        metrics = {}
        for i, (name, kind) in enumerate(statistics[0].kinds):
            parts = zip(*(statistic.values[i] for statistic in statistics), strict=True)
            try:
                metrics[name] = _plain(kind.of_all(*map(list, parts)))
            except ValueError as error:
                raise SetupError(f"The metric {name!r} differs between batches: {error}") from None
        # The loss is kept even where the hook returns only what it computed.
        loss = {name: value for name, value in metrics.items() if name == "loss"}
        finalized = self.experiment.finalize_metrics(metrics)
        if not isinstance(finalized, Mapping):
            raise SetupError(f"finalize_metrics() must return a dict, not {finalized!r:.80}.")
        return loss | {name: _plain(value) for name, value in finalized.items()}

    def predict(self, snapshot: Snapshot, blocks: Iterable[Block]) -> PyTree:
        """The outputs of `forward` for all batches, joined along their first axis."""

        def joined(*tables: np.ndarray) -> np.ndarray:
            try:
                return Concat.of_all([t[:, None] if t.ndim == 1 else t for t in tables])
            except ValueError as error:
                raise SetupError(f"forward()'s outputs differ between batches: {error}") from None

        results = self._results(PREDICTION, snapshot, blocks, contextlib.nullcontext)
        return jax.tree.map(joined, *(result.tables for result in results))

    def scalar_names(self, state: TrainState, sets: Sequence[ValidationSet]) -> list[str] | None:
        """Traces the hooks, and tells what validation will give, unless `finalize_metrics` does.

        Raises:
            SetupError: If one of the metrics is sure not to be a scalar.
        """
        weights = self.programs.weight_types(state)
        programs = [self.programs.for_block(EVALUATION, data.first, weights) for data in sets]
        if defines(self.experiment, "finalize_metrics"):
            return None
        if any(program.results is None for program in programs):  # A hook needs concrete values.
            return None
        names = []
        for data, program in zip(sets, programs, strict=True):
            statistics: Statistics = program.results
            for (name, kind), tables in zip(statistics.kinds, statistics.values, strict=True):
                if kind is Concat or any(table.ndim > 1 for table in tables):
                    raise not_scalar(name)
                names.append(data.prefix + name)
        return names

    def reads(self, fields: Collection[str], block: Block) -> bool:
        """Whether evaluation reads one of these Device fields, or its loss the step."""
        if self._takes_step:
            return True
        if not fields:
            return False
        used = self.programs.used_context(block).device
        return any(used[self.task.fields.positions[name]] for name in fields)

    @functools.cached_property
    def _takes_step(self) -> bool:
        return defines(self.experiment, "loss") and "step" in keywords_of(self.experiment, "loss")

    def on_device(self, state: TrainState, like: TrainState) -> TrainState:
        """A state from host memory, with those arrays back in place that evaluation takes."""
        if not self.programs.needs_optimizer:
            state = state._replace(optimizer=[])
            like = like._replace(optimizer=[])
        return self.task.placement.restored(state, like)

    def context_at(self, snapshot: Snapshot) -> Context:
        """With the Device fields as that step applied them."""
        return self.task.with_device_values(self.context, snapshot.progress.device_values)

    def _results(
        self, purpose: Purpose, snapshot: Snapshot, blocks: Iterable[Block], compiling: _Around
    ) -> Iterator[_Result]:
        """Each call is read only after the next is launched, so the device does not wait."""
        waiting = None
        for result in self._launched(purpose, snapshot, blocks, compiling):
            if waiting is not None:
                yield waiting.on_host()
            waiting = result
        assert waiting is not None
        yield waiting.on_host()

    def _launched(
        self, purpose: Purpose, snapshot: Snapshot, blocks: Iterable[Block], compiling: _Around
    ) -> Iterator[_Result]:
        weights = self.programs.weights(snapshot.state)
        context = self.context_at(snapshot)
        position = 0
        for block in blocks:
            with compiling():
                program = self.programs.for_block(purpose, block, weights)
                if not is_eager():
                    program.compiled()
            # Large outputs get short tables, so a block may take several calls.
            rows = min((len(x) for x in jax.tree.leaves(program.results)), default=block.size)
            for start in range(0, block.size, rows):
                size = min(rows, block.size - start)
                control = np.array(Control(start, size, position, snapshot.progress.step), np.int32)
                tables = program(weights, context, list(block.tables), control)
                yield _Result(block.form, size, tables)
            position += block.size


def not_scalar(name: str) -> SetupError:
    return SetupError(
        f"The metric {name!r} is not a scalar, so validation cannot record it. "
        "Reduce it in finalize_metrics(), or leave it out there."
    )


def _check_alike(results: list[_Result]) -> None:
    """Batches of several shapes must give the same metrics, and a weight for each mean."""
    first = results[0]
    other_form = next((result.form for result in results if result.form != first.form), None)
    for result in results:
        if other_form is not None and result.tables.unweighted:
            raise unweighted(first.form, other_form, result.tables.unweighted[0])
        if result.tables.kinds != first.tables.kinds:
            raise SetupError("metrics() must return the same metrics for every batch.")


def _plain(value: Any) -> Any:
    """A Python number in place of an array without axes."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value
