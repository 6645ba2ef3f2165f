"""Exact products of 8-bit integers, each less its zero point. The sums are int32."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import BYTES, Operand, Operator, register
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.shapes import Shape, TensorMeta, check_broadcasts_to, product
from trilane.workers.compute.workspace import Workspace

_OPERANDS = (
    Operand("x"),
    Operand("weights", BYTES),
    Operand("zero point"),
    Operand("weights' zero point", BYTES),
)


def sums_fit(weights: TensorMeta, zero: Array | None, filters: int) -> bool:
    """Whether int32 holds any sum of products of bytes with these weights.

    ``filters`` is the weights' axis of filters.
    """
    depth = product(weights.shape) // weights.shape[filters] if all(weights.shape) else 0
    if isinstance(depth, int) and depth * 255 * 255 < 2**31:
        return True
    if weights.data is None or zero is None:
        return False
    steps = np.moveaxis(weights.data, filters, -1).astype(np.int16) - zero.reshape(-1)
    return 255 * int(np.abs(steps).reshape(-1, steps.shape[-1]).sum(0).max()) < 2**31


def _steps(stored: Array, zero: Array) -> Array:
    """Subtract the zero point in float64, which keeps the sums exact and lets BLAS compute them."""
    return stored.astype(np.float64) - zero


@register
class IntegerConv(Convolution, kw_only=True):
    """A convolution of bytes. The weights have one zero point, or one for each filter."""

    operands = _OPERANDS
    types = BYTES
    in_onnx = False
    result_type = np.dtype(np.int32)

    def shape(
        self, x: TensorMeta, weights: TensorMeta, zero: TensorMeta, weights_zero: TensorMeta
    ) -> Shape:
        check_broadcasts_to(zero.shape, (), "zero point")
        check_broadcasts_to(weights_zero.shape, weights.shape[-1:], "zero point")
        return self.convolved_shape(x, weights)

    def run(self, work: Workspace, out: Array, x: Array, weights: Array, *zeros: Array) -> None:
        sums = np.zeros(out.shape)
        self.add_products(work, sums, _steps(x, zeros[0]), _steps(weights, zeros[1]))
        out[...] = sums.astype(np.int64)


@register
class IntegerMatMul(Operator):
    """A matrix product of bytes. Each zero point broadcasts to its matrix."""

    operands = _OPERANDS
    types = BYTES
    in_onnx = False
    result_type = np.dtype(np.int32)

    def shape(
        self, x: TensorMeta, weights: TensorMeta, zero: TensorMeta, weights_zero: TensorMeta
    ) -> Shape:
        check_broadcasts_to(zero.shape, x.shape, "zero point")
        check_broadcasts_to(weights_zero.shape, weights.shape, "zero point")
        return MatMul().shape(x, weights)

    def run(self, work: Workspace, out: Array, x: Array, weights: Array, *zeros: Array) -> None:
        out[...] = (_steps(x, zeros[0]) @ _steps(weights, zeros[1])).astype(np.int64)
