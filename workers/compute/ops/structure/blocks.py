"""Moving blocks of pixels into the channels, and back."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import Copying, CopyPairs, Operand, register, sizes
from trilane.workers.compute.ops.layers.windows import Windowed, WindowSize, taps_of
from trilane.workers.compute.shapes import (
    Dim,
    OperandError,
    Shape,
    TensorMeta,
    check_same,
    differ,
    product,
)
from trilane.workers.compute.workspace import Workspace


class Blocks(Copying):
    """The base of the two operators that trade channels, which are last, for pixels."""

    blocksize: WindowSize
    mode: Literal["DCR", "CRD"] = "DCR"
    """Whether the depth is ordered as (block row, block column, channel), or channel first."""

    def divided(self, x: TensorMeta, axis: int, by: int) -> Dim:
        if x.rank != 4 or differ(x.shape[axis] // by * by, x.shape[axis]):
            raise OperandError(f"cannot make blocks of {self.blocksize} from shape {x.shape}")
        return x.shape[axis] // by

    def aligned(self, deep: Array, wide: Array) -> tuple[Array, Array]:
        """View both arrays as (image, row, block row, column, block column, channel)."""
        (images, rows, columns, _), block = deep.shape, self.blocksize
        if self.mode == "DCR":
            deep = deep.reshape(images, rows, columns, block, block, -1).transpose(0, 1, 3, 2, 4, 5)
        else:
            deep = deep.reshape(images, rows, columns, -1, block, block).transpose(0, 1, 4, 2, 5, 3)
        return deep, wide.reshape(deep.shape)


@register
class DepthToSpace(Blocks):
    def shape(self, x: TensorMeta) -> Shape:
        block, channels = self.blocksize, self.divided(x, 3, self.blocksize**2)
        return (x.shape[0], x.shape[1] * block, x.shape[2] * block, channels)

    def copies(self, out: Array, x: Array) -> CopyPairs:
        deep, wide = self.aligned(x, out)
        yield wide, deep


@register
class SpaceToDepth(Blocks):
    def shape(self, x: TensorMeta) -> Shape:
        rows, columns = (self.divided(x, axis, self.blocksize) for axis in (1, 2))
        return (x.shape[0], rows, columns, x.shape[3] * self.blocksize**2)

    def copies(self, out: Array, x: Array) -> CopyPairs:
        yield self.aligned(out, x)


@register
class Col2Im(Windowed):
    """Adds up windows at their places in an image, which has its channels first.

    The windows are (batch, channels * taps, places).
    """

    operands = (Operand("x"), sizes("image_shape"), sizes("block_shape"))

    def shape(self, x: TensorMeta, image_shape: TensorMeta, block_shape: TensorMeta) -> Shape:
        image, block = image_shape.dims(), block_shape.dims()
        taps, places = product(block), product(self.spatial_shape((1, *image, 1), block))
        if x.rank != 3 or any(isinstance(size, int) and size < 1 for size in block):
            raise OperandError(f"cannot take blocks of {block} from shape {x.shape}")
        channels = x.shape[1] // taps
        check_same(x.shape, (x.shape[0], channels * taps, places), "tensor of windows")
        return (x.shape[0], channels, *image)

    def run(self, work: Workspace, out: Array, x: Array, _image: Array, block_shape: Array) -> None:
        planes, block = out.reshape(-1, *out.shape[2:]), block_shape.ravel().tolist()
        axes = self.axes(planes.shape, block)
        windows = x.reshape(len(planes), *block, *(axis.outputs for axis in axes))
        planes.fill(0)
        by_tap = np.moveaxis(windows, 0, len(axes))
        for tap, places, pixels in taps_of(axes, planes.shape):
            work.checkpoint()
            planes[pixels] += by_tap[tap][places]
