"""Chooses kernels that need their constant weights laid out beforehand."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.workers.compute.graph import Value, constant
from trilane.workers.compute.ops.conv import Conv
from trilane.workers.compute.ops.winograd import WinogradConv, transform_weights
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.shapes import Shape, is_static

_FEWEST_CHANNELS = 32
"""With fewer, in or out, the transforms cost more than they save."""


def use_winograd(site: Site) -> Value | None:
    op, shape = site.op, site.result.shape
    if not isinstance(op, Conv) or shape is None or site.result.dtype != np.float32:
        return None
    x, weights, *epilogue = site.node.inputs
    array = weights.array if weights else None
    if array is None or array.shape[:-2] != (3, 3) or min(array.shape[2:]) < _FEWEST_CHANNELS:
        return None
    if max((op.group, *op.strides, *op.dilations)) > 1 or not (block := _block(shape[1:3])):
        return None
    fast = WinogradConv(block=block, pads=op.pads, auto_pad=op.auto_pad, activation=op.activation)
    return site.emit(fast, x, constant(transform_weights(array, block)), *epilogue)


def _block(image: Shape) -> Literal[2, 4] | None:
    """Larger blocks save more arithmetic, but have more weights to read for fewer blocks."""
    if not is_static(image) or image[0] * image[1] >= 144:
        return 4
    return 2 if image[0] * image[1] >= 36 else None
