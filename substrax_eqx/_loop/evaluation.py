"""Evaluation and prediction on the host: feed blocks, then combine the batches' results."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._data.batches import Block, Form
from .._errors import SetupError
from .._experiment.metrics import Concat
from .._snapshot import Snapshot
from .._step.catalogue import InferencePrograms, unweighted
from .._step.inference import Control, predictions, statistics
from .._step.task import Task


@dataclasses.dataclass(frozen=True)
class Evaluator:
    task: Task
    programs: InferencePrograms
    snapshot: Snapshot

    def evaluate(self, blocks: Iterable[Block]) -> dict[str, Any]:
        forms, results = zip(*self._results(statistics, blocks), strict=True)
        other = next((form for form in forms if form != forms[0]), None)
        for result in results:
            if other is not None and result.unweighted:
                raise unweighted(forms[0], other, result.unweighted[0])
            if result.kinds != results[0].kinds:
                raise SetupError("metrics() must return the same metrics for every batch.")
        metrics = {}
        for i, (name, kind) in enumerate(results[0].kinds):
            try:
                value = kind.of_all(*map(list, zip(*(r.values[i] for r in results), strict=True)))
            except ValueError as error:
                raise SetupError(f"The metric {name!r} differs between batches: {error}") from None
            metrics[name] = _plain(value)
        # The loss is kept even where the hook returns only what it computed.
        loss = {"loss": metrics["loss"]} if "loss" in metrics else {}
        finalized = self.task.experiment.finalize_metrics(metrics)
        if not isinstance(finalized, Mapping):
            raise SetupError(f"finalize_metrics() must return a dict, not {finalized!r:.80}.")
        return loss | {name: _plain(value) for name, value in finalized.items()}

    def predict(self, blocks: Iterable[Block]) -> PyTree:
        def joined(*tables: np.ndarray) -> np.ndarray:
            try:
                return Concat.of_all([t[:, None] if t.ndim == 1 else t for t in tables])
            except ValueError as error:
                raise SetupError(f"forward()'s outputs differ between batches: {error}") from None

        return jax.tree.map(joined, *(result for _, result in self._results(predictions, blocks)))

    def _results(
        self, of_batch: Callable[..., Any], blocks: Iterable[Block]
    ) -> Iterator[tuple[Form, Any]]:
        """Each call is read only after the next is launched, so the device does not wait."""
        waiting = None
        for call in self._calls(of_batch, blocks):
            if waiting is not None:
                yield _read(*waiting)
            waiting = call
        assert waiting is not None
        yield _read(*waiting)

    def _calls(
        self, of_batch: Callable[..., Any], blocks: Iterable[Block]
    ) -> Iterator[tuple[Form, int, Any]]:
        state, progress = self.programs.weights(self.snapshot.state), self.snapshot.progress
        context, position = self.task.with_device_values(progress.device_values), 0
        for block in blocks:
            program = self.programs.for_block(of_batch, block, state)
            length = min((len(x) for x in jax.tree.leaves(program.results)), default=block.size)
            for start in range(0, block.size, length):
                size = min(length, block.size - start)
                control = np.array(Control(start, size, position, progress.step), np.int32)
                yield block.form, size, program(state, context, list(block.tables), control)
            position += block.size


def _read(form: Form, size: int, tables: PyTree) -> tuple[Form, PyTree]:
    return form, jax.tree.map(lambda table: np.asarray(table)[:size].copy(), tables)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value
