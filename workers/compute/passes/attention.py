"""Recognises attention and rotary embeddings, and spares attention copies of keys and values."""

from __future__ import annotations

from msgspec.structs import replace

from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul, Neg
from trilane.workers.compute.ops.arithmetic.logic import IsNaN, Where
from trilane.workers.compute.ops.arithmetic.normalisation import Softmax
from trilane.workers.compute.ops.layers.attention import FusedAttention, Rotate
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Concat, Expand, Slice, Transpose
from trilane.workers.compute.ops.structure.views import Reshape, Unsqueeze
from trilane.workers.compute.passes.layout import transposed
from trilane.workers.compute.passes.matching import Match, NoMatchError, require, rule_for
from trilane.workers.compute.passes.rewrite import Site, operand, producer, scalar
from trilane.workers.compute.shapes import Shape

_SWAP = (0, 2, 1, 3)
"""The order that swaps heads and positions."""
_MOST_TERMS = 2
"""What is added to the scores may be a mask, and a bias for the positions."""


def _attention(match: Match) -> Value:
    """Match ``softmax(q @ k * scale + mask) @ v`` over (batch, head, position, feature)."""
    site = match.site
    weights, nan_to_zero = site.operand(0), bool(site.sole_producer(site.operand(0), Where))
    if nan_to_zero:
        condition, zero, weights = match.made_by(weights, Where)
        require(scalar(zero) == 0 and match.made_by(condition, IsNaN) == [weights])
    softmax = producer(weights, Softmax) if site.readers[weights] <= 1 + nan_to_zero else None
    if not softmax or softmax.op not in (Softmax(-1), Softmax(3)):
        raise NoMatchError
    (scores,) = match.made_by(weights, Softmax)
    mask, scale = None, 1.0
    for _ in range(_MOST_TERMS):
        if producer(scores, Add):
            scores, term = sorted(match.made_by(scores, Add), key=_has_product, reverse=True)
            mask = site.emit(Add(), term, mask) if mask else term
    if not producer(scores, MatMul):
        scores, scale = match.scaled(scores)
    q, k = match.made_by(scores, MatMul)
    v = site.operand(1)
    require(q.rank == k.rank == v.rank == site.result.rank == 4)
    (q, q_scale), (k, k_scale) = map(match.unscaled, (q, k))
    q, v = (transposed(site, value, _SWAP) for value in (q, v))
    k = transposed(site, k, (0, 3, 1, 2))
    op = FusedAttention(scale * q_scale * k_scale, nan_to_zero)
    return transposed(site, site.emit(op, q, k, v, mask, fusing=match.nodes()), _SWAP)


def _has_product(value: Value, terms: int = _MOST_TERMS - 1) -> bool:
    """Whether a value is a matrix product, scaled or not, and plus up to this many terms."""
    if terms and (total := producer(value, Add)):
        return any(_has_product(operand(total, i), terms - 1) for i in (0, 1))
    scaling = producer(value, Mul, Div)
    candidates = [operand(scaling, 0), operand(scaling, 1)] if scaling else [value]
    return any(producer(candidate, MatMul) for candidate in candidates)


def _sizes(reshaped: Value) -> Shape:
    """Return the sizes that a reshape is asked for. A constant 0 that keeps an axis is resolved."""
    assert reshaped.node
    x, wanted = operand(reshaped.node, 0), operand(reshaped.node, 1)
    require(x.shape and reshaped.shape and wanted.data is not None)
    pairs = zip(wanted.meta.dims(), reshaped.meta.shape, strict=True)
    return tuple(known if isinstance(dim, int) else dim for dim, known in pairs)


def _transposed_stack(match: Match) -> Value:
    """Match PyTorch's transpose of the keys: flatten to a stack, swap its last axes, unflatten."""
    swapped = match.made_by(match.site.result, Reshape)[0]
    (stack,) = match.made_by(swapped, Transpose)
    x = match.made_by(stack, Reshape)[0]
    require(swapped.node and swapped.node.op == Transpose((0, 2, 1)) and x.shape and x.shape[1:])
    order = (*range(x.meta.rank - 2), x.meta.rank - 1, x.meta.rank - 2)
    require(_sizes(stack)[1:] == x.meta.shape[-2:])
    require(_sizes(match.site.result) == tuple(x.meta.shape[axis] for axis in order))
    return match.site.emit(Transpose(order), x, fusing=match.nodes())


def _unrepeated(match: Match, value: Value) -> tuple[Value, int]:
    """Match keys or values whose heads are each repeated. Return the originals and the count."""
    (repeated,) = match.made_by(value, Transpose)
    require(value.node and value.node.op == Transpose(_SWAP))
    expanded = match.made_by(repeated, Reshape)[0]
    grouped, sizes = match.made_by(expanded, Expand)
    x = match.made_by(grouped, Unsqueeze)[0]
    require(x.rank == 4 and sizes.shape == (5,) and sizes.data is not None)
    require(grouped.shape == (*x.meta.shape[:2], 1, *x.meta.shape[2:]))
    batch, _, count, length, _ = sizes.meta.dims()
    _, heads, _, _, width = expanded.meta.shape
    if not (isinstance(heads, int) and isinstance(count, int) and heads * count):
        raise NoMatchError
    require(_sizes(repeated) == (batch, heads * count, length, width))
    # Nothing shows yet that the other axes are not broadcast. If they are not, this is a view.
    site = match.site
    x = site.emit(Expand(), x, site.emit(Gather(), sizes, ints([0, 1, 3, 4])))
    return transposed(site, x, _SWAP), count


def _shared_heads(match: Match) -> Value:
    site = match.site
    op, (q, _, _, mask) = site.op, site.node.inputs
    assert isinstance(op, FusedAttention)
    (k, count), (v, other_count) = (_unrepeated(match, site.operand(i)) for i in (1, 2))
    require(count == other_count and not any(op.heads_first))
    op = replace(op, repeats=op.repeats and op.repeats * count)
    return site.emit(op, q, k, v, mask, fusing=match.nodes())


def read_cache_in_place(site: Site) -> Value | None:
    """Let attention read keys and values that have their heads first, without a transpose."""
    if not isinstance(op := site.op, FusedAttention) or any(op.heads_first):
        return None
    inputs, swaps = list(site.node.inputs), []
    for position in (1, 2):
        node = producer(inputs[position], Transpose)
        swaps.append(node if node and node.op == Transpose(_SWAP) else None)
        inputs[position] = operand(swaps[-1], 0) if swaps[-1] else inputs[position]
    op = replace(op, heads_first=(bool(swaps[0]), bool(swaps[1])))
    return site.emit(op, *inputs, fusing=list(filter(None, swaps))) if any(swaps) else None


def _half(match: Match, value: Value, second: bool) -> Value:
    """Match the first or the second half of a tensor's last axis, and return the tensor."""
    x, *bounds = match.made_by(value, Slice)
    require(x.shape and len(bounds) > 2 and all(y.shape == (1,) for y in bounds))
    start, end, axis, *step = map(scalar, bounds)
    features = x.meta.shape[-1]
    if not isinstance(features, int) or features % 2 or end is None:
        raise NoMatchError
    require(axis in (-1, x.meta.rank - 1) and step in ([], [1]))
    require((start, min(end, features)) == (second * features // 2, (1 + second) * features // 2))
    return x


def _turned(match: Match, value: Value) -> Value:
    """Match the negated second half of a tensor followed by its first half. Return the tensor."""
    halves = match.made_by(value, Concat)
    require(value.node and value.rank and value.node.op in (Concat(-1), Concat(value.rank - 1)))
    require(len(halves) == 2)
    x = _half(match, halves[1], second=False)
    require(_half(match, match.made_by(halves[0], Neg)[0], second=True) is x)
    return x


def _rotation(match: Match) -> Value:
    """Match ``x * cos + turned(x) * sin``, in any order."""
    terms = [match.made_by(term, Mul) for term in match.made_by(match.site.result, Add)]
    for own, others in (terms, terms[::-1]):
        for turned, sin in (others, others[::-1]):
            if producer(turned, Concat) and (x := _turned(match, turned)) in own:
                cos = own[own[0] is x]
                require(all(y.shape and y.shape[-1] == x.meta.shape[-1] for y in (cos, sin)))
                return match.site.emit(Rotate(), x, cos, sin, fusing=match.nodes())
    raise NoMatchError


fuse_rotation = rule_for((Add, _rotation))
transpose_stack = rule_for((Reshape, _transposed_stack))
fuse_attention = rule_for((MatMul, _attention))
share_heads = rule_for((FusedAttention, _shared_heads))
