"""Convolution of any rank, channels last."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, register
from trilane.workers.compute.ops.layers.windows import Windowed, taps_of
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, check_same, differ
from trilane.workers.compute.workspace import Workspace


class Convolution(Windowed, kw_only=True):
    """The base of the float and the integer convolution.

    Weights are (*kernel, input channels of a group, output channels).
    """

    group: Annotated[int, Meta(ge=1)] = 1
    kernel_shape: tuple[int, ...] = ()

    def convolved_shape(self, x: TensorMeta, weights: TensorMeta) -> Shape:
        kernel = weights.shape[:-2]
        spatial = self.spatial_shape(x.shape, kernel)
        declared = self.kernel_shape or kernel
        if len(declared) != len(kernel) or any(map(differ, declared, kernel)):
            raise OperandError(f"declares a kernel of {declared}, but its weights have {kernel}")
        channels, filters = weights.shape[-2] * self.group, weights.shape[-1]
        if differ(x.shape[-1], channels) or channels == 0:
            raise OperandError(f"needs {channels} input channels, got {x.shape[-1]}")
        if differ(filters // self.group * self.group, filters):
            raise OperandError(f"cannot divide {filters} filters into {self.group} groups")
        return (x.shape[0], *spatial, filters)

    def add_products(self, work: Workspace, out: Array, x: Array, weights: Array) -> None:
        """Add the convolution to ``out``, as one matrix product for each tap of the kernel."""
        groups, depth = self.group, weights.shape[-2]
        for tap, results, inputs in taps_of(self.axes(x.shape, weights.shape[:-2]), x.shape):
            work.checkpoint()
            target, matrices = out[results], weights[tap].reshape(depth, groups, -1)
            rows = x[inputs].reshape(-1, groups, depth)
            if depth == 1:
                products = rows * matrices[0]
            else:
                products = (rows.swapaxes(0, 1) @ matrices.swapaxes(0, 1)).swapaxes(0, 1)
            target += products.reshape(target.shape)


@register
class Conv(Convolution, kw_only=True):
    operands = (Operand("x"), Operand("weights"), Operand("bias", optional=True))
    types = WIDE_FLOATS

    def shape(self, x: TensorMeta, weights: TensorMeta, bias: TensorMeta | None) -> Shape:
        result = self.convolved_shape(x, weights)
        if bias:
            check_same(bias.shape, result[-1:], "bias")
        return result

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> None:
        out[...] = 0 if bias is None else bias
        self.add_products(work, out, x, weights)
