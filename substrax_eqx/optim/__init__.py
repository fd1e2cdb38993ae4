"""An adapter over optax for Equinox models. It needs nothing of the trainer."""

from ._decay import EXCLUDE_BIAS_AND_NORM_SCALE, mask_callable, weight_decay_mask
from ._filters import PARAMETERS, Filter, OfType, PathContains, Where, mask_from_filter
from ._groups import ParamGroup, group_masks
from ._line_search import update_with_line_search
from ._optimizer import Optimizer, create_optimizer, current_learning_rate
from ._rules import OptimizerConfig, OptimizerType, Rule, nonschedulable
from ._transformation import create_transformation
from ._wrappers import switch_at, with_strong_state_types

__all__ = [
    "EXCLUDE_BIAS_AND_NORM_SCALE",
    "PARAMETERS",
    "Filter",
    "OfType",
    "Optimizer",
    "OptimizerConfig",
    "OptimizerType",
    "ParamGroup",
    "PathContains",
    "Rule",
    "Where",
    "create_optimizer",
    "create_transformation",
    "current_learning_rate",
    "group_masks",
    "mask_callable",
    "mask_from_filter",
    "nonschedulable",
    "switch_at",
    "update_with_line_search",
    "weight_decay_mask",
    "with_strong_state_types",
]
