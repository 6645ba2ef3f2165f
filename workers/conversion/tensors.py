"""Converting a request's arrays between the caller's layout and type and the model's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import InvalidDataError
from trilane.runtime.tensors import Array, Signature, TensorSpec
from trilane.workers.conversion.signature import GRANULE, TILED, channels_of


class Conversion:
    """Converts inputs from the caller's signature to the model's, and outputs back."""

    def __init__(self, caller: Signature, model: Signature) -> None:
        self._inputs = list(zip(caller.inputs, model.inputs, strict=True))
        self._outputs = list(zip(model.outputs, caller.outputs, strict=True))

    @np.errstate(all="ignore")
    def convert_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        given = []
        for array, (source, target) in zip(inputs, self._inputs, strict=True):
            array = np.asarray(_retype(_arrange(array, source, target), source, target), order="C")
            array.setflags(write=False)
            given.append(array)
        return given

    @np.errstate(all="ignore")
    def convert_outputs(self, outputs: Sequence[Array]) -> Sequence[Array]:
        results = zip(outputs, self._outputs, strict=True)
        return [_arrange(_retype(array, *specs), *specs) for array, specs in results]


def _retype(array: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """Change an array's type and keep its real values.

    Quantising saturates, whereas values must fit a plain integer type.
    """
    if (source.dtype, source.quant) == (target.dtype, target.quant):
        return array
    wide = np.result_type(np.float32, source.dtype, target.dtype)
    if source.quant:
        array = np.subtract(array, source.quant.zero_point, dtype=wide) * source.quant.scale
    if target.dtype.kind == "f":
        return np.asarray(array, target.dtype)
    if target.quant:
        array = np.divide(array, target.quant.scale, dtype=wide)
    array, limits = np.asarray(array), np.iinfo(target.dtype)
    if array.dtype.kind == "f":
        array = np.rint(array)
    if target.quant:
        array = np.clip(array + target.quant.zero_point, limits.min, limits.max)
    if array.size and not limits.min <= array.min().item() <= array.max().item() <= limits.max:
        raise InvalidDataError(
            f"{source.name!r} has values from {array.min()} to {array.max()}, which cannot be "
            f"converted to {target.dtype}."
        )
    return np.asarray(array, target.dtype)


def _arrange(array: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """Change an array's layout, going by way of NHWC."""
    if source.layout == target.layout:
        return array
    if "RAW" in (source.layout, target.layout):
        assert target.shape is not None
        return array.reshape([-1 if size is None else size for size in target.shape])
    if source.layout == "NCHW":
        array = array.transpose(0, 2, 3, 1)
    elif source.layout in TILED:
        images, tiles, height, width, _ = array.shape
        array = array.transpose(0, 2, 3, 1, 4).reshape(images, height, width, tiles * GRANULE)
        array = array[..., : channels_of(target)]
    if target.layout in TILED:
        spare, zero = -array.shape[3] % GRANULE, target.quant.zero_point if target.quant else 0
        array = np.pad(array, [(0, 0)] * 3 + [(0, spare)], constant_values=zero)
        tiles = array.shape[3] // GRANULE
        return array.reshape(*array.shape[:3], tiles, GRANULE).transpose(0, 3, 1, 2, 4)
    return array.transpose(0, 3, 1, 2) if target.layout == "NCHW" else array
