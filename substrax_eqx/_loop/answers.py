"""What a callback returned: checked, the same in all processes, and put into the progress."""

import dataclasses
import json
import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.experimental import multihost_utils

from .._core.arrays import as_array
from .._core.cluster import Cluster
from .._core.errors import SetupError
from .._core.names import is_trainers_name
from .._progress.snapshot import Progress
from ..loggers._media import Media, Shown


class Answer(NamedTuple):
    """The values in a dict that a callback returned."""

    numbers: Mapping[str, float]
    media: Mapping[str, Media]

    @classmethod
    def of(cls, returned: object) -> "Answer":
        """Anything but a dict has none.

        Raises:
            SetupError: For a name that is not free, or a value that cannot be recorded.
        """
        found = {}
        media = {}
        if isinstance(returned, Mapping):
            for name, value in returned.items():
                _check_name(name)
                if isinstance(value, Media):
                    media[name] = value
                else:
                    found[name] = _number(name, value)
        return cls(found, media)

    def as_in_leader(self, cluster: Cluster) -> "Answer":
        """With the first process's numbers. Ranking by their own, the processes would part ways."""
        if cluster.is_alone:
            return self
        own = json.dumps(self.numbers).encode()
        sizes = cluster.agree(len(own))
        if sizes[0] == len("{}"):
            return self._replace(numbers={})
        padded = own.ljust(1 << max(sizes).bit_length())  # Each new length would compile.
        rows = multihost_utils.process_allgather(np.array(list(padded), np.int32))
        return self._replace(numbers=json.loads(bytes(rows[0].tolist())))

    def added_to(self, progress: Progress) -> Progress:
        """The progress with these values at its step.

        Raises:
            SetupError: That step has a value of one of these names already.
        """
        if not (self.numbers or self.media):
            return progress
        step = progress.step
        media = progress.shown.at(step)
        for name in (*self.numbers, *self.media):
            if name in media or progress.history.ends_at(name, step):
                raise SetupError(f"Two callbacks returned {name!r} at step {step}. Rename one.")
        columns = {name: np.array([value], float) for name, value in self.numbers.items()}
        history = progress.history.extended(np.array([step]), columns)
        best = progress.best
        if best is not None and best.progress.step == step:  # It was kept before the callbacks.
            best = best._replace(progress=dataclasses.replace(best.progress, history=history))
        shown = Shown(step, {**media, **self.media})
        return dataclasses.replace(progress, history=history, best=best, shown=shown)


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise SetupError(f"A callback returned the key {name!r}. A name must be a string.")
    if is_trainers_name(name):
        raise SetupError(
            f"A callback returned {name!r}, a name that the trainer uses. Choose another, such as "
            f"'probe/{name}'. To record nothing, return None."
        )


def _number(name: str, value: object) -> float:
    if isinstance(value, numbers.Real):
        return float(value)
    array = as_array(value)
    if array is not None and array.ndim == 0 and not np.iscomplexobj(array):
        return float(array)
    found = f"a {type(value).__name__}"
    if array is not None:
        found = f"a {array.dtype} array of shape {array.shape}"
    raise SetupError(
        f"A callback returned {found} as {name!r}. A value must be a real number, "
        "sx.Image(array) or sx.Text(string)."
    )
