"""Loggers for `loggers=[...]`. Each imports its client when it is built."""

from ._json_lines import JSONLines
from ._media import Image, Text
from ._mlflow import MLflow
from ._protocol import Logger, Outcome, RunInfo
from ._tensorboard import TensorBoard
from ._wandb import WandB

__all__ = [
    "Image",
    "JSONLines",
    "Logger",
    "MLflow",
    "Outcome",
    "RunInfo",
    "TensorBoard",
    "Text",
    "WandB",
]
