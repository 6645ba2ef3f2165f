"""Attention, its cache, and rotary embeddings."""

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.cases.products import some_ones
from tests.workers.compute.native.support.drawing import EPSILON
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ops.layers.attention import ExtendCache, FusedAttention, Rotate


def _mask(draw, scores):
    shape = some_ones(draw, scores)[draw.number(0, 3) :]
    hidden = np.float32([-np.inf, np.finfo(np.float32).min, -1e4])
    terms = draw.sprinkled(draw.data(shape), hidden, 0.3)
    terms[..., draw.number(0, shape[-1] - 1)] = 0  # Only the first query may see no key.
    if draw.chance():
        terms[(0,) * (terms.ndim - 1)] = -np.inf
    return draw.operand(shape, data=terms)


@case(
    "Attention",
    2,
    {"plain": (False, 36), "masked": (True, 36), "few": (False, 2), "few-masked": (True, 2)},
)
def attention(draw, form):
    (masked, most_queries), repeats = form, draw.choice([1, 1, 3])
    (batch, groups), (depth,) = draw.dims(2, 1, 3), draw.dims(1, 1, 36)
    (queries,), heads = draw.dims(1, 1, most_queries), draw.dim(groups * repeats)
    keys, width = draw.dim(draw.width(6)), draw.dim(draw.width(5))
    heads_first = draw.chance(), draw.chance()

    def cached(size, first):
        shared = groups if repeats > 1 else some_ones(draw, [heads])[0]
        middle = (shared, keys) if first else (keys, shared)
        return draw.input((*some_ones(draw, [batch]), *middle, size))

    q, (k, v) = draw.input((batch, queries, heads, depth)), map(cached, (depth, width), heads_first)
    mask = _mask(draw, (batch, heads, queries, keys)) if masked else None
    op = FusedAttention(2.0 ** -draw.number(1, 4), masked and draw.chance(), repeats, heads_first)
    # The scores are exact, and a result is a weighted mean of the values.
    error = (8 + keys**0.5) * EPSILON * abs(draw.reference(v)).max()
    expect_with_epilogue(draw, draw.emit(op, q, k, v, mask), error, columns=False)


@case("Caching", 3, {"with-past": True, "first": False})
def caching(draw, has_past):
    (heads,), depth = draw.dims(1, 1, 3), draw.dim(draw.width(5))
    items, count, have = draw.number(1, 3), draw.number(1, 9), draw.number(0, 40) * has_past
    batch, length = draw.dim(items), count + draw.number(0, have + 3)
    new = draw.input((batch, heads, draw.dim(count), depth))
    past = draw.input((batch, heads, draw.dim(have), depth)) if has_past else None
    most = min(have, max(have, length) - count)
    kept = np.array([draw.number(0, most) for _ in range(items)], draw.choice([np.int32, np.int64]))
    draw.expect(draw.emit(ExtendCache(), new, past, draw.input([batch], data=kept), ints(length)))


@case("Rotation", 3, {"halves": False, "interleaved": True})
def rotation(draw, interleaved):
    rows, features = draw.dims(draw.number(0, 3), 1, 4), draw.dim(2 * draw.width(3))
    x, cos, sin = (draw.input((*some_ones(draw, rows), features)) for _ in range(3))
    draw.expect(draw.emit(Rotate(interleaved), x, cos, sin))
