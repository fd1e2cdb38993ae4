"""Choosing the kind of step."""

from jaxtyping import PyTree

from .._arrays import Skeleton
from .._errors import SetupError
from .._experiment.hooks import defines
from .._step.automatic import Automatic
from .._step.line_search import LineSearch
from .._step.manual import Manual
from .._step.rule import StepRule, named_optimizers
from .._step.state import TrainState
from .._step.task import Task
from ..optim._evaluation import prescribes_weights
from ..optim._state import has_line_search


def rule_for(task: Task, optimizers: PyTree, state: TrainState) -> StepRule:
    skeleton, _ = Skeleton.of(optimizers)
    if not defines(task.experiment, "train_step"):
        trained = {(): {i: place for place, i in enumerate(optimizers.blueprint.trained)}}
        kind = LineSearch if has_line_search(optimizers.opt_state) else Automatic
        return kind(task, skeleton, trained)

    places = {id(leaf): place for place, leaf in enumerate(state.params)}
    trained = {}
    for owner, optimizer in named_optimizers(optimizers).items():
        pairs = zip(optimizer.blueprint.trained, optimizer.blueprint.leaf_ids, strict=True)
        trained[owner] = {i: places[leaf_id] for i, leaf_id in pairs if leaf_id in places}
        is_found = len(trained[owner]) == len(optimizer.blueprint.trained)
        if prescribes_weights(optimizer.opt_state) and not is_found:
            raise SetupError(
                f"The optimizer {'.'.join(owner)!r} has weights of its own for evaluation, but it "
                "is unknown which of the model's they stand for. In optimizers(), build it on the "
                "model or a part of it, not on a copy."
            )
    return Manual(task, skeleton, trained)
