"""The fused step: one program call runs a whole block of micro-batches.

The trip count is an input, so a shorter call compiles nothing. A call may start or end inside an
accumulated step, since batches of another shape belong to another program.
"""

import functools
from collections.abc import Sequence

from jaxtyping import Array, Int32

from .._data.batches import read_batch
from .guard import run_block
from .inputs import Carry, Control, Schedules
from .records import Records
from .state import Context
from .stepper import Stepper, StepShape


def fused_step(
    shape: StepShape,
    carry: Carry,
    context: Context,
    schedules: Schedules,
    tables: Sequence[Array],
    resident: Sequence[Array],
    control: Int32[Array, " fields"],
) -> tuple[Carry, Records]:
    """Traced: the carry after a block, and what its steps recorded."""
    read = functools.partial(read_batch, shape.form, tables, resident)
    stepper = Stepper(shape, carry.state, context, schedules, Control(*control), read)
    end = run_block(stepper, carry)
    names = shape.rule.task.model.names
    buffers = set(stepper.stages.buffers)
    if shape.rule.trains_all_params:  # Those that `after_update` alone changes get none either.
        buffers |= set(range(len(carry.state.params))) - set(shape.rule.trained)
    assert end.table is not None
    records = Records(
        end.table,
        layout=stepper.layout,
        is_weighted=stepper.is_weighted or shape.form.rows is not None,
        buffers=tuple(names[i] for i in sorted(buffers)),
    )
    return end.carry, records
