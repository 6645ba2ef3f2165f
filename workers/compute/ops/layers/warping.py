"""Sampling an image at places that the model computes. Tensors have their channels last."""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    check_same,
    differ,
    may_be_empty,
    product,
)
from trilane.workers.compute.workspace import Workspace

FARTHEST = 2.0**62
"""A place farther than this, or a NaN, counts as the image's first edge, as in onnxruntime."""

_BLOCK = 1 << 16
_CUBIC = -0.75


class Tap(NamedTuple):
    """One neighbour of each point along one axis. Its place is only valid where it is inside."""

    place: Array
    weight: Array
    inside: Array


@register
class GridSample(Operator):
    """Interpolates each image at its own points. A point lists its coordinates last axis first."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: Literal[0, 1] = 0
    in_pixels: bool = False
    """Whether coordinates count pixels. Otherwise they run from -1 to 1 across the image."""

    operands = (Operand("x"), Operand("points", WIDE_FLOATS))
    types = WIDE_FLOATS
    foldable = False

    def shape(self, x: TensorMeta, points: TensorMeta) -> Shape:
        if x.rank < 3 or points.rank < 2 or differ(points.shape[-1], x.rank - 2):
            raise OperandError(f"cannot sample shape {x.shape} at points of shape {points.shape}")
        check_same(points.shape[:1], x.shape[:1], "batch of points")
        result = (*points.shape[:-1], x.shape[-1])
        if 0 in x.shape[1:-1] and not may_be_empty(result):
            raise OperandError(f"cannot sample the empty images of shape {x.shape}")
        return result

    def run(self, work: Workspace, out: Array, x: Array, points: Array) -> None:
        each, channels = math.prod(out.shape[1:-1]), x.shape[-1]
        out, points = out.reshape(-1, channels), points.reshape(-1, x.ndim - 2)
        step = max(_BLOCK // channels, 1)
        for start in range(0, len(out), step):
            total, places = out[start : start + step], points[start : start + step].T[::-1]
            images = np.arange(start, start + len(total)) // each
            total.fill(0)
            for taps in itertools.product(*map(self._taps, places, x.shape[1:])):
                work.checkpoint()
                indices, weights, inside = zip(*taps, strict=True)
                pixels = np.where(np.all(inside, 0)[:, None], x[images, *indices], 0)
                total += pixels * np.prod(weights, 0)[:, None]

    def _taps(self, place: Array, size: int) -> list[Tap]:
        if not self.in_pixels:
            place = place + 1
            place = place / 2 * (size - 1) if self.align_corners else (place * size - 1) / 2
        edge = -2 if self.in_pixels else (self.align_corners - 1) / 2
        place = np.where(abs(place) < FARTHEST, place, edge)
        if self.mode == "nearest":
            return [self._padded(np.rint(place), np.ones_like(place), size)]
        floor = np.floor(place)
        taps = []
        for offset in (0, 1) if self.mode == "linear" else (-1, 0, 1, 2):
            gap = abs(place - floor - offset)
            if self.mode == "linear":
                weight = 1 - gap
            elif offset in (0, 1):
                weight = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
            else:
                weight = (((gap - 5) * gap + 8) * gap - 4) * _CUBIC
            taps.append(self._padded(floor + offset, weight, size))
        return taps

    def _padded(self, place: Array, weight: Array, size: int) -> Tap:
        index = place.astype(np.int64)
        if self.padding_mode == "reflection":
            period = max(2 * (size - self.align_corners), 1)
            index %= period
            index = np.minimum(index, period - 1 + self.align_corners - index)
        nearest = index.clip(0, size - 1)
        return Tap(nearest, weight, (nearest == index) | (self.padding_mode != "zeros"))


@register
class DeformedTaps(Convolution, kw_only=True):
    """Gives the points, in pixels, that a convolution reads when offsets move its taps.

    The offsets are (batch, *results, taps * axes), and the points (batch, *results, taps, axes). Of
    the image and the weights, only the shapes matter.
    """

    operands = (Operand("x"), Operand("weights"), Operand("offsets"))
    types = WIDE_FLOATS
    in_onnx = False

    def shape(self, x: TensorMeta, weights: TensorMeta, offsets: TensorMeta) -> Shape:
        *results, _ = self.convolved_shape(x, weights)
        taps, axes = product(weights.shape[:-2]), x.rank - 2
        check_same(offsets.shape, (*results, taps * axes), "tensor of offsets")
        return (*results, taps, axes)

    def run(self, work: Workspace, out: Array, x: Array, weights: Array, offsets: Array) -> None:
        kernel, offsets = weights.shape[:-2], offsets.reshape(out.shape)
        results, taps = np.indices(out.shape[1:-2], sparse=True), np.indices(kernel)
        for i, axis in enumerate(self.axes(x.shape, kernel)):
            plain = results[i][..., None] * axis.stride + taps[i].ravel() * axis.dilation
            np.add(offsets[..., i], (plain - axis.before).astype(out.dtype), out[..., -1 - i])
