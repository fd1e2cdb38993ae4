"""A run's programs: one for each form of batch that it meets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._data.batches import Block, Form
from .._errors import SetupError, warn
from .._experiment.describe import graph_constants
from .accumulation import Pending
from .fused import fused_step
from .inference import Control as InferenceControl
from .inference import FusedInference, predictions
from .inputs import Carry, Control, Schedules
from .programs import Origin, Program, abstract
from .rule import StepRule
from .state import Slot, TrainState, Weights
from .stepper import StepShape
from .task import Task

_MANY_SHAPES = 8
Result = TypeVar("Result")


class EditedError(SetupError):
    """Batches of two shapes would get two versions of a hook."""


class _Catalogue:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._programs: dict[Any, dict[Form, Program]] = {}

    def _program(self, kind: Any, form: Form, build: Callable[[], Program]) -> Program:
        known = self._programs.setdefault(kind, {})
        if form not in known:
            first = next(iter(known), None)
            if first is not None and known[first].is_outdated():
                raise EditedError(
                    "A hook, or something that it reads, has changed since this run first traced "
                    f"it, and a batch of a new shape ({first.difference(form)}) would get the new "
                    "version. Undo the edit, or set up again. To vary a value during a run, make "
                    "it a Device field; for randomness, use the hook's key."
                )
            known[form] = build()
            if len(known) == _MANY_SHAPES:
                warn(
                    f"Batches have come in {len(known)} shapes, and each one compiles: "
                    f"{list(known)[-2].difference(form)}. Pad them to a few sizes."
                )
        return known[form]

    def _origin(
        self, kind: str, block: Block, state: TrainState | Weights, **settings: Any
    ) -> Origin:
        task = self._task
        arrays = [
            *zip(block.form.names, block.form.leaves, strict=True),
            *zip(
                (f"Device {n}" for n in task.fields.skeleton.names), task.fields.types, strict=True
            ),
            *zip(task.model.names, [*state.params, *task.context.frozen], strict=True),
        ]
        settings |= {
            "the experiment": type(task.experiment).__name__,
            "the number of examples": len(block.resident[0]) if block.resident else "streamed",
            "precision": "bfloat16" if task.autocasts else "float32",
            "compiler_options": task.compiler_options,
            "the mesh": task.placement.mesh,
        }
        facts = graph_constants(task.experiment) | {k: str(v) for k, v in settings.items()}
        return Origin(kind, facts | {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays})

    def _replicated(self, shape: tuple[int, ...], dtype: Any, weak: bool = False) -> Any:
        sharding = self._task.placement.replicated
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak)


class TrainingPrograms(_Catalogue):
    def __init__(
        self, mode: StepRule, slots: Sequence[Slot], table_steps: int, accum: int, state: TrainState
    ) -> None:
        super().__init__(mode.task)
        self.mode, self.slots, self.table_steps, self._accum = mode, slots, table_steps, accum
        types, scalar = abstract(state), self._replicated((), jnp.result_type(float))
        pending = None
        if accum > 1:
            grads = [x.update(dtype=_at_least_float32(x.dtype)) for x in types.params]
            pending = Pending(grads, scalar, scalar, types.layer_state)
        self.carry_types = Carry(types, self._replicated((), np.int32), pending)
        tables = [
            self._replicated((table_steps, *slot.type.shape), slot.type.dtype, slot.type.weak_type)
            for slot in slots
        ]
        self._schedule_types = Schedules(tables, self._replicated((len(slots),), bool), scalar)

    def for_block(self, block: Block, members: int | None = None) -> Program:
        """With `members`, the step of that many runs at once, their inputs stacked."""
        return self._program(members, block.form, lambda: self._build(block, members))

    def for_blocks(self, blocks: Sequence[Block], members: int | None = None) -> list[Program]:
        """The compiled programs of whole steps, checked against each other."""
        programs = [self.for_block(block, members) for block in blocks]
        first, position = next(iter(self._programs[members].values())).results[1], 0
        for i, (block, program) in enumerate(zip(blocks, programs, strict=True)):
            records = program.results[1]
            if records.losses != first.losses:
                raise SetupError(
                    f"The loss must have the same terms for every batch: {first.losses}, then "
                    f"{records.losses}."
                )
            shares_a_step = position % self._accum and block.form != blocks[i - 1].form
            if shares_a_step and not (
                records.is_weighted and programs[i - 1].results[1].is_weighted
            ):
                raise unweighted(blocks[i - 1].form, block.form, "loss")
            position += block.size
            program.compiled()
        return programs

    def _build(self, block: Block, members: int | None) -> Program:
        is_stacked = members is not None
        shape = StepShape(
            self.mode, self.slots, self._accum, block.form, block.capacity, is_stacked
        )
        control = self._replicated((len(Control._fields),), np.int32)
        own = (self.carry_types, self._task.context_types, self._schedule_types)
        arguments = (*own, abstract(list(block.tables)), list(block.resident), control)
        function: Any = functools.partial(fused_step, shape)
        if members is not None:
            # Each member has its own order of resident data, but all read one stream.
            stacked = len(own) + bool(block.resident)
            function = jax.vmap(function, (0,) * stacked + (None,) * (len(arguments) - stacked))
            leading = jax.tree.map(
                lambda x: x.update(shape=(members, *x.shape)), arguments[:stacked]
            )
            arguments = (*leading, *arguments[stacked:])
        task = self._task
        state = self.carry_types.state
        ema = "on" if state.ema_weight else "off"
        origin = self._origin("the training step", block, state, accum=self._accum, ema=ema)
        return Program(function, arguments, task.placement, task.compiler_options, origin, True)


class InferencePrograms(_Catalogue):
    def __init__(self, task: Task, rule: StepRule | None = None) -> None:
        super().__init__(task)
        self._rule = rule

    def params(self, state: TrainState) -> list[jax.Array]:
        """Those of `run.model`. A loaded run has no optimizer, and holds them as they are."""
        return state.params if self._rule is None else self._rule.prescribed_params(state)

    def weights(self, state: TrainState) -> Weights:
        if state.ema_weight:
            return Weights(self._task.average.params(state), self._task.average.layer_state(state))
        return Weights(self.params(state), state.layer_state)

    def on_one_version(
        self, one_pass: Callable[["InferencePrograms"], Result], *, can_repeat: bool
    ) -> Result:
        """`one_pass` with these programs. If an edit is met on the way, again with new ones."""
        try:
            return one_pass(self)
        except EditedError:
            if not can_repeat:
                raise
        return one_pass(InferencePrograms(self._task, self._rule))

    def for_block(self, of_batch: Callable[..., Any], block: Block, state: Weights) -> Program:
        def build() -> Program:
            task = self._task
            if not block.tables:
                raise SetupError("A batch to evaluate must hold an array, as [points] does.")
            control = self._replicated((len(InferenceControl._fields),), np.int32)
            arguments = (state, task.context_types, list(block.tables), control)
            function = FusedInference(task, of_batch, block.form).__call__
            origin = self._origin(
                "prediction" if of_batch is predictions else "evaluation", block, state
            )
            return Program(function, arguments, task.placement, task.compiler_options, origin)

        return self._program(of_batch, block.form, build)


def unweighted(one: Form, other: Form, name: str) -> SetupError:
    fix = "sx.Loss(value, weight=...)" if name.startswith("loss") else "sx.Mean(total, count)"
    return SetupError(
        f"Batches differ in shape ({one.difference(other)}), and their arrays share no leading "
        f"size, so the weight of each batch's {name!r} is unknown. Return it as {fix}."
    )


def _at_least_float32(dtype: Any) -> Any:
    return np.float32 if dtype.itemsize < 4 else dtype
