"""What a model's tensors look like to a caller who gave ``input_info`` or ``output_info``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.records import ConversionSpec, Scaling
from trilane.runtime.protocol.worker import ChannelScaling
from trilane.runtime.tensors import DTYPES, Quant, TensorSpec, selectors

GRANULE = 64
TILED = ("TRIV", "TRIV2")
"""Both have shape (N, C / GRANULE, H, W, GRANULE), with C padded by the zero point."""

_STORED_AS = {"qasymm8": "uint8", "qsymm16": "int16"}
_NOT_CONVERTED = "Oc"  # the kinds of strings and of complex numbers
_WHERE_ARE_CHANNELS = (
    "the model does not show where its channels are. Add model_layout='NCHW' or 'NHWC'."
)


class _RefusedError(Exception):
    """A conversion is impossible. ``apply_conversions`` adds which tensor it was."""


class Converted(NamedTuple):
    """A model's inputs or outputs: as the caller sees them, its own, and the scaling between.

    The model's own gain any ``model_layout`` that the caller gave.
    """

    callers: tuple[TensorSpec, ...]
    own: tuple[TensorSpec, ...]
    scalings: tuple[ChannelScaling | None, ...]


def apply_conversions(
    side: str, specs: Sequence[TensorSpec], conversions: Sequence[ConversionSpec]
) -> Converted:
    """Work out what the caller's conversions make of a ``side``, which is "input" or "output"."""
    names, own, converted = [spec.name for spec in specs], list(specs), list(specs)
    aliases = selectors(specs)
    scalings: list[ChannelScaling | None] = [None] * len(specs)
    for wanted in conversions:
        tensor = aliases.get(wanted.tensor, wanted.tensor)  # type: ignore[arg-type]
        indices = [i for i, name in enumerate(names) if tensor in (None, i, name)]
        if tensor is not None and not indices:
            raise InvalidArgumentError(
                f"{side}_info has an entry for {tensor!r}, but the {side}s are {names}."
            )
        for index in indices:
            if tensor is None and specs[index].dtype.kind in _NOT_CONVERTED:
                continue
            try:
                converted[index], own[index], scalings[index] = _convert(specs[index], wanted)
            except _RefusedError as error:
                raise InvalidArgumentError(f"{side}_info for {names[index]!r}: {error}") from None
    return Converted(tuple(converted), tuple(own), tuple(scalings))


def _convert(
    spec: TensorSpec, wanted: ConversionSpec
) -> tuple[TensorSpec, TensorSpec, ChannelScaling | None]:
    """Return the caller's spec of one tensor, the model's own, and the scaling if it has one."""
    if spec.dtype.kind in _NOT_CONVERTED and wanted != ConversionSpec(
        wanted.tensor, None, None, None, None
    ):
        raise _RefusedError("a tensor of text, bytes or complex numbers is not converted.")
    own = _with_model_layout(spec, wanted)
    if wanted.scaling is None:
        return _with_layout(_with_type(own, wanted), wanted.layout), own, None
    dtype = _dtype_of(own, wanted)
    _check_scaling(own, dtype, wanted.scaling)
    count = len(wanted.scaling.scales)
    axis, shape = _channel_axis(own, count) if count > 1 else None, own.shape
    if axis is not None and shape is not None:
        shape = tuple(count if at == axis % len(shape) else n for at, n in enumerate(shape))
    callers = _with_layout(replace(own, shape=shape, dtype=dtype, quant=None), wanted.layout)
    return callers, replace(own, shape=shape), ChannelScaling(wanted.scaling, axis)


def _check_scaling(spec: TensorSpec, dtype: np.dtype, scaling: Scaling) -> None:
    scales, zeros = scaling.scales, scaling.zeros
    is_finite = all(map(math.isfinite, (*scales, *zeros)))
    if len(scales) != len(zeros) or not is_finite or min(scales) <= 0:
        raise _RefusedError("a scaling needs as many zeros as scales, all finite, scales above 0.")
    if spec.dtype.kind != "f" and not spec.quant:
        raise _RefusedError(f"the model has plain {spec.dtype}, which holds no fractions.")
    if dtype.kind == "b":
        raise _RefusedError(f"{spec.dtype} is not converted to bool.")


def _channel_axis(spec: TensorSpec, count: int) -> int:
    """Find the axis of so many channels: by the layout, or else as the only one of that size."""
    sizes = spec.shape or ()
    if spec.layout and (spec.shape is None or len(sizes) > 1):
        axes = [1 if spec.layout == "NCHW" else -1]
    else:
        axes = [axis for axis, size in enumerate(sizes) if size == count]
    if len(axes) > 1 or (not axes and (spec.shape is None or None in sizes)):
        raise _RefusedError(_WHERE_ARE_CHANNELS)
    if not axes or (sizes and sizes[axes[0]] not in (None, count)):
        raise _RefusedError(f"it has figures for {count} channels, and the shape is {spec.shape}.")
    return axes[0]


def channels_of(image: TensorSpec) -> int | None:
    assert image.shape and image.layout
    return image.shape[image.layout.index("C")]


def _with_model_layout(spec: TensorSpec, wanted: ConversionSpec) -> TensorSpec:
    """Add the layout that the caller says the model has, unless the model shows another."""
    if wanted.model_layout is None:
        return spec
    if spec.layout not in (None, wanted.model_layout):
        raise _RefusedError(f"the model has it as {spec.layout}, not {wanted.model_layout}.")
    return replace(spec, layout=wanted.model_layout)


def _with_layout(spec: TensorSpec, layout: str | None) -> TensorSpec:
    if layout is None or layout == spec.layout:
        return spec
    if layout == "RAW":
        sizes = [None] if spec.shape is None else list(spec.shape)
        if None in sizes:
            raise _RefusedError(f"flat data cannot tell the dynamic shape {spec.shape}.")
        return replace(spec, layout=layout, shape=(math.prod(size or 0 for size in sizes),))
    if spec.shape is None or len(spec.shape) != 4:
        raise _RefusedError(f"{layout} is for images of 4 axes, and it has shape {spec.shape}.")
    if spec.layout is None:
        raise _RefusedError(_WHERE_ARE_CHANNELS)
    size = dict(zip(spec.layout, spec.shape, strict=True))
    if layout not in TILED:
        return replace(spec, layout=layout, shape=tuple(size[axis] for axis in layout))
    if size["C"] is None:
        raise _RefusedError(f"{layout} needs a fixed number of channels.")
    shape = size["N"], -(-size["C"] // GRANULE), size["H"], size["W"], GRANULE
    return replace(spec, layout=layout, shape=shape)


def _dtype_of(spec: TensorSpec, wanted: ConversionSpec) -> np.dtype:
    name = _STORED_AS.get(wanted.dtype or "", wanted.dtype)
    if name is not None and name not in DTYPES:
        raise _RefusedError(f"there is no type {name!r}.")
    return spec.dtype if name is None else DTYPES[name]


def _with_type(spec: TensorSpec, wanted: ConversionSpec) -> TensorSpec:
    dtype = _dtype_of(spec, wanted)
    quant = Quant(*wanted.quant) if wanted.quant else _implied_quant(spec, wanted, dtype)
    if dtype.kind == "b" and spec.dtype != dtype:
        raise _RefusedError(f"{spec.dtype} is not converted to bool.")
    if spec.dtype.kind == "b" and (dtype != spec.dtype or quant):
        raise _RefusedError(f"bool is not converted to {dtype}.")
    if quant:
        _check_quant(spec, wanted, dtype, quant)
    return replace(spec, dtype=dtype, quant=quant)


def _check_quant(spec: TensorSpec, wanted: ConversionSpec, dtype: np.dtype, quant: Quant) -> None:
    if dtype.kind not in "iu":
        raise _RefusedError(f"quant needs an integer dtype, got {dtype}.")
    if not 0 < quant.scale < math.inf:
        raise _RefusedError(f"quant needs a scale above 0, got {quant.scale}.")
    if not np.iinfo(dtype).min <= quant.zero_point <= np.iinfo(dtype).max:
        raise _RefusedError(f"the zero point {quant.zero_point} does not fit {dtype}.")
    if spec.dtype.kind != "f" and not spec.quant and not quant.scale.is_integer():
        raise _RefusedError(f"the model has plain {spec.dtype}, which holds no fractions.")
    if quant.zero_point and wanted.dtype == "qsymm16":
        raise _RefusedError(f"qsymm16 has no zero point, got {quant.zero_point}.")


def _implied_quant(spec: TensorSpec, wanted: ConversionSpec, dtype: np.dtype) -> Quant | None:
    """Choose the quantisation where the caller gave none.

    A quantised type takes the model's scale. Another plain integer type is refused for a quantised
    tensor, since it could mean the real values or the stored ones.
    """
    if wanted.dtype == "qsymm16" and spec.quant:
        return Quant(spec.quant.scale, 0)
    if wanted.dtype == "qasymm8" and spec.quant and spec.dtype.itemsize == 1:
        return Quant(spec.quant.scale, spec.quant.zero_point - np.iinfo(spec.dtype).min)
    if wanted.dtype in _STORED_AS:
        raise _RefusedError(f"{wanted.dtype} needs quant=(scale, zero_point) for {spec.dtype}.")
    if dtype == spec.dtype:
        return spec.quant
    if spec.quant and dtype.kind in "iu":
        raise _RefusedError(
            f"{dtype} could hold real values or the model's stored ones. "
            f"Add quant=(1, 0) for the first, or quant={tuple(spec.quant)} for the second."
        )
    return None
