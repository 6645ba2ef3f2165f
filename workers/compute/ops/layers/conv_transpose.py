"""Transposed convolution, channels last: each pixel's products are added into the result."""

from __future__ import annotations

import math
from typing import Annotated

from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, register
from trilane.workers.compute.ops.layers.windows import Axis, Padding, Windowed, WindowSize, taps_of
from trilane.workers.compute.shapes import Dim, TensorMeta, Unknown
from trilane.workers.compute.workspace import Workspace


@register
class ConvTranspose(Windowed, kw_only=True):
    """Weights are (*kernel, input channels, output channels of a group).

    In onnxruntime, ``SAME`` only ever shortens the result.
    """

    group: Annotated[int, Meta(ge=1)] = 1
    kernel_shape: tuple[int, ...] = ()
    output_padding: tuple[Padding, ...] = ()
    output_shape: tuple[WindowSize, ...] = ()

    operands = (Operand("x"), Operand("weights"), Operand("bias", optional=True))
    types = WIDE_FLOATS

    def shape(self, x: TensorMeta, weights: TensorMeta, bias: TensorMeta | None) -> shapes.Shape:
        kernel = weights.shape[:-2]
        self.check_rank(x.shape, len(kernel), self.output_padding, self.output_shape)
        shapes.check_same(self.kernel_shape or kernel, kernel, "declared kernel")
        channels, filters = weights.shape[-2], weights.shape[-1] * self.group
        if shapes.differ(x.shape[-1], channels) or shapes.differ(
            channels // self.group * self.group, channels
        ):
            raise shapes.OperandError(f"needs {channels} input channels in {self.group} groups")
        if bias:
            shapes.check_same(bias.shape, (filters,), "bias")
        return (x.shape[0], *self.spatial_shape(x.shape, kernel), filters)

    def _outputs(self, index: int, size: Dim, taps: Dim, rank: int) -> Dim:
        if isinstance(size, Unknown) or isinstance(taps, Unknown):
            return Unknown()
        outputs = self._axis(index, size, taps, rank).outputs
        if min(size, taps, outputs) < 1:
            raise shapes.OperandError(f"leaves nothing of an axis of size {size}")
        return outputs

    def _axis(self, index: int, size: int, taps: int, rank: int) -> Axis:
        """Work out one axis. For this operator, padding is what is cut off the result."""
        stride = self.strides[index] if self.strides else 1
        dilation = self.dilations[index] if self.dilations else 1
        whole = (size - 1) * stride + (taps - 1) * dilation + 1
        whole += self.output_padding[index] if self.output_padding else 0
        before, after = self.pads[index::rank] or (0, 0)
        if self.output_shape or self.auto_pad.startswith("SAME"):
            total = whole - (self.output_shape[index] if self.output_shape else size * stride)
            total = max(total, 0) if self.as_onnxruntime and not self.output_shape else total
            before = (max(total, 0) + (self.auto_pad != "SAME_UPPER")) // 2
            after = total - before
        return Axis(taps, stride, dilation, before, after, whole - before - after)

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> None:
        axes, groups = self.axes(x.shape, weights.shape[:-2]), self.group
        out[...] = 0 if bias is None else bias
        depth = x.shape[-1] // groups
        # The taps are those of a convolution from the result to the input, used in reverse.
        backwards = [
            axis._replace(outputs=size) for axis, size in zip(axes, x.shape[1:], strict=False)
        ]
        for tap, inputs, results in taps_of(backwards, out.shape):
            work.checkpoint()
            source, target = x[inputs], out[results]
            rows = source.reshape(math.prod(source.shape[:-1]), groups, depth).swapaxes(0, 1)
            products = rows @ weights[tap].reshape(groups, depth, weights.shape[-1])
            target += products.swapaxes(0, 1).reshape(target.shape)
