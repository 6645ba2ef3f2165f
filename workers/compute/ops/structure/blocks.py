"""Moving square blocks of pixels into the channels, which are last, and back."""

from __future__ import annotations

from typing import Literal

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import Copying, CopyPairs, register
from trilane.workers.compute.ops.layers.windows import WindowSize
from trilane.workers.compute.shapes import Dim, OperandError, Shape, TensorMeta, differ


class Blocks(Copying):
    """The base of the two operators that trade channels for pixels."""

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
