"""Loggers for `loggers=[...]`. Each imports its client when it is built."""

from ._json_lines import JSONLines
from ._mlflow import MLflow
from ._protocol import Logger, RunInfo
from ._tensorboard import TensorBoard
from ._wandb import WandB

__all__ = ["JSONLines", "Logger", "MLflow", "RunInfo", "TensorBoard", "WandB"]
