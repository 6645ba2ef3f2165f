"""Operators on images, which are (batch, height, width, channels). Pairs are (height, width)."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder import lowering
from trilane.workers.compute.builder.lowering import Activation, Form, QuantOption, make
from trilane.workers.compute.builder.recorder import OperatorFamily
from trilane.workers.compute.builder.registry import operator
from trilane.workers.compute.builder.tensor import Indices, Operand, Tensor
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.elementwise import Mul, Sqrt
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.pool import AveragePool, MaxPool, Pool
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.structure.blocks import DepthToSpace, SpaceToDepth
from trilane.workers.compute.shapes import OperandError

Pair: TypeAlias = int | tuple[int, int]
Padding: TypeAlias = (
    Literal["valid", "same", "same_caffe"] | tuple[tuple[int, int], tuple[int, int]]
)

_AUTO_PADS = {"valid": "VALID", "same": "SAME_UPPER", "same_caffe": "SAME_LOWER"}


def _pair(given: Pair) -> tuple[int, int]:
    return (given, given) if isinstance(given, int) else given


def _window(stride: Pair, padding: Padding, dilation: Pair = 1) -> dict[str, Any]:
    """Make the attributes of a window. Defaults are left out, as the compiler expects."""
    pairs = {"strides": _pair(stride), "dilations": _pair(dilation)}
    attributes: dict[str, Any] = {name: pair for name, pair in pairs.items() if pair != (1, 1)}
    if isinstance(padding, str):
        return attributes | {"auto_pad": _AUTO_PADS[padding]}
    (top, bottom), (left, right) = padding
    return attributes | {"pads": (top, left, bottom, right)}


def _channels(image: Operand, name: str) -> int | None:
    """Check that an operand has 4 axes, and return the size of the last if it is known."""
    shape = lowering.tensor(image).shape
    if shape is not None and len(shape) != 4:
        raise OperandError(f"needs {name} with 4 axes, got shape {shape}")
    return shape[3] if shape else None


class SpatialOperators(OperatorFamily):
    """The methods of ``Graph`` for convolutions, pools and resizing."""

    def _convolve(
        self,
        op: Conv | ConvTranspose,
        order: tuple[int, ...],
        operands: tuple[Operand, Operand, Operand | None],
        form: Form,
        activation: Activation,
    ) -> Tensor:
        _channels(operands[0], "x"), _channels(operands[1], "weights")
        y = self._lower.product(op, operands, order, form)
        return self._lower.finish(y, form, activation, lowering.Rounding.twice(*operands[:2], form))

    @operator(2)
    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        groups: int = 1,
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """Convolution. Weights are (filters, height, width, channels of a group)."""
        op = make(Conv, group=groups, **_window(stride, padding, dilation))
        return self._convolve(op, (1, 2, 3, 0), (x, weights, bias), Form.like(x, quant), activation)

    @operator(3)
    def depthwise_conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """Convolution of each channel alone.

        Weights are (1, height, width, a multiple of the channels).
        """
        if (channels := _channels(x, "x")) is None:
            raise OperandError("needs to know the number of channels")
        op = make(Conv, group=channels, **_window(stride, padding, dilation))
        return self._convolve(op, (1, 2, 0, 3), (x, weights, bias), Form.like(x, quant), activation)

    @operator(100)
    def transpose_conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        size: Pair | None = None,
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """Transposed convolution, to ``size`` if it is given. Weights are as for ``conv``."""
        shape = () if size is None else _pair(size)
        op = make(ConvTranspose, output_shape=shape, **_window(stride, padding))
        return self._convolve(op, (1, 2, 3, 0), (x, weights, bias), Form.like(x, quant), activation)

    def _pool(self, kind: type[Pool], size: Pair, stride: Pair | None, padding: Padding) -> Pool:
        window = _window(size if stride is None else stride, padding)
        return make(kind, kernel_shape=_pair(size), **window)

    @operator(0)
    def average_pool(
        self,
        x: Operand,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """The mean of each window, not counting padding. The stride defaults to the size."""
        pool = partial(self._lower.emit, self._pool(AveragePool, size, stride, padding))
        return self._lower.on_steps(pool, x, Form.keeping(x, quant), activation)

    @operator(4)
    def max_pool(
        self,
        x: Operand,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """The maximum of each window."""
        lower, op = self._lower, self._pool(MaxPool, size, stride, padding)
        if lowering.tensor(x).quant:  # The largest integer stands for the largest value.
            largest = lower.moved(op, x)
            return lower.on_steps(lambda y: y, largest, Form.keeping(x, quant), activation)
        return lower.on_steps(partial(lower.emit, op), x, Form.keeping(x, quant), activation)

    @operator(5)
    def l2_pool(
        self,
        x: Operand,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """The root of the mean square of each window."""
        lower, mean = self._lower, self._pool(AveragePool, size, stride, padding)

        def pool(values: Value) -> Value:
            wide = lower.cast(values, np.float32) if values.dtype == np.float16 else values
            roots = lower.emit(Sqrt(), lower.emit(mean, lower.emit(Mul(), wide, wide)))
            return lower.cast(roots, values.dtype)

        return lower.on_steps(pool, x, Form.keeping(x, quant), activation)

    @operator(6)
    def depth_to_space(self, x: Operand, block: int) -> Tensor:
        """Channels, ordered as (block row, block column, channel), become blocks of pixels."""
        return self._lower.moved(make(DepthToSpace, blocksize=block), x)

    @operator(7)
    def space_to_depth(self, x: Operand, block: int) -> Tensor:
        """The inverse of ``depth_to_space``."""
        return self._lower.moved(make(SpaceToDepth, blocksize=block), x)

    @operator(26)
    def resize_bilinear(
        self,
        x: Operand,
        size: Indices,
        *,
        align_corners: bool = False,
        half_pixel: bool = False,
        quant: QuantOption = None,
    ) -> Tensor:
        """x, interpolated to a (height, width). By default, pixel i lies at i * old / new."""
        op = _resize("linear", align_corners, "half_pixel" if half_pixel else None)
        _channels(x, "x")
        lower, form = self._lower, Form.keeping(x, quant)
        return lower.on_steps(
            lambda y: lower.emit(op, y, None, None, lowering.stored(size)), x, form
        )

    @operator(101)
    def resize_nearest(
        self, x: Operand, size: Indices, *, align_corners: bool = False, half_pixel: bool = False
    ) -> Tensor:
        """x, resized to a (height, width) by repeating and dropping pixels."""
        op = _resize("nearest", align_corners, "tf_half_pixel_for_nn" if half_pixel else None)
        _channels(x, "x")
        return self._lower.moved(op, x, None, None, lowering.stored(size))


def _resize(mode: str, align_corners: bool, centred: str | None) -> Resize:
    if align_corners and centred:
        raise NotSupportedError("both align_corners and half_pixel")
    coordinates = "align_corners" if align_corners else centred or "asymmetric"
    return make(
        Resize,
        mode=mode,
        in_float32=mode == "nearest",
        axes=(1, 2),
        coordinate_transformation_mode=coordinates,
        nearest_mode="round_prefer_ceil" if align_corners else "floor",
    )
