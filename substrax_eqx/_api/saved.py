"""Reading a run directory without its experiment, its model or its loader."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arrays import bits_of
from .._core.errors import CheckpointError
from .._core.files import local_path
from .._experiment.settings import SETTINGS
from .._progress.history import History
from .._progress.monitor import Monitor
from .._store import sealed
from .._store.checkpoint import Checkpoint
from .._store.directory import RunDirectory
from .._store.fields import plain_value

_PREFIXES = {
    "layer_state": "layer_state.",
    "optimizer": "optimizer.",
    "ema": "ema.",
    "ema_layer_state": "ema_layer_state.",
}


class SavedRun:
    """What a run directory holds, as of its latest checkpoint. `sx.read` makes one.

    Attributes:
        path: The directory.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.path: Path = directory.path
        self._directory = directory
        self._latest = None
        if directory.steps():
            self._latest = Checkpoint.latest(directory, checks_arrays=False)

    @property
    def step(self) -> int:
        """That of the latest checkpoint, or 0 if there is none yet."""
        return self._latest.step if self._latest else 0

    @property
    def history(self) -> History:
        """As `Run.history`."""
        return self._latest.history if self._latest else History()

    @property
    def checkpoints(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        return self._directory.steps()

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The experiment's fields. A secret, an array or another object is given as a few words."""
        if self._latest and self._latest.record["fields"]:
            return {name: plain_value(own) for name, own in self._latest.record["fields"].items()}
        return {name: value for name, value in self._values.items() if name not in SETTINGS}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that have plain values."""
        return {name: value for name, value in self._values.items() if name in SETTINGS}

    @property
    def report(self) -> str:
        """The binding report of the latest start."""
        return self._directory.report.read_text("utf-8").rstrip("\n")

    @property
    def monitor(self) -> Monitor:
        """The series that ranks its checkpoints, and the direction."""
        return self._latest.description.monitor if self._latest else Monitor.of(None)

    def arrays(self, step: int | None = None) -> dict[str, np.ndarray]:
        """Reads a checkpoint's arrays.

        Args:
            step: One of `checkpoints`. By default, the latest.

        Returns:
            NumPy arrays by path. The model's have their own, as `layers.0.weight`. The others'
            start with `layer_state.`, `optimizer.`, `ema.` or `ema_layer_state.`.

        Raises:
            CheckpointError: That step is not kept, or its files are damaged.
        """
        checkpoint = Checkpoint.chosen(self._directory, "latest" if step is None else step)
        model = "prescribed" if checkpoint.names("prescribed") else "params"
        arrays = {}
        for section, prefix in {model: "", "frozen": "", **_PREFIXES}.items():
            for name, array in checkpoint.read_named(section).items():
                arrays[prefix + name] = np.asarray(bits_of(array))
        return arrays

    @functools.cached_property
    def _values(self) -> Mapping[str, Any]:
        return sealed.read_json(self._directory.info)["settings"]

    def __repr__(self) -> str:
        return f"<SavedRun in {self.path}, step {self.step:,}>"


def read(directory: str | os.PathLike[str]) -> SavedRun:
    """Opens a run directory to look at. It takes no lock, so the run may still be training.

    Args:
        directory: A `run_dir`.

    Returns:
        Its history, fields, settings, report and checkpoints.

    Raises:
        CheckpointError: It holds no run, or one in a newer format.

    Example:
        ```python
        sx.read("runs/first").history.plot("loss")
        ```
    """
    found = RunDirectory(local_path(directory, "The directory"))
    if not found.holds_a_run():
        raise CheckpointError(f"{found.path} holds no run.")
    return SavedRun(found)
