"""Builds the steps for convolutions along one axis, where Winograd's method pays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import winograd_lines as kernels
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, lowers, shape_of
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.lowering.tiling.weights import has_float_weights, pack_panels
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.winograd import LINE_BLOCK, WinogradLine
from trilane.workers.compute.ops.layers.conv import Conv

_TYPICAL_LENGTH = 256
"""The length assumed for a line of dynamic size."""
_MOST_BYTES = 6 << 20
"""Larger weights are not transformed, as that would about double their memory."""
_TRANSFORM_PRODUCTS = 6
"""A transform costs as much as this many multiplications, for each channel at each place."""
_STREAMED_ROWS = 8
"""Reading the weights from memory takes as long as multiplying this many rows by them."""


class Form(NamedTuple):
    """How many inputs a block has, and into how many pieces the filter is cut."""

    side: int
    pieces: int

    @classmethod
    def of(cls, taps: int) -> Form:
        """Choose the form with the fewest products. Its last piece may have a fifth tap."""
        if taps <= LINE_BLOCK + 1:
            return cls(LINE_BLOCK + taps - 1, 1)
        pieces = -(-(taps - 1) // LINE_BLOCK)
        return cls(2 * LINE_BLOCK - (taps <= pieces * LINE_BLOCK), pieces)


def _suits(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Conv) or not has_float_weights(node):
        return False
    *kernel, _, _ = shape_of(node.inputs[1])
    return len(kernel) == 1 and kernel != [1] and max((op.group, *op.strides)) == 1 and _pays(node)


def _pays(node: Node) -> bool:
    """Compare the multiplications of the two methods, with their other costs counted alike."""
    assert isinstance(node.op, Conv) and node.inputs[1] and node.inputs[1].array is not None
    (taps, channels, filters), (dilation,) = node.inputs[1].array.shape, node.op.dilations or (1,)
    (side, pieces), (lines, length, _) = Form.of(taps), shape_of(node.outputs[0])
    lines = lines if isinstance(lines, int) else 1
    length = length if isinstance(length, int) else _TYPICAL_LENGTH
    blocks = lines * (-(-length // (LINE_BLOCK * dilation)) + pieces - 1) * dilation
    weights = side * pieces * channels * filters
    transforms = blocks * side * (channels + filters) * _TRANSFORM_PRODUCTS
    direct = (lines * length + _STREAMED_ROWS) * taps * channels * filters
    is_faster = (blocks + _STREAMED_ROWS) * weights + transforms < direct
    return bool(is_faster and 4 * weights <= _MOST_BYTES)


@lowers([Conv], _suits, "columns", first=True)
def _winograd_line(draft: StepDraft) -> StepSpec:
    weights, bias, (dilation,) = draft.array(1), draft.array(2), draft.op.dilations or (1,)
    taps, channels, filters = weights.shape
    side, pieces = Form.of(taps)
    tile = choose_tile(draft.target, filters, channels, segments=pieces)
    chosen = tile_product(draft, tile._replace(segmented=pieces > 1), filters, PLAIN)

    def arrange() -> Array:
        matrix = kernels.Transforms.of(side).filters
        planes = np.empty((side, pieces, channels, filters), FLOAT)
        for piece, taken in enumerate(np.split(weights, LINE_BLOCK * np.arange(1, pieces))):
            planes[:, piece] = np.tensordot(matrix[:, : len(taken)], taken, 1)
        return pack_panels(planes.reshape(side, -1, filters), chosen.width)

    draft.pack(1, "winograd line", arrange)
    draft.pack(2, "bias", lambda: np.zeros(filters, FLOAT) if bias is None else bias)
    inputs = kernels.transform_line_inputs(side, dilation, draft.extent("channels", channels))
    extent = draft.extent("filters", filters)
    results = kernels.transform_line_results(side, dilation, extent, draft.formula)
    fields = {"transform_inputs": draft.number(inputs), "transform_results": draft.number(results)}
    fields |= {"side": side, "pieces": pieces}
    return StepSpec(WinogradLine, {"product": chosen, **fields}, "WinogradConv")
