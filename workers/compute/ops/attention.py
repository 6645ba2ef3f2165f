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
_FEWEST_QUERIES = 48
_SAFE_SUM = 1e18
"""Half of float32's range of exponents, which leaves the other half for the values."""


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
        spans = even_slices(queries, max(_TILE_SCORES // keys, _FEWEST_QUERIES))
        groups = even_slices(heads, _TILE_SCORES // (keys * spans[0].stop))
        rows = groups[0].stop * spans[0].stop
        scores, totals, ones, scaled = work.scratch(out.dtype, rows * keys, rows, keys, k.size)
        ones.fill(1)
        k = k.transpose(0, 2, 3, 1)  # BLAS is twice as fast on a copy in this order.
        k = np.multiply(k, self.scale, shaped(scaled, *k.shape))
        q = _spread(q, batch, queries, heads, q.shape[3]).transpose(0, 2, 1, 3)
        k = _spread(k, batch, heads, k.shape[2], keys)
        v = _spread(v, batch, keys, heads, v.shape[3]).transpose(0, 2, 1, 3)
        if mask is not None:
            mask = _spread(mask, batch, heads, queries, keys) if mask.any() else None
        shift = False
        for item, group, span in product(range(batch), groups, spans):
            work.checkpoint()
            tile = out[item, span, group].swapaxes(0, 1)
            weights, sums = shaped(scores, *tile.shape[:2], keys), shaped(totals, *tile.shape[:2])
            added = None if mask is None else mask[item, group, span]
            terms = q[item, group, span], k[item, group], added
            # Softmax subtracts each row's maximum only to keep exp in range. Most models never
            # leave it, which the sums show far more cheaply than the maxima can be found.
            _exponentials(weights, sums, ones, *terms, shift=shift)
            if not shift and not 1 / _SAFE_SUM < sums.min() <= sums.max() < _SAFE_SUM:
                shift = True
                _exponentials(weights, sums, ones, *terms, shift=shift)
            np.matmul(weights, v[item, group], tile)
            tile /= sums[..., None]


def _exponentials(
    weights: Array, sums: Array, ones: Array, q: Array, k: Array, mask: Array | None, *, shift: bool
) -> None:
    """Fill in the attention weights, not yet normalised, and the sum of each row."""
    np.matmul(q, k, weights)
    if mask is not None:
        weights += mask
    if shift:
        weights -= weights.max(2, out=sums)[..., None]
    np.exp(weights, weights)
    np.matmul(weights, ones, sums)


def _permuted(x: Tensor, *order: int) -> Tensor:
    return Tensor(tuple(x.shape[axis] for axis in order))


def _spread(x: Array, *shape: int) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)
