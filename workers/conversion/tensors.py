"""Converting a request's arrays between the caller's layout and type and the model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trilane.runtime.errors import InvalidDataError
from trilane.runtime.protocol.worker import ChannelScaling
from trilane.runtime.tensors import Array, Signature, TensorSpec
from trilane.workers.conversion.signature import GRANULE, TILED, channels_of


class Conversion:
    """Converts inputs from the caller's signature to the model's, and outputs back.

    ``scalings`` has an entry for each input, and after those for each output.
    """

    def __init__(
        self, caller: Signature, model: Signature, scalings: Sequence[ChannelScaling | None]
    ) -> None:
        count = len(model.inputs)
        self._inputs = list(zip(caller.inputs, model.inputs, scalings[:count], strict=True))
        self._outputs = list(zip(model.outputs, caller.outputs, scalings[count:], strict=True))
        self.changed_outputs = {
            index
            for index, (own, its, scaling) in enumerate(self._outputs)
            if scaling or own != its
        }

    @np.errstate(all="ignore")
    def convert_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        given = []
        for array, (source, target, scaling) in zip(inputs, self._inputs, strict=True):
            array = _arrange(array, source, target)
            if scaling:
                array = _to_real(array, source.dtype, target.dtype, scaling)
                source = TensorSpec(source.name, None, array.dtype)
            array = np.asarray(_retype(array, source, target), order="C")
            array.setflags(write=False)
            given.append(array)
        return given

    @np.errstate(all="ignore")
    def convert_outputs(self, outputs: Sequence[Array]) -> Sequence[Array]:
        results = []
        for array, (source, target, scaling) in zip(outputs, self._outputs, strict=True):
            if scaling:
                array = _from_real(array, source, target.dtype, scaling)
            else:
                array = _retype(array, source, target)
            results.append(_arrange(array, source, target))
        return results


def _to_real(
    array: Array, callers: np.dtype[Any], models: np.dtype[Any], scaling: ChannelScaling
) -> Array:
    """Scale a caller's input, which has the model's layout, in one copy of it."""
    real = array.astype(np.result_type(np.float32, callers, models), order="C")
    scales, zeros = _factors(scaling, real)
    real -= zeros
    real *= scales
    return real


def _from_real(
    array: Array, spec: TensorSpec, dtype: np.dtype[Any], scaling: ChannelScaling
) -> Array:
    """Undo a scaling for a model's output. An integer type saturates."""
    real = TensorSpec(spec.name, None, np.result_type(np.float32, spec.dtype, dtype))
    array = _retype(array, spec, real)
    scales, zeros = _factors(scaling, array)
    stored = TensorSpec(spec.name, None, dtype, quant=None if dtype.kind == "f" else (1, 0))
    return _retype(np.asarray(array / scales + zeros), real, stored)


def _factors(scaling: ChannelScaling, array: Array) -> Array:
    """Return the scales and the zeros, each shaped to broadcast against the array.

    Where the channels come last they are repeated for a whole row, since numpy is ten times slower
    with an inner loop of three elements.
    """
    factors = np.array([scaling.scaling.scales, scaling.scaling.zeros], array.dtype)
    if scaling.axis is None:
        return factors[:, 0]
    count = factors.shape[1]
    if array.ndim <= max(scaling.axis, 0) or array.shape[scaling.axis] != count:
        raise InvalidDataError(f"a tensor of shape {array.shape} does not have {count} channels.")
    later_axes = array.ndim - 1 - scaling.axis % array.ndim
    if later_axes or array.ndim == 1:
        return factors.reshape(2, count, *[1] * later_axes)
    return np.repeat(factors[:, None], array.shape[-2], axis=1)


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
