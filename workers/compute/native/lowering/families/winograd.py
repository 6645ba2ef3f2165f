"""Builds the steps for convolutions of images, where Winograd's method pays."""

from __future__ import annotations

import math

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.kernels import winograd
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, shape_of
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.lowering.tiling.weights import pack_panels
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.winograd import WinogradLayer

_TYPICAL_SIDE = 32
"""The side assumed for an image of dynamic size."""
_TRANSFORM_CYCLES = 4
"""The cost of Winograd's transforms, for each vector at each place of a block."""
_STREAMED_BYTES = 8
"""How many bytes of weights can be read in a cycle, even when they are prefetched."""
_FREE_BYTES = 2 << 20
"""Weights beyond this size are also charged for their memory, in cycles for each number."""


def choose_side(draft: StepDraft) -> int:
    """Choose the side of Winograd's square by time and memory, or 0 for a direct convolution."""
    op, (*kernel, channels, filters), lanes = draft.op, draft.array(1).shape, draft.target.lanes
    if kernel not in ([3, 3], [5, 5]) or max((op.group, *op.strides, *op.dilations)) > 1:
        return 0
    batch, *image, _ = shape_of(draft.node.outputs[0])
    images = batch if isinstance(batch, int) else 1
    sizes: list[int] = [size if isinstance(size, int) else _TYPICAL_SIDE for size in image]
    across, along = -(-channels // lanes), -(-filters // lanes)

    def cycles(side: int) -> float:
        block, places = (side - kernel[0] + 1, side**2) if side else (1, kernel[0] ** 2)
        blocks = images * math.prod(-(-size // block) for size in sizes)
        each = channels * along / 2 + bool(side) * (across + along + 1) * _TRANSFORM_CYCLES
        size = 4 * places * channels * filters
        memory = size / _STREAMED_BYTES + max(size - _FREE_BYTES, 0) * 4 / lanes
        return float(places * blocks * each + memory)

    return min([0, *(side for side in winograd.PAIRS if side > kernel[0])], key=cycles)


def layer(draft: StepDraft, side: int) -> StepSpec:
    """Build the step of a convolution for which ``choose_side`` has given this side."""
    weights, bias = draft.array(1), draft.array(2)
    taps, _, channels, filters = weights.shape
    chosen = tile_product(draft, choose_tile(draft.target, filters, channels), filters, PLAIN)
    block = side - taps + 1

    def arrange() -> Array:
        matrix = winograd.filter_transform(side, taps)
        planes = np.kron(matrix, matrix).astype(FLOAT) @ weights.reshape(taps * taps, -1)
        return pack_panels(planes.reshape(-1, channels, filters), chosen.width)

    draft.pack(1, ("winograd", side), arrange)
    draft.pack(2, "bias", lambda: np.zeros(filters, FLOAT) if bias is None else bias)
    inputs = winograd.transform_inputs(side, block, draft.extent("channels", channels))
    results = winograd.transform_results(
        side, block, draft.extent("filters", filters), draft.formula
    )
    kernels = {"transform_inputs": draft.number(inputs), "transform_results": draft.number(results)}
    return StepSpec(WinogradLayer, {"side": side, "product": chosen, **kernels}, "WinogradConv")
