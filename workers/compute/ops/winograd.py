"""3x3 convolution by minimal filtering along both axes.

Summed over channels, the products of a block are (block + 2)² matrix products, with 4 times fewer
multiplications than the plain convolution at a block of 4. The transforms go through BLAS too.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import SINGLE, register
from trilane.workers.compute.ops.conv import Convolution, Tile
from trilane.workers.compute.ops.toom_cook import transforms
from trilane.workers.compute.ops.windows import bands, copy_padded
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, differ
from trilane.workers.compute.workspace import Workspace, shaped

_TILE_ELEMENTS = 1 << 19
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
            products = np.matmul(spectrum, weights, shaped(ping, *spectrum.shape[:3], out.shape[3]))
            if bias is not None:
                products[0, 0] += bias
            tile = (images, slice(rows.start * block, rows.stop * block))
            self._transform_result(out[tile], products, grid, ping, pong)
            yield tile

    def _transform_input(
        self, padded: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> Array:
        """From ``ping`` to (side, side, block, channel) in ``pong``."""
        block, side, matrix = self.block, self.block + 2, transforms(self.block, 3).inputs
        images, height, _, channels = padded.shape
        image, row, column, channel = padded.strides
        # Across: gather each block's columns, so that one product transforms them all.
        columns = shaped(pong, side, images, height, grid[2], channels)
        steps = (column, image, row, column * block, channel)
        np.copyto(columns, np.ndarray(columns.shape, padded.dtype, ping, 0, steps))
        half = shaped(ping, side, images, height, grid[2] * channels)
        np.matmul(matrix, columns.reshape(side, -1), half.reshape(side, -1))
        # Down: a block's rows are a matrix already.
        whole = shaped(pong, side, side, *grid[:2], half.shape[3])
        np.matmul(matrix, overlapping_rows(half, side, block), whole.transpose(1, 2, 3, 0, 4))
        return whole.reshape(side, side, -1, channels)

    def _transform_result(
        self, out: Array, products: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> None:
        block, filters = self.block, out.shape[3]
        matrix = _both_axes(block)
        whole = shaped(pong, len(matrix), products[0, 0].size)
        np.matmul(matrix, products.reshape(-1, whole.shape[1]), whole)
        blocks = whole.reshape(block, block, *grid, filters).transpose(2, 3, 0, 4, 1, 5)
        if out.size == blocks.size:
            np.copyto(out.reshape(blocks.shape), blocks)
        else:
            np.copyto(shaped(ping, *blocks.shape), blocks)
            image = shaped(ping, grid[0], grid[1] * block, grid[2] * block, filters)
            np.copyto(out, image[:, : out.shape[1], : out.shape[2]])


@cache
def _both_axes(block: int) -> Array:
    """Aᵀ down and across at once: more arithmetic than one after the other, but fewer passes."""
    return np.kron(transforms(block, 3).results, transforms(block, 3).results)


def overlapping_rows(x: Array, side: int, block: int) -> Array:
    """View (..., rows, width) as (..., blocks, side, width), with a block every ``block`` rows."""
    *outer, rows, width = x.shape
    shape = (*outer, (rows - side) // block + 1, side, width)
    return np.ndarray(
        shape, x.dtype, x, 0, (*x.strides[:-2], block * x.strides[-2], *x.strides[-2:])
    )
