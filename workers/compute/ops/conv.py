"""Convolution of any rank, channels last: patches are gathered in tiles and multiplied by BLAS."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, TypeAlias

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.activations import Activation, finish
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, register
from trilane.workers.compute.ops.panels import Panels, multiply
from trilane.workers.compute.ops.windows import Axis, Windowed, bands, copy_padded
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, check_same, differ
from trilane.workers.compute.workspace import Workspace, shaped

_TILE_ELEMENTS = 100_000
_FEWEST_PIXELS = 256
"""In a tile. BLAS repacks the weights on every call, which this many pay for."""
_RUN_ELEMENTS = 1 << 10

Tile: TypeAlias = tuple[slice, slice]


class Convolution(Windowed, kw_only=True):
    """``activation(conv(x, weights) + bias + residual)``. Subclasses are ways to compute conv."""

    activation: Activation | None = None
    panels: Panels | None = None

    operands = (
        Operand("x"),
        Operand("weights"),
        Operand("bias", optional=True),
        Operand("residual", optional=True),
    )

    def convolved_shape(self, x: Tensor, weights: Tensor) -> Shape:
        raise NotImplementedError

    def depth(self, weights: Array) -> int:
        """How many rows each matrix of the weights has, or 0 if they are not used as such."""
        raise NotImplementedError

    def convolve(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> Iterator[Tile]:
        """Fill ``out`` with the biased convolution, yielding each tile as it is done."""
        raise NotImplementedError

    def shape(
        self, x: Tensor, weights: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Shape:
        result = self.convolved_shape(x, weights)
        for name, given, needed in (("bias", bias, result[-1:]), ("residual", residual, result)):
            if given:
                check_same(given.shape, needed, name)
        return result

    def run(
        self,
        work: Workspace,
        out: Array,
        x: Array,
        weights: Array,
        bias: Array | None,
        residual: Array | None,
    ) -> None:
        for tile in self.convolve(work, out, x, weights, bias):
            finish(work, out[tile], None if residual is None else residual[tile], self.activation)
            work.checkpoint()


@register
class Conv(Convolution, kw_only=True):
    """Weights are (*kernel, input channels of a group, output channels)."""

    group: Annotated[int, Meta(ge=1)] = 1
    kernel_shape: tuple[int, ...] = ()
    exact: bool = False
    """Whether whole numbers must give whole numbers, which rules out Winograd's method."""

    types = WIDE_FLOATS

    def convolved_shape(self, x: Tensor, weights: Tensor) -> Shape:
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

    def depth(self, weights: Array) -> int:
        return math.prod(weights.shape[:-1]) if self.group == 1 else 0

    def convolve(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> Iterator[Tile]:
        axes = self.axes(x.shape, weights.shape[:-2])
        plain = all(axis.taps == axis.stride == 1 for axis in axes) and not any(self.pads)
        if plain and self.group == 1:
            method = self._pointwise
        elif self.group == x.shape[-1] == out.shape[-1]:
            method = self._depthwise
        else:
            method = self._by_patches
        for tile in method(work, out, x, weights, axes):
            finish(work, out[tile], bias, None)
            yield tile

    def _pointwise(
        self, work: Workspace, out: Array, x: Array, weights: Array, axes: Sequence[Axis]
    ) -> Iterator[Tile]:
        channels, filters = weights.shape[-2:]
        matrix = weights.reshape(channels, filters)
        for tile in _tiles(out, filters):
            pixels, results = x[tile].reshape(-1, channels), out[tile].reshape(-1, filters)
            multiply(pixels, matrix, results, self.panels)
            yield tile

    def _depthwise(
        self, work: Workspace, out: Array, x: Array, weights: Array, axes: Sequence[Axis]
    ) -> Iterator[Tile]:
        read_by_row = math.prod(out.shape[2:]) * math.prod(axis.stride for axis in axes)
        rank, tiles = len(axes), bands(len(out), out.shape[1], _TILE_ELEMENTS // read_by_row)
        width, channels = out.shape[-2:]
        # At stride 1 neighbouring pixels are contiguous. With the weights repeated to match, einsum
        # treats several as one: a long inner loop, where the channels alone would be a short one.
        run = _run_length(width, channels) if axes[-1].stride == 1 and rank > 1 else 1
        padded, repeated = work.scratch(
            x.dtype, math.prod(_padded_shape(x, tiles[0], axes)), weights.size * run
        )
        np.copyto(shaped(repeated, *weights.shape[:-2], run, channels), weights)
        weights = shaped(repeated, *weights.shape[:-2], run * channels)
        taps = string.ascii_uppercase[:rank]
        for tile, windows in _windows(padded, x, tiles, axes, run):
            result = out[tile].reshape(*windows.shape[: rank + 1], -1)
            np.einsum(f"...{taps}c,{taps}c->...c", windows, weights, out=result)
            yield tile

    def _by_patches(
        self, work: Workspace, out: Array, x: Array, weights: Array, axes: Sequence[Axis]
    ) -> Iterator[Tile]:
        groups, depth = self.group, weights.size // out.shape[-1]
        matrices = weights.reshape(depth, groups, -1).swapaxes(0, 1)
        tiles = _tiles(out, groups * depth)
        pixels = math.prod(out[tiles[0]].shape[:-1])
        padded, gathered = work.scratch(
            x.dtype, math.prod(_padded_shape(x, tiles[0], axes)), pixels * groups * depth
        )
        for tile, windows in _windows(padded, x, tiles, axes):
            windows = windows.reshape(*windows.shape[:-1], groups, -1)
            windows = windows.transpose(-2, *range(windows.ndim - 2), -1)
            patches = shaped(gathered, *windows.shape)
            np.copyto(patches, windows)
            results = out[tile].reshape(-1, groups, matrices.shape[2]).swapaxes(0, 1)
            multiply(patches.reshape(groups, -1, depth), matrices, results, self.panels)
            yield tile


@lru_cache(maxsize=256)
def _run_length(width: int, channels: int) -> int:
    """How many pixels of a row to take as one. Their weights should stay in the L1 cache."""
    most = min(width, _RUN_ELEMENTS // channels)
    run = next((n for n in range(most, 1, -1) if width % n == 0), 1)
    return run if run * channels >= _RUN_ELEMENTS // 4 else width


def _tiles(out: Array, elements_per_pixel: int) -> list[Tile]:
    pixels = max(_TILE_ELEMENTS // elements_per_pixel, _FEWEST_PIXELS)
    return bands(len(out), out.shape[1], pixels // math.prod(out.shape[2:-1]))


def _outputs(tile: Tile, axes: Sequence[Axis]) -> list[int]:
    return [tile[1].stop - tile[1].start, *(axis.outputs for axis in axes[1:])]


def _padded_shape(x: Array, tile: Tile, axes: Sequence[Axis]) -> tuple[int, ...]:
    return (tile[0].stop - tile[0].start, *map(Axis.span, axes, _outputs(tile, axes)), x.shape[-1])


def _windows(
    scratch: Array, x: Array, tiles: Sequence[Tile], axes: Sequence[Axis], run: int = 1
) -> Iterator[tuple[Tile, Array]]:
    """Each tile, with a view (image, *output position, *tap, channel) of what it reads.

    ``run`` neighbours on the last axis count as one position, with all their channels.
    """
    if not any(axis.before or axis.after for axis in axes):
        whole = _view(x, [axis.outputs for axis in axes], axes, run)
        yield from ((tile, whole[tile]) for tile in tiles)
        return
    outputs, origin = _outputs(tiles[0], axes), [-axis.before for axis in axes[1:]]
    padded = shaped(scratch, *_padded_shape(x, tiles[0], axes))
    largest, first = _view(padded, outputs, axes, run), axes[0]
    for images, rows in tiles:
        count, height = images.stop - images.start, rows.stop - rows.start
        top = rows.start * first.stride - first.before
        copy_padded(padded[:count, : first.span(height)], x[images], (top, *origin))
        yield (images, rows), largest[:count, :height]


def _view(x: Array, outputs: Sequence[int], axes: Sequence[Axis], run: int) -> Array:
    image, *spatial, channel = x.strides
    sizes = (*outputs[:-1], outputs[-1] // run, *(axis.taps for axis in axes), x.shape[-1] * run)
    positions = [step * axis.stride for step, axis in zip(spatial, axes, strict=True)]
    positions[-1] *= run
    taps = (step * axis.dilation for step, axis in zip(spatial, axes, strict=True))
    return np.ndarray((len(x), *sizes), x.dtype, x, 0, (image, *positions, *taps, channel))
