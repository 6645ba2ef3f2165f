"""Scaled dot-product attention, in tiles, so that its scores stay in the cache."""

from __future__ import annotations

from itertools import product

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.matmul import MatMul, even_slices
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, broadcast
from trilane.workers.compute.workspace import Workspace, shaped

_TILE_SCORES = 1 << 16


@register
class FusedAttention(Operator):
    """``softmax(scale * q @ k.T + mask) @ v`` for each head, broadcasting as those operators do.

    q, k, v and the result are (batch, position, head, feature), as projections give and take them.
    The mask broadcasts with (batch, head, query, key).
    """

    scale: float = 1.0

    operands = (Operand("q"), Operand("k"), Operand("v"), Operand("mask", optional=True))
    types = WIDE_FLOATS
    in_onnx = False
    foldable = False

    def shape(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Shape:
        if {q.rank, k.rank, v.rank} != {4} or (mask and mask.rank > 4):
            raise OperandError("needs operands of rank 4")
        scores = MatMul().shape(_permuted(q, 0, 2, 1, 3), _permuted(k, 0, 2, 3, 1))
        scores = broadcast(scores, mask.shape) if mask else scores
        result = MatMul().shape(Tensor(scores), _permuted(v, 0, 2, 1, 3))
        return _permuted(Tensor(result), 0, 2, 1, 3).shape

    def run(
        self, work: Workspace, out: Array, q: Array, k: Array, v: Array, mask: Array | None
    ) -> None:
        batch, queries, heads, _ = out.shape
        keys = v.shape[1]
        if not keys:
            out.fill(0)
            return
        # Scores are held as (head, key, query): numpy reduces fastest along an outer axis.
        q = _spread(q, batch, queries, heads, q.shape[3]).transpose(0, 2, 3, 1)
        k = _spread(k, batch, keys, heads, k.shape[3]).transpose(0, 2, 1, 3)
        v = _spread(v, batch, keys, heads, v.shape[3]).transpose(0, 2, 1, 3)
        if mask is not None:
            mask = _spread(mask, batch, heads, queries, keys).mT if mask.any() else None
        out = out.transpose(0, 2, 1, 3)
        spans = even_slices(queries, max(_TILE_SCORES // keys, 32))
        groups = even_slices(heads, _TILE_SCORES // (keys * spans[0].stop))
        rows = groups[0].stop * spans[0].stop
        scratch = work.scratch(out.dtype, rows * keys, rows)
        for item, group, span in product(range(batch), groups, spans):
            work.checkpoint()
            tile = out[item, group, span]
            scores = shaped(scratch[0], len(tile), keys, tile.shape[1])
            np.matmul(k[item, group], q[item, group, :, span], scores)
            scores *= self.scale
            if mask is not None:
                scores += mask[item, group, :, span]
            totals = shaped(scratch[1], len(tile), 1, tile.shape[1])
            scores -= scores.max(1, out=totals, keepdims=True)
            np.exp(scores, scores)
            np.matmul(scores.mT, v[item, group], tile)
            tile /= scores.sum(1, out=totals, keepdims=True).mT


def _permuted(x: Tensor, *order: int) -> Tensor:
    return Tensor(tuple(x.shape[axis] for axis in order))


def _spread(x: Array, *shape: int) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)
