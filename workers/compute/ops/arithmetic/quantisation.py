"""Conversions between real numbers and quantised integers: real = scale * (stored - zero)."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, cast

import numpy as np
from msgspec import Meta

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import Elementwise
from trilane.workers.compute.ops.base import (
    FLOATS,
    INTEGERS,
    SINGLE,
    Operand,
    Operator,
    register,
)
from trilane.workers.compute.shapes import (
    Shape,
    TensorMeta,
    check_same,
    is_static,
    product,
    resolve_axis,
    with_dim,
)
from trilane.workers.compute.workspace import DType, Workspace


@register
class Quantise(Elementwise):
    """Round to a whole number of steps from ``low`` to ``high``, and store it plus ``zero``.

    A NaN becomes the lowest, as in onnxruntime.
    """

    low: float
    high: float
    zero: float
    to: Literal["int8", "uint8", "int16", "uint16"]

    types = SINGLE
    in_onnx = False

    def dtype(self, shared: DType) -> DType:
        return np.dtype(self.to)

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.copyto(out, np.rint(np.fmin(np.fmax(x, self.low), self.high)) + self.zero, "unsafe")

    @classmethod
    def saturating(cls, dtype: DType, zero: int = 0) -> Quantise:
        """Make one that clamps only to the range of this type."""
        limits = np.iinfo(dtype)
        return cls(limits.min - zero, limits.max - zero, zero, cast(Any, dtype.name))


class Affine(Operator):
    """The base of ONNX's two conversions, which take a scale and a zero point as operands.

    Those are for the whole tensor, for each place on an axis, or for each block on that axis.
    """

    axis: int = 1
    block_size: Annotated[int, Meta(ge=0)] = 0

    def shape(self, x: TensorMeta, *parameters: TensorMeta | None) -> Shape:
        for given in filter(None, parameters):
            if self.block_size:
                axis = resolve_axis(self.axis, x.rank)
                blocks = (x.shape[axis] + self.block_size - 1) // self.block_size
                check_same(given.shape, with_dim(x.shape, axis, blocks), "scale or zero point")
            elif given.rank > 1 or (is_static(given.shape) and product(given.shape) != 1):
                size = x.shape[resolve_axis(self.axis, x.rank)]
                check_same(given.shape, (size,), "scale or zero point")
        return x.shape

    def spread(self, parameter: Array, x: Array) -> Array:
        """Shape a scale or a zero point so that it broadcasts with ``x``."""
        if parameter.size == 1:
            return parameter.reshape(())
        if self.block_size:
            return parameter.take(np.arange(x.shape[self.axis]) // self.block_size, self.axis)
        return parameter.reshape(-1, *[1] * (x.ndim - self.axis % x.ndim - 1))


@register
class QuantizeLinear(Affine):
    """Quantises to the type of the zero point, which the importer always gives."""

    operands = (Operand("x", FLOATS), Operand("scale", FLOATS), Operand("zero_point"))
    types = INTEGERS

    def dtype(self, shared: DType) -> DType:
        if shared.itemsize > 2:
            raise NotSupportedError(f"type {shared} for the result")
        return shared

    def run(self, work: Workspace, out: Array, x: Array, scale: Array, zero: Array) -> None:
        steps = np.empty(x.shape, np.float32)
        np.rint(np.divide(x, self.spread(scale, x), steps, dtype=np.result_type(x, steps)), steps)
        steps += self.spread(zero, x).astype(np.float32)
        saturate(out, steps)


@register
class DequantizeLinear(Affine):
    """Dequantises to float32. The importer adds a cast if the scale has another type."""

    operands = (Operand("x"), Operand("scale", FLOATS), Operand("zero_point", optional=True))
    types = INTEGERS
    result_type = np.dtype(np.float32)

    def run(self, work: Workspace, out: Array, x: Array, scale: Array, zero: Array | None) -> None:
        np.copyto(out, x, "unsafe")
        if zero is not None:
            out -= self.spread(zero, x).astype(np.float32)
        out *= self.spread(scale, x)


@register
class DynamicQuantizeLinear(Operator):
    types = SINGLE

    def dtype(self, shared: DType) -> list[DType]:
        return [np.dtype(np.uint8), shared, np.dtype(np.uint8)]

    def shape(self, x: TensorMeta) -> list[Shape]:
        return [x.shape, (), ()]

    def run(self, work: Workspace, out: Array, scale: Array, zero: Array, x: Array) -> None:
        low, high = x.min(initial=0), x.max(initial=0)
        scale[...] = (high - low) / np.float32(255) if high > low else 1
        saturate(zero, np.array(np.rint(-low / scale)))
        QuantizeLinear().run(work, out, x, scale, zero)


@register
class RoundToBytes(Operator):
    """Rounds floats as if each item were quantised to 8 bits over its own range."""

    axis: int
    """The first axis of an item. The axes before it count the items."""
    symmetric: bool

    types = SINGLE
    in_onnx = False

    def shape(self, x: TensorMeta) -> Shape:
        resolve_axis(self.axis, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        x = x.reshape(-1, math.prod(x.shape[self.axis :]))
        out = out.reshape(x.shape)
        low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
        scale = np.maximum(high, -low) / 127 if self.symmetric else (high - low) / 255
        scale[scale == 0] = 1
        np.rint(np.divide(x, scale, out), out)
        if not self.symmetric:
            first = np.rint(low / scale)
            out.clip(first, first + 255, out=out)
        out *= scale


def saturate(out: Array, whole: Array) -> None:
    """Clamp whole numbers in place to a type of up to 16 bits, and store them in ``out``."""
    limits = np.iinfo(out.dtype)
    np.copyto(out, np.fmin(np.fmax(whole, limits.min, whole), limits.max, whole), "unsafe")
