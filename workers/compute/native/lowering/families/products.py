"""Builds the steps for products of floats: convolutions, dense layers and two tensors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.kernels.product import HalfType
from trilane.workers.compute.native.lowering.families import winograd
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, is_float, lowers
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.lowering.tiling.weights import (
    by_group,
    has_float_weights,
    is_bound_by_weights,
    pack_panels,
    segment_length,
)
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.layers import Layer
from trilane.workers.compute.native.steps.products import Matrices
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul

_LONG_STEPS = 48
"""From this depth, a tile's sums take long enough to hide the prefetching of its results."""
_HALVE: dict[HalfType, Callable[[Array], Array]] = {
    "bfloat16": lambda x: x[..., None].view(np.uint16)[..., 1],
    "float16": lambda x: x.astype(np.float16),
}


@lowers([Conv, Linear], has_float_weights, "columns")
def _float_layer(draft: StepDraft) -> StepSpec:
    if side := winograd.choose_side(draft):
        return winograd.layer(draft, side)
    matrices, bias = by_group(draft, draft.array(1)), draft.array(2)
    length = segment_length(draft)
    (groups, depth, columns), filters = matrices.shape, draft.array(1).shape[-1]
    half_type = _half_type(draft)
    tile = choose_tile(draft.target, columns, length, None, depth // length, half_type)
    # The processor prefetches a single stream by itself.
    scattered = filters > tile.vectors * draft.target.lanes
    tile = tile._replace(
        segmented=length < depth, biased=True, prefetches=scattered and depth >= _LONG_STEPS
    )
    chosen = tile_product(draft, tile, columns, draft.formula)
    biases = np.zeros((groups, columns), FLOAT) if bias is None else bias.reshape(groups, columns)

    def arrange() -> Array:
        weights = _HALVE[half_type](matrices) if half_type else matrices
        return pack_panels(weights, chosen.width, biases, 1 + (half_type == "bfloat16"))

    draft.pack(1, (groups, chosen.width, half_type), arrange)
    draft.absorb(2)
    return StepSpec(Layer, {"product": chosen})


def _half_type(draft: StepDraft) -> HalfType | None:
    """Find a type of 16 bits that holds a dense layer's weights exactly, if reading them matters.

    Most language models are trained in one, and a run for one token does little but read weights.
    """
    weights = draft.array(1)
    if not isinstance(draft.op, Linear) or not is_bound_by_weights(draft) or len(weights) % 2:
        return None
    # The first row alone settles it for most other weights.
    parts = weights[:1], weights
    if not any(np.bitwise_or.reduce(x.view(np.uint32), None) & 0xFFFF for x in parts):
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" if all((x.astype(np.float16) == x).all() for x in parts) else None


@lowers([MatMul], is_float, lambda node: "columns" if node.inputs[1].rank > 1 else "plain")
def _matrices(draft: StepDraft) -> StepSpec:
    columns = draft.shape(1)[-1] if len(draft.shape(1)) > 1 else 1
    tile = choose_tile(draft.target, columns, draft.shape(0)[-1])
    return StepSpec(Matrices, {"product": tile_product(draft, tile, columns, draft.formula)})
