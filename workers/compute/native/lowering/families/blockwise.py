"""Packs weights of a few bits in panels, and builds the step that multiplies by them."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import blockwise as kernels
from trilane.workers.compute.native.kernels.blockwise import SHORTEST_RUN, VECTORS, Blocks
from trilane.workers.compute.native.lowering.registry import (
    StepDraft,
    StepSpec,
    is_constant,
    lowers,
)
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.steps.blockwise import BlockwiseLayer
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.ops.layers.blockwise import (
    BlockwiseMatMul,
    pack_bits,
    unpack_bits,
    zero_points,
)
from trilane.workers.compute.passes.rewrite import operand


def _has_whole_runs(node: Node) -> bool:
    weights = operand(node, 1).array
    if weights is None or not weights.size or not is_constant(*node.inputs[2:]):
        return False
    return isinstance(node.op, BlockwiseMatMul) and not (
        weights.shape[2] * (8 // node.op.bits) % SHORTEST_RUN
    )


@lowers([BlockwiseMatMul], _has_whole_runs, "columns")
def _blockwise_layer(draft: StepDraft) -> StepSpec:
    op, target, (weights, scales, zeros) = draft.op, draft.target, map(draft.array, (1, 2, 3))
    (columns, blocks, size), width = weights.shape, VECTORS * target.lanes
    dot = target.bytes if op.rounds else None
    form = Blocks(op.bits, size * 8 // op.bits, zeros.dtype, op.rounds, dot)
    draft.pack(1, ("blocks", op.bits), lambda: pack_panels(form, width, weights, scales, zeros))
    draft.absorb(2)
    draft.absorb(3)
    rows, first = (4 if op.rounds else 2), min(columns, width)
    whole, rest = (
        draft.number(kernels.multiply_blocks(form, rows, count, draft.formula))
        for count in (first, columns % width or first)
    )
    fields = {
        "prepare": draft.number(kernels.prepare_blocks(form)),
        "left_bytes": form.left_bytes,
        "packed_product": Product(
            rows=rows, width=width, lanes=target.lanes, whole=whole, rest=rest, rest_width=width
        ),
    }
    if not op.rounds:
        tile = choose_tile(target, width, blocks * form.size)
        fields["float_product"] = tile_product(draft, tile, columns, draft.formula)
        fields["dequantise"] = draft.number(kernels.dequantise_panel(form))
    return StepSpec(BlockwiseLayer, fields)


def pack_panels(form: Blocks, width: int, weights: Array, scales: Array, zeros: Array) -> Array:
    """Pack the operands as (panel, bytes), in the layout that the kernels describe."""
    (columns, blocks), planes = scales.shape, 8 // form.bits
    numbers = unpack_bits(weights, form.bits).reshape(columns, blocks, -1, planes, 4)
    words = np.stack([pack_bits(numbers[..., byte], form.bits)[..., 0] for byte in range(4)], -1)

    def by_panel(part: Array) -> Array:
        """Turn (column, block, row) into (panel, block, bytes), with zeros for missing columns."""
        padded = np.pad(part, ((0, -columns % width), (0, 0), (0, 0)))
        rows = padded.reshape(-1, width, *part.shape[1:]).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(rows).reshape(len(rows), blocks, -1).view(np.uint8)

    parts = (
        scales[..., None],
        zero_points(zeros, form.bits, blocks)[..., None],
        words.view(np.uint32)[..., 0],
    )
    return np.concatenate(list(map(by_panel, parts)), -1).reshape(-(-columns // width), -1)
