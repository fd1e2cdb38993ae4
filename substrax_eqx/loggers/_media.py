"""Pictures and text, which a callback returns and loggers show."""

import dataclasses
import io
import types
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.arrays import as_array
from .._core.errors import SetupError, import_extra

_CHANNELS = (1, 3, 4)  # Grey, RGB and RGBA.
_WHITE = 255


class Image:
    """A picture for the loggers, as a value in the dict that a callback returns.

    Args:
        array: Of shape `(height, width)`, or with 1, 3 or 4 channels last or else first. Floats
            and bools go from 0 to 1, and integers from 0 to 255. Values beyond that are clipped,
            and a NaN is 0.

    Attributes:
        pixels: A copy as `uint8`, of shape `(height, width, channels)`.

    Raises:
        SetupError: The array is not one picture of real numbers.
    """

    def __init__(self, array: object) -> None:
        values = _channels_last(_real_array(array))
        is_fraction = values.dtype.kind not in "iu"
        levels = values.astype(np.float32)
        if is_fraction:
            levels = np.nan_to_num(levels).clip(0, 1) * _WHITE
        self.pixels: np.ndarray = levels.clip(0, _WHITE).round().astype(np.uint8, order="C")

    def __repr__(self) -> str:
        return f"Image(of shape {self.pixels.shape})"


@dataclasses.dataclass(frozen=True)
class Text:
    """Text for the loggers, as a value in the dict that a callback returns.

    Attributes:
        string: It is shown as it is, and never read as Markdown or HTML.

    Raises:
        SetupError: It is not a `str`.
    """

    string: str

    def __post_init__(self) -> None:
        if not isinstance(self.string, str):
            raise SetupError(f"sx.Text takes a str, not a {type(self.string).__name__}.")
        # A model's sample may hold half a character, which no file can.
        object.__setattr__(self, "string", self.string.encode(errors="backslashreplace").decode())


Media: TypeAlias = Image | Text


class Shown(NamedTuple):
    """The pictures and text that the callbacks of one step returned."""

    step: int = 0
    media: Mapping[str, Media] = types.MappingProxyType({})

    def at(self, step: int) -> Mapping[str, Media]:
        if step == self.step:
            return self.media
        return {}


def as_pillow(image: Image, extra: str) -> Any:
    """The image as Pillow's, which comes with this extra."""
    pixels = image.pixels
    if pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    return import_extra("PIL.Image", extra).fromarray(pixels)


def as_png(image: Image, extra: str) -> bytes:
    file = io.BytesIO()
    as_pillow(image, extra).save(file, format="PNG")
    return file.getvalue()


def _real_array(given: object) -> np.ndarray:
    array = as_array(given)
    if array is None:
        array = as_array(np.asarray(given))
    if array is None or np.iscomplexobj(array):
        raise SetupError(f"sx.Image takes an array of real numbers, not {given!r:.60}.")
    return np.asarray(array)


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim == 3:
        if array.shape[-1] in _CHANNELS:
            return array
        if array.shape[0] in _CHANNELS:
            return np.moveaxis(array, 0, -1)
    raise SetupError(
        "sx.Image takes one picture, of shape (height, width) or with 1, 3 or 4 channels, not an "
        f"array of shape {array.shape}. Join a batch into one, as np.hstack does."
    )
