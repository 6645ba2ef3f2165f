"""The translator for rotary position embeddings."""

from __future__ import annotations

from typing import Literal

from trilane.workers.compute.importers.from_onnx.node import Options, SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import (
    in_float32,
    join_heads,
    split_heads,
    swap,
)
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.layers.attention import Rotate
from trilane.workers.compute.ops.structure.indexing import Lookup
from trilane.workers.compute.ops.structure.movement import Concat
from trilane.workers.compute.shapes import OperandError


def rotate(
    node: SourceNode, x: Value, cos: Value, sin: Value, interleaved: int, features: int = 0
) -> Value:
    """Rotate pairs of the first ``features`` features, or of all, in (batch, head, position, ...).

    ``cos`` and ``sin`` are (batch, position, pair). A pair is two neighbours if ``interleaved``,
    and otherwise has a feature in each half.
    """
    if features < 0 or features % 2 or {cos.rank, sin.rank} - {3, None}:
        raise OperandError(f"cannot rotate {features} features by angles of shape {cos.shape}")
    if features and not (x.shape and x.shape[-1] == features):
        rotated = rotate(node, node.cut(x, 3, 0, features), cos, sin, interleaved)
        return node.emit(Concat(3), rotated, node.cut(x, 3, features))
    axis = -1 if interleaved else -2

    def for_both(angles: Value) -> Value:
        column = node.unsqueeze(angles, axis)
        return node.reshape(node.emit(Concat(axis), column, column), 0, 0, 1, -1)

    op = Rotate(bool(interleaved), broadcasts=False)
    return swap(node, node.emit(op, swap(node, x), for_both(cos), for_both(sin)))


class Rotation(Options):
    interleaved: Literal[0, 1] = 0
    num_heads: int = 0
    rotary_embedding_dim: int = 0


def embed(node: SourceNode, x: Value, cos: Value, sin: Value, how: Rotation) -> Value:
    """Rotate (batch, position, hidden) or (batch, head, position, feature)."""
    by_head = x if rank_of(x) == 4 else split_heads(node, x, how.num_heads)
    y = rotate(node, by_head, cos, sin, how.interleaved, how.rotary_embedding_dim)
    return y if x.rank == 4 else join_heads(node, y)


@translates("RotaryEmbedding")
@in_float32
def _rotary_embedding(node: SourceNode) -> Value:
    cos, sin = node.input(1), node.input(2)
    if places := node.optional_input(3):
        cos, sin = (node.emit(Lookup(), table, places) for table in (cos, sin))
    return embed(node, node.input(0), cos, sin, node.options(Rotation))
