"""3x3 convolution by minimal filtering along both axes.

Summed over channels, the products of a block are (block + 2)² matrix products, with 4 times fewer
multiplications than the plain convolution at a block of 4. The transforms go through BLAS too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import SINGLE, register
from trilane.workers.compute.ops.conv import Convolution, Tile
from trilane.workers.compute.ops.panels import multiply
from trilane.workers.compute.ops.toom_cook import transforms
from trilane.workers.compute.ops.windows import bands, copy_padded
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, differ
from trilane.workers.compute.workspace import Workspace, shaped

_TILE_ELEMENTS = 1 << 18
_FEWEST_BLOCKS = 64
"""In a tile. BLAS repacks the weights on every call, which this many pay for."""


@register
class WinogradConv(Convolution, kw_only=True):
    """``Conv`` with a 3x3 kernel, stride 1 and one group, on weights from ``transform``."""

    block: Literal[2, 4]

    types = SINGLE
    in_onnx = False

    def transform(self, weights: Array) -> Array:
        """(3, 3, channels, filters) to (block + 2, block + 2, channels, filters)."""
        matrix = transforms(self.block, 3).filters
        result: Array = (np.kron(matrix, matrix) @ weights.reshape(9, -1)).astype(np.float32)
        return result.reshape(len(matrix), len(matrix), *weights.shape[2:])

    def depth(self, weights: Array) -> int:
        return int(weights.shape[2])

    def convolved_shape(self, x: Tensor, weights: Tensor) -> Shape:
        spatial = self.spatial_shape(x.shape, (3, 3))
        if self.strides or self.dilations or weights.shape[:-2] != (self.block + 2,) * 2:
            raise OperandError("needs transformed weights, and takes no strides or dilations")
        if differ(x.shape[3], weights.shape[2]):
            raise OperandError(f"needs {weights.shape[2]} input channels, got {x.shape[3]}")
        return (x.shape[0], *spatial, weights.shape[3])

    def convolve(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> Iterator[Tile]:
        block = self.block
        vertical, horizontal = self.axes(x.shape, (3, 3))
        down, across = -(-vertical.outputs // block), -(-horizontal.outputs // block)
        each = (block + 2) ** 2 * max(weights.shape[2:])
        tiles = bands(len(x), down, max(_TILE_ELEMENTS // each, _FEWEST_BLOCKS) // across)
        size = each * tiles[0][0].stop * tiles[0][1].stop * across
        ping, pong = work.scratch(x.dtype, size, size)
        for images, rows in tiles:
            grid = (images.stop - images.start, rows.stop - rows.start, across)
            padded = shaped(ping, grid[0], grid[1] * block + 2, across * block + 2, x.shape[3])
            origin = (rows.start * block - vertical.before, -horizontal.before)
            copy_padded(padded, x[images], origin)
            spectrum = self._transform_input(padded, grid, ping, pong)
            products = shaped(pong, *spectrum.shape[:3], out.shape[3])
            multiply(spectrum, weights, products, self.panels)
            if bias is not None:
                products[0, 0] += bias
            tile = (images, slice(rows.start * block, rows.stop * block))
            self._transform_result(out[tile], products, grid, ping, pong)
            yield tile

    def _transform_input(
        self, padded: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> Array:
        """From ``ping`` to (side, side, block, channel) in ``ping``: down, and then across.

        BLAS reads and writes each small matrix in place, which is faster than gathering them.
        """
        block, side, matrix = self.block, self.block + 2, transforms(self.block, 3).inputs
        images, height, width, channels = padded.shape
        rows = overlapping_rows(padded.reshape(images, height, -1), side, block)
        half = np.matmul(matrix, rows, shaped(pong, *rows.shape))
        columns = overlapping_rows(half.reshape(-1, side, width, channels), side, block)
        whole = shaped(ping, side, side, len(columns), grid[2], channels)
        np.matmul(matrix, columns, whole.transpose(2, 0, 3, 1, 4))
        return whole.reshape(side, side, -1, channels)

    def _transform_result(
        self, out: Array, products: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> None:
        """From ``pong``, down and then across. Blocks that overhang the image go by ``pong``."""
        block, side, matrix = self.block, self.block + 2, transforms(self.block, 3).results
        (images, down, across), filters = grid, out.shape[3]
        half = shaped(ping, block, side, products[0, 0].size)
        np.matmul(matrix, products.reshape(side, side, -1).swapaxes(0, 1), half.swapaxes(0, 1))
        shape = (images, down * block, across * block, filters)
        image = out if out.shape == shape else shaped(pong, *shape)
        columns = half.reshape(block, side, -1, across, filters).transpose(2, 0, 3, 1, 4)
        np.matmul(matrix, columns, image.reshape(-1, block, across, block, filters))
        if image is not out:
            np.copyto(out, image[:, : out.shape[1], : out.shape[2]])


def overlapping_rows(x: Array, side: int, block: int) -> Array:
    """View (..., rows, width) as (..., blocks, side, width), with a block every ``block`` rows."""
    *outer, rows, width = x.shape
    shape = (*outer, (rows - side) // block + 1, side, width)
    return np.ndarray(
        shape, x.dtype, x, 0, (*x.strides[:-2], block * x.strides[-2], *x.strides[-2:])
    )
