"""Builds the steps for products of bytes: chooses the instruction, and packs the weights for it."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.kernels.formula import Formula
from trilane.workers.compute.native.kernels.product import pack_rows
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, lowers
from trilane.workers.compute.native.lowering.tiling import remainders
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.lowering.tiling.weights import (
    by_group,
    has_byte_weights,
    is_bound_by_weights,
    pack_panels,
    segment_length,
)
from trilane.workers.compute.native.steps.layers import Layer, Packing
from trilane.workers.compute.native.vector.control import Extent
from trilane.workers.compute.ops.layers.integers import IntegerConv, IntegerMatMul
from trilane.workers.compute.passes.rewrite import operand
from trilane.workers.compute.workspace import DType

_BYTE_SHIFTS = {"int8": 0, "uint8": 128}
"""What to subtract to make weights signed, as every instruction for bytes wants them."""


@lowers([IntegerConv, IntegerMatMul], has_byte_weights, "columns")
def _integer_layer(draft: StepDraft) -> StepSpec:
    dtype = operand(draft.node, 0).dtype
    compact = isinstance(draft.op, IntegerMatMul) and is_bound_by_weights(draft)
    fields = integer_product(draft, dtype, draft.array(3), draft.formula, compact=compact)
    return StepSpec(Layer, fields)


def integer_product(
    draft: StepDraft, dtype: DType, zeros: Array, formula: Formula, *, compact: bool = False
) -> dict[str, Any]:
    """Pack the second operand, and return the step's "product" and "packing" for rows of ``dtype``.

    Bytes are multiplied as they are if the weights have one zero point, and few of their sums
    could saturate. Otherwise they are widened to 16 bits. If ``compact``, the kernel does that
    as it reads the weights, provided that they fit a signed byte without their zero points.
    """
    weights, target, dot = draft.array(1), draft.target, draft.target.bytes
    groups, depth, columns = by_group(draft, weights).shape
    width = choose_tile(target, columns, depth, target.words).vectors * target.lanes
    shift = _BYTE_SHIFTS[weights.dtype.name]

    def moved(by: int | Array, to: str) -> Array:
        return by_group(draft, (weights.astype(np.int16) - by).astype(to))

    panels, widens, saturating = None, False, np.zeros((), bool)
    if dot and zeros.min() == zeros.max():
        matrices = moved(shift, dot.weights)
        panels = pack_panels(matrices, width, matrices.sum(1, np.int32), dot.depth)
        saturating = remainders.saturating_steps(panels, width) if dot.saturates else saturating
    if dot and panels is not None and saturating.mean() <= remainders.MOST_REMAINDERS:
        left, splits = int(zeros.min()) - shift, bool(saturating.any())
        packed = remainders.with_remainders(panels, width, saturating) if splits else panels
    else:
        dot, left, splits = target.words, 0, False
        widens = compact and bool((zeros == shift).all())
        packed = pack_panels(
            moved(zeros, "int8" if widens else dot.weights), width, None, dot.depth
        )
    draft.pack(1, (groups, width, widens), lambda: packed)
    tile = choose_tile(target, columns, -(-depth // dot.depth), dot)._replace(widens=widens)
    tile = tile._replace(biased=dot is target.bytes, row_terms=bool(left), remainders=splits)
    itemsize = np.dtype(dot.activations).itemsize
    length = Extent.of("depth", segment_length(draft), 4 * target.lanes // itemsize)
    packer = draft.number(pack_rows(dot, dtype, length, bool(left)))
    return {
        "product": tile_product(draft, tile, columns, formula),
        "packing": Packing(packer, itemsize, dot.depth, left),
    }
