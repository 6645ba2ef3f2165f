"""The translator for rotary position embeddings."""

from __future__ import annotations

from trilane.workers.compute.importers.from_onnx.attention import in_float32, swap
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul, Neg
from trilane.workers.compute.ops.structure.indexing import Lookup
from trilane.workers.compute.ops.structure.movement import Concat, Slice
from trilane.workers.compute.shapes import OperandError


def rotate(
    node: SourceNode, x: Value, cos: Value, sin: Value, *, interleaved: bool, features: int = 0
) -> Value:
    """Rotate pairs of the first ``features`` features, or of all, in (batch, position, head, ...).

    ``cos`` and ``sin`` are (batch, position, pair). A pair is two neighbours if ``interleaved``,
    and otherwise has a feature in each half.
    """
    if features < 0 or features % 2 or {cos.rank, sin.rank} - {3, None}:
        raise OperandError(f"cannot rotate {features} features by angles of shape {cos.shape}")
    if features and not (x.shape and x.shape[-1] == features):
        rotated = rotate(node, node.cut(x, 3, 0, features), cos, sin, interleaved=interleaved)
        return node.emit(Concat(3), rotated, node.cut(x, 3, features))
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))

    def for_both(first: Value, second: Value) -> Value:
        both = node.emit(Concat(axis), *(node.unsqueeze(y, axis) for y in (first, second)))
        return node.reshape(both, 0, 0, 1, -1)

    backwards = map(ints, ([1], [-3], [axis], [-1]))
    partners = node.emit(Slice(), node.reshape(x, 0, 0, 0, *pairs), *backwards)
    own = node.emit(Mul(), x, for_both(cos, cos))
    other = node.emit(
        Mul(), node.reshape(partners, 0, 0, 0, -1), for_both(node.emit(Neg(), sin), sin)
    )
    return node.emit(Add(), own, other)


def embed(node: SourceNode, x: Value, heads: int, cos: Value, sin: Value) -> Value:
    """Rotate (batch, position, hidden) or (batch, head, position, feature), as attributes say."""
    rank, take = rank_of(x), node.attributes.pop
    if rank not in (3, 4) or (rank == 3 and heads < 1):
        raise OperandError(f"cannot divide shape {x.shape} into {heads} heads")
    x = swap(node, x) if rank == 4 else node.reshape(x, 0, 0, heads, -1)
    interleaved, features = bool(take("interleaved", 0)), take("rotary_embedding_dim", 0)
    y = rotate(node, x, cos, sin, interleaved=interleaved, features=features)
    return swap(node, y) if rank == 4 else node.reshape(y, 0, 0, -1)


@translates("RotaryEmbedding")
@in_float32
def _rotary_embedding(node: SourceNode) -> Value:
    cos, sin = node.input(1), node.input(2)
    if places := node.optional_input(3):
        cos, sin = (node.emit(Lookup(), table, places) for table in (cos, sin))
    return embed(node, node.input(0), node.attributes.pop("num_heads", 0), cos, sin)
