"""A functional trainer for Equinox."""

from . import loggers, optim
from ._callbacks import STOP, every
from ._cli import cli
from ._curves import on_plateau, one_cycle
from ._data.array_loader import ArrayLoader
from ._errors import CheckpointError, DivergenceError, HostFieldError, Interrupted, SetupError
from ._experiment.experiment import Experiment
from ._experiment.markers import Device, GraphConst, Host
from ._experiment.metrics import Concat, Max, Mean, Min, Sum
from ._experiment.results import Loss, Step
from ._history import History
from ._range_test import RangeTest, find_learning_rate
from ._run import Run, binding_report
from ._sweep import Sweep, sweep
from ._train import load, setup, train

__all__ = [
    "STOP",
    "ArrayLoader",
    "CheckpointError",
    "Concat",
    "Device",
    "DivergenceError",
    "Experiment",
    "GraphConst",
    "History",
    "Host",
    "HostFieldError",
    "Interrupted",
    "Loss",
    "Max",
    "Mean",
    "Min",
    "RangeTest",
    "Run",
    "SetupError",
    "Step",
    "Sum",
    "Sweep",
    "binding_report",
    "cli",
    "every",
    "find_learning_rate",
    "load",
    "loggers",
    "on_plateau",
    "one_cycle",
    "optim",
    "setup",
    "sweep",
    "train",
]
