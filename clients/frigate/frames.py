"""Making a model's input from a frame, or saying which of Frigate's settings does not suit it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import InvalidDataError, NotSupportedError
from trilane.runtime.tensors import Array, TensorSpec

_LAYOUTS = "nhwc", "nchw", "hwnc", "hwcn"
"""The values of Frigate's ``input_tensor``."""


class ImageInput:
    """A model's only input, which is one picture of three channels."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._shape = (inputs[0].shape or (None,) * 4) if len(inputs) == 1 else ()
        layouts = _layouts_of(self._shape)
        if not layouts or not (inputs[0].dtype.kind == "f" or inputs[0].dtype.char in "bB"):
            given = ", ".join(f"{spec.dtype} {spec.shape}" for spec in inputs) or "nothing"
            raise NotSupportedError(
                "a detector for Frigate must take one picture of three channels, as uint8, int8 or "
                f"floats, and this model takes {given}."
            )
        self._dtype = inputs[0].dtype
        shown = [layout for layout in layouts if layout.upper() == inputs[0].layout]
        self._layouts = shown or layouts

    def fit(self, pixels: Array) -> tuple[Array, int, int]:
        """Return the model's input, its height and its width.

        No header names a frame's layout, so that is read from its shape. It is transposed if the
        model has another, since that loses nothing.
        """
        possible = _layouts_of(pixels.shape)
        if not possible:
            raise InvalidDataError(f"{pixels.shape} is not one picture of three channels.")
        given = next((layout for layout in self._layouts if layout in possible), possible[0])
        wanted = given if given in self._layouts else self._layouts[0]
        pixels = pixels.transpose([given.index(axis) for axis in wanted])
        axes = {"width": wanted.index("w"), "height": wanted.index("h")}
        width, height = (pixels.shape[axis] for axis in axes.values())
        changes = [
            f"`{name}: {self._shape[axis]}`"
            for name, axis in axes.items()
            if self._shape[axis] not in (None, pixels.shape[axis])
        ]
        if (pixels.dtype.kind == "f") != (self._dtype.kind == "f"):
            changes.append(self._dtype_setting())
        if changes:
            raise InvalidDataError(
                f"the frames are {width} x {height} of {pixels.dtype}, which the model does not "
                f"take. Under `model` in Frigate's config, set {' and '.join(changes)}."
            )
        if self._dtype == np.int8:  # Its range starts 128 lower than a pixel's.
            return (pixels ^ 128).view(np.int8), height, width
        return pixels, height, width

    def _dtype_setting(self) -> str:
        if self._dtype.kind != "f":
            return "`input_dtype: int`"
        return "`input_dtype: float` (or `float_denorm`, if the model takes values up to 255)"


def _layouts_of(shape: Sequence[int | None]) -> list[str]:
    """Return the layouts in which this shape is likeliest to be one picture of three channels."""
    open_axes = {}
    for layout in _LAYOUTS if len(shape) == 4 else ():
        batch, channels = shape[layout.index("n")], shape[layout.index("c")]
        if batch in (1, None) and channels in (3, None):
            open_axes[layout] = (batch, channels).count(None)
    return [layout for layout, count in open_axes.items() if count == min(open_axes.values())]
