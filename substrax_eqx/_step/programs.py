"""A run's programs: one for each form of batch that it meets."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._compile.debugging import is_eager
from .._compile.program import Origin, Program
from .._core.arrays import abstract, zeros_like_type
from .._core.errors import SetupError, warn
from .._core.trees import widened
from .._data.batches import Block, Form
from .._experiment.describe import graph_constants
from .accumulation import Pending
from .examination import examine
from .fused import fused_step
from .inference import EVALUATION, Purpose, fused_inference
from .inference import Control as InferenceControl
from .inputs import Carry, Control, Schedules
from .optimizers import Optimizers
from .records import UNTRACED, Records
from .rule import StepRule
from .state import Context, Slot, TrainState, Weights
from .stepper import StepShape
from .task import Task

_MANY_SHAPES = 8


class EditedError(SetupError):
    """Batches of two shapes would get two versions of a hook."""


class _Catalogue:
    """Builds a program when a form of batch is first met, and keeps it."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._programs: dict[Hashable, dict[Form, Program]] = {}

    def _program(self, kind: Hashable, form: Form, build: Callable[[], Program]) -> Program:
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

    def _origin(self, kind: str, block: Block, params: Sequence[Any], **settings: object) -> Origin:
        """What a program depends on, to explain a compile with."""
        task = self._task
        device_names = [f"Device {name}" for name in task.fields.skeleton.names]
        arrays = [
            *zip(block.form.names, block.form.leaves, strict=True),
            *zip(device_names, task.fields.types, strict=True),
            *zip(task.model.names, [*params, *task.context_types.frozen], strict=True),
        ]
        settings |= {
            "the experiment": type(task.experiment).__name__,
            "the number of examples": len(block.resident[0]) if block.resident else "streamed",
            "precision": "bfloat16" if task.numerics.autocasts else "float32",
            "compiler_options": task.numerics.compiler_options,
            "cpu_rewrites": task.numerics.cpu_rewrites,
            "the mesh": task.placement.mesh,
        }
        facts = graph_constants(task.experiment) | {k: str(v) for k, v in settings.items()}
        return Origin(kind, facts | {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays})

    def _replicated(self, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._task.placement.replicated)


class TrainingPrograms(_Catalogue):
    """The fused step, for each form of batch.

    Attributes:
        rule: The kind of step.
        slots: The leaves that schedules can write.
        accum: Micro-batches in a step.
        carry_types: The types of what one call hands to the next.
    """

    def __init__(
        self, rule: StepRule, state: TrainState, *, slots: Sequence[Slot], rows: int, accum: int
    ) -> None:
        """`state` gives the types, and `rows` is the length of the schedules' tables."""
        super().__init__(rule.task)
        self.rule = rule
        self.slots = slots
        self.accum = accum
        types: TrainState = abstract(state)
        scalar = self._replicated((), jnp.result_type(float))
        pending = None
        if accum > 1:
            gradients = [widened(types.params[i]) for i in rule.trained]
            pending = Pending(gradients, loss=scalar, weight=scalar, layer_state=types.layer_state)
        self.carry_types = Carry(types, streak=self._replicated((), np.int32), pending=pending)
        tables = []
        for slot in slots:
            table = self._replicated((rows, *slot.type.shape), slot.type.dtype)
            tables.append(table.update(weak_type=slot.type.weak_type))
        self._schedule_types = Schedules(
            tables,
            varies=self._replicated((len(slots),), bool),
            ema_rates=self._replicated((rows,), scalar.dtype),
        )

    def carry(self, state: TrainState, streak: int) -> Carry:
        """What the first call takes, between two whole steps."""
        put = self._task.placement.put
        pending = jax.tree.map(lambda like: zeros_like_type(like, put), self.carry_types.pending)
        return Carry(TrainState(*map(list, state)), put(np.int32(streak)), pending)

    def for_block(self, block: Block, members: int | None = None) -> Program:
        """With `members`, the step of that many runs at once, their inputs stacked."""
        return self._program(members, block.form, lambda: self._build(block, members))

    def records_of(self, block: Block) -> Records:
        """What tracing the step on such a block finds out.

        Under `jax.disable_jit` it is `UNTRACED` for a hook that needs concrete values.
        """
        program = self.for_block(block)
        return UNTRACED if program.results is None else _records(program)

    def shape_of(self, block: Block, is_stacked: bool = False) -> StepShape:
        """All that is fixed in the step on such a block."""
        return StepShape(self.rule, self.slots, self.accum, block.form, block.capacity, is_stacked)

    def examination_of(self, block: Block, arguments: tuple[PyTree, ...]) -> Program:
        """`examine`, for such arguments and the batches of such a block."""
        shape = self.shape_of(block)
        records = self.records_of(block)
        return Program(
            _bound(examine, shape),
            arguments,
            self._task.placement,
            self._task.numerics.compiler_options,
            Origin("the examination of a refused step", facts={}, is_announced=False),
            eager_form=lambda results: _bound(examine, shape.eager(records)),
        )

    def for_blocks(self, blocks: Sequence[Block], members: int | None = None) -> list[Program]:
        """The compiled programs of whole steps, checked against each other."""
        programs = [self.for_block(block, members) for block in blocks]
        if is_eager():
            return programs
        layout = _records(next(iter(self._programs[members].values()))).layout
        position = 0
        for i, (block, program) in enumerate(zip(blocks, programs, strict=True)):
            records = _records(program)
            if records.layout != layout:
                raise SetupError(
                    f"The loss must have the same terms for every batch, and metrics of the same "
                    f"kinds and shapes: {layout.names}, then {records.layout.names}."
                )
            shares_a_step = position % self.accum and block.form != blocks[i - 1].form
            if shares_a_step and not (
                records.is_weighted and _records(programs[i - 1]).is_weighted
            ):
                raise unweighted(blocks[i - 1].form, block.form, "loss")
            position += block.size
            program.compiled()
        return programs

    def _build(self, block: Block, members: int | None) -> Program:
        task = self._task
        shape = self.shape_of(block, is_stacked=members is not None)
        own = [self.carry_types, task.context_types, self._schedule_types]
        shared = [list(block.resident), self._replicated((len(Control._fields),), np.int32)]
        # Each member of a stack has its own order of resident data, but all read one stream.
        if block.resident:
            own.append(abstract(list(block.tables)))
        else:
            shared.insert(0, list(block.tables))
        if members is not None:
            own = jax.tree.map(lambda x: x.update(shape=(members, *x.shape)), own)
        in_axes = (0,) * len(own) + (None,) * len(shared)

        def function_of(shape: StepShape) -> Callable[..., tuple[Carry, Records]]:
            if members is None:
                return _bound(fused_step, shape)
            return jax.vmap(_bound(fused_step, shape), in_axes)

        def eager_form(results: tuple[Carry, Records] | None) -> Callable[..., PyTree]:
            return function_of(shape.eager(UNTRACED if results is None else results[1]))

        state = self.carry_types.state
        ema = "on" if state.ema_weight else "off"
        origin = self._origin("the training step", block, state.params, accum=self.accum, ema=ema)
        options = task.numerics.compiler_options
        return Program(
            function_of(shape),
            (*own, *shared),
            task.placement,
            options,
            origin,
            carries=True,
            eager_form=eager_form,
        )


class InferencePrograms(_Catalogue):
    """Evaluation and prediction for each form of batch, and the weights that they take.

    Args:
        task: The experiment and the model.
        optimizers: The run's, which may prescribe the weights. A loaded run has none.
    """

    def __init__(self, task: Task, optimizers: Optimizers | None) -> None:
        super().__init__(task)
        self._optimizers = optimizers

    def emptied(self) -> "InferencePrograms":
        """Programs that will be traced anew, on the code as it is now."""
        return InferencePrograms(self._task, self._optimizers)

    @property
    def needs_optimizer(self) -> bool:
        """Whether the weights to evaluate come from the optimizer's state."""
        return self._optimizers is not None and self._optimizers.prescribe_weights

    def used_context(self, block: Block) -> Context:
        """For each array of the context, whether the evaluation of such a block reads it."""
        _, context, *_ = self._programs[EVALUATION][block.form].used_arguments
        return context

    def params(self, state: TrainState) -> list[Array]:
        """Those of `run.model`."""
        if self._optimizers is None:
            return state.params
        return self._optimizers.prescribed_params(state)

    def weights(self, state: TrainState) -> Weights:
        """What evaluation uses: the moving average, if there is one."""
        if state.ema_weight:
            return Weights(self._task.average.params(state), self._task.average.layer_state(state))
        return Weights(self.params(state), state.layer_state)

    def weight_types(self, state: TrainState) -> Weights:
        """The types of `weights(state)`. The state itself may hold mere types."""
        return abstract(Weights(state.params, state.layer_state))

    def for_block(self, purpose: Purpose, block: Block, weights: Weights) -> Program:
        return self._program(purpose, block.form, lambda: self._build(purpose, block, weights))

    def _build(self, purpose: Purpose, block: Block, weights: Weights) -> Program:
        task = self._task
        if not block.tables:
            raise SetupError("A batch to evaluate must hold an array, as [points] does.")
        control = self._replicated((len(InferenceControl._fields),), np.int32)
        arguments = (weights, task.context_types, list(block.tables), control)
        function = _bound(fused_inference, task, purpose, block.form)
        origin = self._origin(purpose.name, block, weights.params)
        return Program(function, arguments, task.placement, task.numerics.compiler_options, origin)


def unweighted(one: Form, other: Form, name: str) -> SetupError:
    """The error for a mean over batches whose weights are unknown."""
    fix = "sx.Loss(value, weight=...)" if name.startswith("loss") else "sx.Mean(total, count)"
    return SetupError(
        f"Batches differ in shape ({one.difference(other)}), and their arrays share no leading "
        f"size, so the weight of each batch's {name!r} is unknown. Return it as {fix}."
    )


def _bound(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """A partial that keeps its name, which JAX gives the program in logs and profiles."""
    partial = functools.partial(function, *arguments)
    vars(partial)["__name__"] = function.__name__
    return partial


def _records(program: Program) -> Records:
    _, records = program.results
    return records
