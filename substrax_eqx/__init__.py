"""A functional trainer for Equinox."""

from . import loggers, optim
from ._api.cli import cli
from ._api.comparison import Comparison, compare
from ._api.range_test import RangeTest, find_learning_rate
from ._api.run import DivergenceError, Interrupted, Run, binding_report
from ._api.saved import SavedRun, read
from ._api.sweep.entry import sweep
from ._api.sweep.result import Sweep
from ._api.train import every, load, setup, train
from ._core.errors import CheckpointError, HostFieldError, SetupError
from ._data.array_loader import ArrayLoader
from ._experiment.callbacks import STOP
from ._experiment.experiment import Experiment
from ._experiment.markers import Device, GraphConst, Host
from ._experiment.metrics import Concat, Max, Mean, Min, Sum
from ._experiment.results import Loss, State, Step
from ._experiment.settings import Settings
from ._progress.history import History
from ._progress.timing import Timing
from ._schedules.curves import on_plateau, one_cycle
from .loggers import Image, Text

__all__ = [
    "STOP",
    "ArrayLoader",
    "CheckpointError",
    "Comparison",
    "Concat",
    "Device",
    "DivergenceError",
    "Experiment",
    "GraphConst",
    "History",
    "Host",
    "HostFieldError",
    "Image",
    "Interrupted",
    "Loss",
    "Max",
    "Mean",
    "Min",
    "RangeTest",
    "Run",
    "SavedRun",
    "Settings",
    "SetupError",
    "State",
    "Step",
    "Sum",
    "Sweep",
    "Text",
    "Timing",
    "binding_report",
    "cli",
    "compare",
    "every",
    "find_learning_rate",
    "load",
    "loggers",
    "on_plateau",
    "one_cycle",
    "optim",
    "read",
    "setup",
    "sweep",
    "train",
]
