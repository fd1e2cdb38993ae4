"""Letting one plan use the programs of another, where tracing would give the same."""

import dataclasses

import equinox as eqx
import jax

from ..._core.arrays import abstract
from ..._core.equality import same_value
from .plan import Plan


def with_programs_of(plan: Plan, other: Plan) -> Plan:
    """`plan` with the other's programs if a cheap test shows that they fit, and else as it is.

    The experiments must be of one class, with the same GraphConsts.
    """
    if _input_types(plan) != _input_types(other):
        return plan
    # `1`, `1.0` and `True` are equal, and so are the two zeros, yet each traces differently.
    for own, others in zip(_statics(plan), _statics(other), strict=False):
        is_equal = eqx.tree_equal(own, others) and repr(own) == repr(others)
        if not (is_equal or same_value(own, others)):
            return plan
    evaluator = dataclasses.replace(plan.evaluator, programs=other.evaluator.programs)
    return dataclasses.replace(plan, training=other.training, evaluator=evaluator)


def _input_types(plan: Plan) -> tuple[object, ...]:
    training = plan.training
    first = plan.data.source.first
    types = (plan.task.context_types, training.carry_types, abstract(list(first.resident)))
    if plan.placement.replicated is None:  # Whether an array was ever placed makes no difference.
        types = jax.tree.map(lambda leaf: leaf.update(sharding=None), types)
    step = (type(training.rule), training.slots, training.accum, plan.schedules.rows)
    owners = list(plan.optimizers.numbered)
    return types, step, owners, first.form, first.capacity, plan.placement, plan.task.numerics


def _statics(plan: Plan) -> list[object]:
    """All that a trace reads from a plan besides its inputs."""
    task = plan.task
    skeletons = (task.model, task.layer_state, task.fields.skeleton)
    statics: list[object] = [(one.structure, one.static, one.holes) for one in skeletons]
    return statics + [(owner, one.statics) for owner, one in plan.optimizers.numbered.items()]
