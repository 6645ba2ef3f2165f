"""Chooses kernels that need their constant weights laid out beforehand."""

from __future__ import annotations

from functools import cache
from typing import Literal

import numpy as np
import threadpoolctl
from msgspec.structs import replace

from trilane.runtime.tensors import Array
from trilane.workers.compute.graph import Value, constant
from trilane.workers.compute.ops.conv import Conv, Convolution
from trilane.workers.compute.ops.matmul import Linear
from trilane.workers.compute.ops.panels import Panels
from trilane.workers.compute.ops.toom_cook import MAX_SIDE
from trilane.workers.compute.ops.winograd import WinogradConv
from trilane.workers.compute.ops.winograd_rows import RowWinogradConv
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.shapes import is_static

_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than they save."""
_PIXELS_FOR_BLOCK: dict[Literal[2, 4], int] = {4: 400, 2: 36}
"""Larger blocks save more arithmetic, but have more weights to read for fewer blocks."""
_LARGEST_GROWTH = 4
"""Of the weights, when they are transformed."""
_SMALL_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}
"""OpenBLAS's names for the processors on which panels pay. Elsewhere they cost about a tenth."""


@cache
def blas_suits_panels() -> bool:
    return any(
        blas.get("architecture") in _SMALL_KERNELS for blas in threadpoolctl.threadpool_info()
    )


def use_panels(site: Site) -> Value | None:
    op = site.op
    if not isinstance(op, Linear | Convolution) or site.result.dtype != np.float32:
        return None
    x, weights, *epilogue = site.node.inputs
    if not weights or weights.array is None or not blas_suits_panels():
        return None
    panels = Panels.to_suit(op.depth(weights.array), weights.array.shape[-1])
    if not panels or not site.budget.spend(weights.array.nbytes):
        return None
    return site.emit(
        replace(op, panels=panels), x, constant(panels.arrange(weights.array)), *epilogue
    )


def use_winograd(site: Site) -> Value | None:
    op, shape = site.op, site.result.shape
    if not isinstance(op, Conv) or op.exact or site.result.rank != 4:
        return None
    if site.result.dtype != np.float32:
        return None
    x, weights, *epilogue = site.node.inputs
    if not shape or not weights or weights.array is None or max((op.group, *op.dilations, 1)) > 1:
        return None
    image = shape[1:3]
    pixels = image[0] * image[1] if is_static(image) else _PIXELS_FOR_BLOCK[4]
    fast = _choose(op, weights.array, pixels)
    if not fast or not site.budget.spend(weights.array.nbytes * _LARGEST_GROWTH):
        return None
    return site.emit(fast, x, constant(fast.transform(weights.array)), *epilogue)


def _choose(op: Conv, weights: Array, pixels: int) -> WinogradConv | RowWinogradConv | None:
    height, width, channels, filters = weights.shape
    block = next((block for block, fewest in _PIXELS_FOR_BLOCK.items() if pixels >= fewest), None)
    if not block or not weights.size or filters < _FEWEST_CHANNELS:
        return None
    if height == width == 3 and op.strides in ((), (1, 1)) and channels >= _FEWEST_CHANNELS:
        return WinogradConv(
            block=block, pads=op.pads, auto_pad=op.auto_pad, activation=op.activation
        )
    by_rows = RowWinogradConv(
        block=4,
        kernel_shape=(height, width),
        strides=op.strides,
        pads=op.pads,
        auto_pad=op.auto_pad,
        activation=op.activation,
    )
    deep = by_rows.phases * width * channels >= _FEWEST_CHANNELS
    return (
        by_rows if block == 4 and deep and by_rows.taps > 1 and by_rows.side <= MAX_SIDE else None
    )
