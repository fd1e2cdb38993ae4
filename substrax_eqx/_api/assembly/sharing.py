"""Letting one plan use the programs of another, where tracing would give the same."""

import dataclasses

import equinox as eqx

from .plan import Plan


def with_programs_of(plan: Plan, other: Plan) -> Plan:
    """`plan` with the other's programs if a cheap test shows that they fit, and else as it is.

    The experiments must be of one class, with the same GraphConsts.
    """
    if _input_types(plan) != _input_types(other):
        return plan
    statics = _statics(plan)
    other_statics = _statics(other)
    # `1`, `1.0` and `True` are equal, and so are the two zeros, yet each traces differently.
    if not (eqx.tree_equal(statics, other_statics) and repr(statics) == repr(other_statics)):
        return plan
    evaluator = dataclasses.replace(plan.evaluator, programs=other.evaluator.programs)
    return dataclasses.replace(plan, training=other.training, evaluator=evaluator)


def _input_types(plan: Plan) -> tuple[object, ...]:
    return plan.task.context_types, plan.training.carry_types, plan.training.slots


def _statics(plan: Plan) -> list[object]:
    """All that a trace reads from a plan besides its inputs."""
    task = plan.task
    skeletons = (task.model, task.layer_state, task.fields.skeleton)
    statics: list[object] = [(one.structure, one.static, one.holes) for one in skeletons]
    return statics + [(owner, one.statics) for owner, one in plan.optimizers.numbered.items()]
