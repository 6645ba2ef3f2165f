"""Where a maximum pool found its maxima, and the operator that puts them back there.

Both number the elements of the whole tensor in ONNX's order, with its channels first.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import (
    INDICES,
    NUMBERS,
    Operand,
    Operator,
    limits_of,
    register,
)
from trilane.workers.compute.ops.layers.pool import Pool
from trilane.workers.compute.ops.layers.windows import Padding, WindowSize, taps_of
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, check_same
from trilane.workers.compute.workspace import Workspace


@register
class ArgMaxPool(Pool, kw_only=True):
    """Gives the index of each window's first maximum, channels last."""

    storage_order: Literal[0, 1] = 0
    """Whether the first spatial axis counts fastest, rather than the last."""

    types = NUMBERS
    result_type = np.dtype(np.int64)
    in_onnx = False

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        batch, *image, channels = x.shape
        places = np.arange(math.prod(image)).reshape(
            image, order="F" if self.storage_order else "C"
        )
        best = np.full(out.shape, limits_of(x.dtype)[0], x.dtype)
        out[...] = -1
        for _, results, inputs in taps_of(self.axes(x.shape, self.kernel_shape), x.shape):
            work.checkpoint()
            better = (x[inputs] > best[results]) | (out[results] < 0)
            np.copyto(best[results], x[inputs], where=better)
            np.copyto(out[results], places[inputs[1:]][..., None], where=better)
        out += np.arange(batch * channels).reshape(batch, *[1] * len(image), channels) * places.size


@register
class MaxUnpool(Operator, kw_only=True):
    """Puts each element at its index in a tensor of zeros, channels first."""

    kernel_shape: tuple[WindowSize, ...]
    strides: tuple[WindowSize, ...] = ()
    pads: tuple[Padding, ...] = ()

    operands = (Operand("x"), Operand("indices", INDICES))
    types = NUMBERS

    def shape(self, x: TensorMeta, indices: TensorMeta) -> Shape:
        check_same(indices.shape, x.shape, "tensor of indices")
        rank = len(self.kernel_shape)
        strides, pads = self.strides or (1,) * rank, self.pads or (0,) * 2 * rank
        if (x.rank - 2, len(strides), len(pads)) != (rank, rank, 2 * rank):
            raise OperandError(f"has attributes or an input that do not suit a {rank}-d window")
        axes = enumerate(zip(x.shape[2:], strides, self.kernel_shape, strict=True))
        sizes = ((n - 1) * stride + taps - sum(pads[i::rank]) for i, (n, stride, taps) in axes)
        return (*x.shape[:2], *sizes)

    def run(self, work: Workspace, out: Array, x: Array, indices: Array) -> None:
        if indices.size and not 0 <= indices.min() <= indices.max() < out.size:
            raise OperandError(f"got an index outside a result of {out.size} elements")
        out[...] = 0
        out.ravel()[indices.ravel()] = x.ravel()
