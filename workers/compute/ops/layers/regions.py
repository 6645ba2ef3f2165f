"""Pools over regions of interest, which cut each region into a grid of bins. Channels are last."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import MAX_WINDOW
from trilane.workers.compute.ops.base import INDICES, WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.layers.windows import WindowSize
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    check_range,
    check_same,
    differ,
)
from trilane.workers.compute.workspace import Workspace


def _pooled_shape(x: TensorMeta, regions: TensorMeta, columns: int, *bins: int) -> Shape:
    if x.rank != 4 or regions.rank != 2 or differ(regions.shape[1], columns):
        raise OperandError(f"cannot pool shape {x.shape} over regions of shape {regions.shape}")
    return (regions.shape[0], *bins, x.shape[3])


@register
class RoiAlign(Operator):
    """Pools a few bilinear samples for each bin. A region is (left, top, right, bottom)."""

    output_height: WindowSize = 1
    output_width: WindowSize = 1
    sampling_ratio: Annotated[int, Meta(ge=0, le=MAX_WINDOW)] = 0
    """How many samples a bin has along each axis, or 0 for one to each pixel."""
    spatial_scale: float = 1
    mode: Literal["avg", "max"] = "avg"
    """The maximum is taken over each sample's four weighted neighbours, and not over their sum."""
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"

    operands = (Operand("x"), Operand("regions"), Operand("images", INDICES))
    types = WIDE_FLOATS
    foldable = False

    @property
    def centred(self) -> bool:
        """Whether regions move back by half a pixel. If not, they are at least a pixel wide."""
        return self.coordinate_transformation_mode == "half_pixel"

    def shape(self, x: TensorMeta, regions: TensorMeta, images: TensorMeta) -> Shape:
        result = _pooled_shape(x, regions, 4, self.output_height, self.output_width)
        check_same(images.shape, result[:1], "list of images")
        if 0 in x.shape[1:3] and differ(result[0], 0):
            raise OperandError(f"cannot sample the empty images of shape {x.shape}")
        return result

    def check(self, x: Array, regions: Array, images: Array) -> None:
        """Raise if a region cannot be pooled. The native step calls it to explain a failure."""
        check_range(images, len(x), from_end=False)
        if not self.sampling_ratio and not (self._bins(regions)[1] <= MAX_WINDOW).all():
            raise OperandError(f"got a region with NaN, or with bins of over {MAX_WINDOW:,} pixels")

    def run(self, work: Workspace, out: Array, x: Array, regions: Array, images: Array) -> None:
        self.check(x, regions, images)
        for pooled, image, starts, sizes in zip(out, images, *self._bins(regions), strict=True):
            # Bilinear weights are products that are never negative, so the axes pool one by one.
            lines = x[image]
            for start, size, bins in zip(starts[::-1], sizes[::-1], out.shape[1:3], strict=True):
                lines = self._pool_rows(work, lines, start, size, bins).swapaxes(0, 1)
            pooled[...] = lines

    def _bins(self, regions: Array) -> tuple[Array, Array]:
        """Return where each region starts and how large its bins are, as (x, y)."""
        corners = regions * self.spatial_scale - self.centred / 2
        sizes = corners[:, 2:] - corners[:, :2]
        counts = np.array([self.output_width, self.output_height], regions.dtype)
        return corners[:, :2], (sizes if self.centred else np.maximum(sizes, 1)) / counts

    def _pool_rows(self, work: Workspace, x: Array, start: Array, size: Array, bins: int) -> Array:
        samples = self.sampling_ratio or math.ceil(max(float(size), 0))
        total = np.zeros((bins, *x.shape[1:]), x.dtype)
        if self.mode == "max" and samples:
            total -= np.inf
        combine = np.maximum if self.mode == "max" else np.add
        for sample in range(samples):
            work.checkpoint()
            place = start + np.arange(bins, dtype=x.dtype) * size + (sample + 0.5) * size / samples
            inside = (place >= -1) & (place <= len(x))
            place = np.where(inside, place, 0).clip(0, len(x) - 1)
            low, share = place.astype(np.intp), place % 1
            for row, weight in ((low, 1 - share), (np.minimum(low + 1, len(x) - 1), share)):
                term = np.where(inside[:, None, None], x[row] * weight[:, None, None], 0)
                combine(total, term, out=total)
        return total if self.mode == "max" else total / max(samples, 1)


@register
class MaxRoiPool(Operator):
    """Takes the largest pixel of each bin, or 0. A region is (image, left, top, right, bottom)."""

    pooled_shape: tuple[WindowSize, WindowSize]
    spatial_scale: float = 1

    operands = (Operand("x"), Operand("regions"))
    types = WIDE_FLOATS
    foldable = False

    def shape(self, x: TensorMeta, regions: TensorMeta) -> Shape:
        return _pooled_shape(x, regions, 5, *self.pooled_shape)

    def run(self, work: Workspace, out: Array, x: Array, regions: Array) -> None:
        images = np.trunc(regions[:, 0])
        check_range(images, len(x), from_end=False)
        scaled = np.nan_to_num(regions[:, 1:] * self.spatial_scale).clip(-(2**30), 2**30)
        corners = np.trunc(scaled + np.copysign(0.5, scaled, dtype=np.float64)).astype(int)
        for pooled, image, (left, top, right, bottom) in zip(out, images, corners, strict=True):
            columns = _spans(left, right, out.shape[2])
            for row, span in zip(pooled, _spans(top, bottom, out.shape[1]), strict=True):
                work.checkpoint()
                for result, pixels in zip(
                    row, (x[int(image), span, c] for c in columns), strict=True
                ):
                    result[:] = pixels.max((0, 1)) if pixels.size else 0


def _spans(first: int, last: int, bins: int) -> list[slice]:
    """Cut the pixels from ``first`` to ``last`` into bins, which share the pixels that they cut."""
    size = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    edges = np.arange(bins + 1, dtype=np.float32) * size
    starts, ends = (np.maximum(e.astype(int) + first, 0) for e in (edges, np.ceil(edges)))
    return list(map(slice, starts[:-1], ends[1:]))
