"""Builds the steps of attention, of its cache and of rotary embeddings."""

from __future__ import annotations

from trilane.workers.compute.native.kernels import lines
from trilane.workers.compute.native.kernels.formula import PLAIN
from trilane.workers.compute.native.kernels.movement import extend_cache, transpose
from trilane.workers.compute.native.kernels.rotation import rotate
from trilane.workers.compute.native.lowering.registry import StepDraft, StepSpec, is_float, lowers
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.steps.attention import FEW_QUERIES, Attention, Caching, Rotation
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.copies import SQUARE
from trilane.workers.compute.ops.layers.attention import ExtendCache, FusedAttention, Rotate


@lowers([FusedAttention], is_float, "plain")
def _attention(draft: StepDraft) -> StepSpec:
    (_, queries, _, depth), width, target = draft.shape(0), draft.shape(2)[3], draft.target
    keys = draft.shape(2)[1 + draft.op.heads_first[1]]
    rows = lines.Lines(FLOAT, True, draft.extent("size", keys), 4)
    fields = {
        "scoring": tile_product(draft, choose_tile(target, keys, depth), keys, PLAIN),
        "attend": draft.number(lines.attend(rows, bool(draft.inputs[3]), draft.op.nan_to_zero)),
        "blending": tile_product(draft, choose_tile(target, width, keys), width, draft.formula),
        "transposers": {SQUARE: draft.number(transpose(SQUARE, SQUARE))},
    }
    if not isinstance(queries, int) or queries <= FEW_QUERIES:
        dot = lines.dot(lines.Lines(FLOAT, True, draft.extent("size", depth), 2))
        blend = lines.blend(
            lines.Lines(FLOAT, False, draft.extent("width", width), 4), draft.formula
        )
        fields["in_place"] = draft.number(dot), draft.number(blend)
    return StepSpec(Attention, fields)


@lowers([ExtendCache], is_float)
def _caching(draft: StepDraft) -> StepSpec:
    assert draft.inputs[2]
    return StepSpec(Caching, {"kernel": draft.number(extend_cache(draft.inputs[2].dtype))})


@lowers([Rotate], is_float)
def _rotation(draft: StepDraft) -> StepSpec:
    interleaved = draft.op.interleaved
    columns = draft.extent("columns", draft.shape(0)[-1] // (2 - interleaved))
    return StepSpec(Rotation, {"kernel": draft.number(rotate(interleaved, columns))})
