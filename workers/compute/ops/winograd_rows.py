"""2-d convolution by minimal filtering down the image, and by patches across it.

It saves less arithmetic than filtering along both axes, but takes any kernel and stride, and its
matrix products stay deep with few channels: it suits the first layer of a network.

A vertical stride s is removed by treating each s rows as one row with s times the channels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import SINGLE, register
from trilane.workers.compute.ops.conv import Convolution, Tile
from trilane.workers.compute.ops.panels import multiply
from trilane.workers.compute.ops.toom_cook import MAX_SIDE, transforms
from trilane.workers.compute.ops.windows import Axis, Extent, bands, copy_padded
from trilane.workers.compute.ops.winograd import overlapping_rows
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, differ
from trilane.workers.compute.workspace import Workspace, shaped

_TILE_COLUMNS = 256
"""Rows of each matrix product: the result's width, times the blocks in a tile."""


@register
class RowWinogradConv(Convolution, kw_only=True):
    """``Conv`` with one group and no dilation, on weights from ``transform``."""

    block: Annotated[int, Meta(ge=2, le=MAX_SIDE)]
    kernel_shape: tuple[Extent, Extent]

    types = SINGLE
    in_onnx = False

    @property
    def phases(self) -> int:
        return self.strides[0] if self.strides else 1

    @property
    def taps(self) -> int:
        return -(-self.kernel_shape[0] // self.phases)

    @property
    def side(self) -> int:
        return self.block + self.taps - 1

    def transform(self, weights: Array) -> Array:
        """(height, width, channels, filters) to (side, phases, width, channels, filters)."""
        padded = np.zeros((self.taps * self.phases, *weights.shape[1:]))
        padded[: len(weights)] = weights
        result: Array = transforms(self.block, self.taps).filters @ padded.reshape(self.taps, -1)
        return result.astype(np.float32).reshape(self.side, self.phases, *weights.shape[1:])

    def depth(self, weights: Array) -> int:
        return math.prod(weights.shape[1:-1])

    def convolved_shape(self, x: Tensor, weights: Tensor) -> Shape:
        spatial = self.spatial_shape(x.shape, self.kernel_shape)
        transformed = weights.shape[:-2] == (self.side, self.phases, self.kernel_shape[1])
        if self.dilations or self.side > MAX_SIDE or not transformed:
            raise OperandError("needs transformed weights, and takes no dilations")
        if differ(x.shape[3], weights.shape[3]):
            raise OperandError(f"needs {weights.shape[3]} input channels, got {x.shape[3]}")
        return (x.shape[0], *spatial, weights.shape[4])

    def convolve(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> Iterator[Tile]:
        block, phases, filters = self.block, self.phases, out.shape[3]
        vertical, across = self.axes(x.shape, self.kernel_shape)
        width, matrices = across.span(across.outputs), weights.reshape(self.side, -1, filters)
        tiles = bands(len(x), -(-vertical.outputs // block), _TILE_COLUMNS // across.outputs)
        longest = max(phases * width * x.shape[3], across.outputs * max(matrices.shape[1:]))
        size = self.side * tiles[0][0].stop * tiles[0][1].stop * longest
        ping, pong = work.scratch(x.dtype, size, size)
        for images, blocks in tiles:
            height = ((blocks.stop - blocks.start) * block + self.taps - 1) * phases
            padded = shaped(ping, images.stop - images.start, height, width, x.shape[3])
            origin = (blocks.start * block * phases - vertical.before, -across.before)
            copy_padded(padded, x[images], origin)
            patches = self._patches(padded, across, ping, pong)
            products = shaped(pong, *patches.shape[:2], filters)
            multiply(patches, matrices, products, self.panels)
            if bias is not None:
                products[0] += bias
            tile = (images, slice(blocks.start * block, blocks.stop * block))
            self._transform_result(out[tile], products, ping)
            yield tile

    def _patches(self, padded: Array, across: Axis, ping: Array, pong: Array) -> Array:
        """Transform the rows, then gather (side, block and column, patch) in ``ping``."""
        side, phases = self.side, self.phases
        images, height, width, channels = padded.shape
        blocks = overlapping_rows(padded.reshape(images, height // phases, -1), side, self.block)
        rows = shaped(pong, side, *blocks.shape[:2], blocks.shape[3])
        np.matmul(transforms(self.block, self.taps).inputs, blocks, rows.transpose(1, 2, 0, 3))
        rows = rows.reshape(-1, phases, width, channels)
        row, phase, column, channel = rows.strides
        patches = shaped(ping, len(rows), across.outputs, phases, across.taps * channels)
        steps = (row, column * across.stride, phase, channel)
        np.copyto(patches, np.ndarray(patches.shape, rows.dtype, pong, 0, steps))
        return patches.reshape(side, -1, phases * across.taps * channels)

    def _transform_result(self, out: Array, products: Array, scratch: Array) -> None:
        matrix, row = transforms(self.block, self.taps).results, out[0, 0].size
        blocks = products.reshape(self.side, -1, row).swapaxes(0, 1)
        if out.shape[1] % self.block == 0:
            np.matmul(matrix, blocks, out.reshape(-1, self.block, row))
        else:
            whole = np.matmul(matrix, blocks, shaped(scratch, len(blocks), self.block, row))
            np.copyto(out, whole.reshape(len(out), -1, *out.shape[2:])[:, : out.shape[1]])
