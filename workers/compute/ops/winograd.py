"""3x3 convolution by Winograd's minimal filtering, F(m x m, 3 x 3).

An m x m block of results is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a filter g and an (m + 2) x (m + 2) block
of input d. Summed over channels, the product in the middle is (m + 2)² matrix products, with 4
times fewer multiplications than the plain convolution at m = 4. The transforms go through BLAS too.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.activations import Activation, finish
from trilane.workers.compute.ops.base import SINGLE, register
from trilane.workers.compute.ops.conv import Conv, check_epilogue
from trilane.workers.compute.ops.windows import Windowed, bands, copy_padded
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, differ
from trilane.workers.compute.workspace import Workspace, shaped

_POINTS = (1, 0, -1, 2, -0.5)
"""Where the polynomials are evaluated, besides infinity. The bias relies on 1 being first."""
_TILE_BLOCKS = 64


class Transforms(NamedTuple):
    inputs: Array
    filters: Array
    results: Array


@cache
def transforms(block: int) -> Transforms:
    """Bᵀ, G and Aᵀ: the transpose of multiplying polynomials by evaluation and interpolation."""
    points = np.array(_POINTS[: block + 1], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the denominators into G, which is applied in float64, leaves Bᵀ exact.
    gaps = points[:, None] - points + np.eye(len(points))
    denominators = np.append(gaps.prod(axis=1), 1)[:, None]
    inputs = (np.linalg.inv(evaluation(block + 2)).T * denominators).round(6)
    return Transforms(
        inputs.astype(np.float32, order="C"),
        evaluation(3) / denominators,
        evaluation(block).T.astype(np.float32, order="C"),
    )


def transform_weights(weights: Array, block: int) -> Array:
    """(3, 3, channels, filters) to (block + 2, block + 2, channels, filters)."""
    both_axes = np.kron(transforms(block).filters, transforms(block).filters)
    result: Array = (both_axes @ weights.reshape(9, -1)).astype(np.float32)
    return result.reshape(block + 2, block + 2, *weights.shape[2:])


@register
class WinogradConv(Windowed, kw_only=True):
    """``Conv`` with a 3x3 kernel, stride 1 and one group, on weights that are transformed."""

    block: Literal[2, 3, 4]
    activation: Activation | None = None

    operands = Conv.operands
    types = SINGLE
    in_onnx = False

    def shape(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Shape:
        spatial = self.spatial_shape(x.shape, (3, 3))
        if self.strides or self.dilations or weights.shape[:-2] != (self.block + 2,) * 2:
            raise OperandError("needs transformed weights, and takes no strides or dilations")
        if differ(x.shape[3], weights.shape[2]):
            raise OperandError(f"needs {weights.shape[2]} input channels, got {x.shape[3]}")
        return check_epilogue((x.shape[0], *spatial, weights.shape[3]), bias, residual)

    def run(
        self,
        work: Workspace,
        out: Array,
        x: Array,
        weights: Array,
        bias: Array | None,
        residual: Array | None,
    ) -> None:
        block = self.block
        vertical, horizontal = self.axes(x.shape, (3, 3))
        down, across = -(-vertical.outputs // block), -(-horizontal.outputs // block)
        tiles = bands(len(x), down, _TILE_BLOCKS // across)
        blocks = tiles[0][0].stop * tiles[0][1].stop * across
        size = (block + 2) ** 2 * blocks * max(weights.shape[2:])
        ping, pong = work.scratch(x.dtype, size, size)
        for images, rows in tiles:
            work.checkpoint()
            grid = (images.stop - images.start, rows.stop - rows.start, across)
            padded = shaped(ping, grid[0], grid[1] * block + 2, across * block + 2, x.shape[3])
            copy_padded(
                padded, x[images], (rows.start * block - vertical.before, -horizontal.before)
            )
            spectrum = self._transform_input(padded, grid, ping, pong)
            products = np.matmul(spectrum, weights, shaped(ping, *spectrum.shape[:3], out.shape[3]))
            if bias is not None:
                products[0, 0] += bias  # The term at the point 1 goes into every result once.
            tile = (images, slice(rows.start * block, rows.stop * block))
            self._transform_result(out[tile], products, grid, ping, pong)
            added = None if residual is None else residual[tile]
            finish(work, out[tile], None, added, self.activation)

    def _transform_input(
        self, padded: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> Array:
        """From ``ping`` to (side, side, block, channel) in ``pong``."""
        block, side, channels = self.block, self.block + 2, padded.shape[3]
        matrix = transforms(block).inputs
        image, row, column, channel = padded.strides
        steps = (row, column, image, row * block, column * block, channel)
        blocks = np.ndarray((side, side, *grid, channels), padded.dtype, ping, 0, steps)
        gathered = shaped(pong, *blocks.shape)
        np.copyto(gathered, blocks)
        half = np.matmul(
            matrix, gathered.reshape(side, -1), shaped(ping, side, blocks.size // side)
        )
        whole = np.matmul(matrix, half.reshape(side, side, -1), gathered.reshape(side, side, -1))
        spectrum: Array = whole.reshape(side, side, -1, channels)
        return spectrum

    def _transform_result(
        self, out: Array, products: Array, grid: tuple[int, int, int], ping: Array, pong: Array
    ) -> None:
        block, side, filters = self.block, self.block + 2, out.shape[3]
        matrix, each = transforms(block).results, products[0, 0].size
        half = np.matmul(matrix, products.reshape(side, -1), shaped(pong, block, side * each))
        whole = np.matmul(matrix, half.reshape(block, side, each), shaped(ping, block, block, each))
        blocks = whole.reshape(block, block, *grid, filters).transpose(2, 3, 0, 4, 1, 5)
        if out.size == blocks.size:
            np.copyto(out.reshape(blocks.shape), blocks)
        else:
            np.copyto(shaped(pong, *blocks.shape), blocks)
            image = shaped(pong, grid[0], grid[1] * block, grid[2] * block, filters)
            np.copyto(out, image[:, : out.shape[1], : out.shape[2]])
