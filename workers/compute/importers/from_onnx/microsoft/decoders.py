"""Translators for GroupQueryAttention and RotaryEmbedding, of which language models are made."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from trilane.workers.compute.importers.from_onnx.microsoft.attention import last_size, refuse_inputs
from trilane.workers.compute.importers.from_onnx.node import Options, SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import (
    Heads,
    in_float32,
    join_heads,
    positions,
    size,
    split_heads,
)
from trilane.workers.compute.importers.from_onnx.operators.rotary import Rotation, embed, rotate
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Max, Sub
from trilane.workers.compute.ops.arithmetic.logic import Equal, Where
from trilane.workers.compute.ops.layers.attention import ExtendCache
from trilane.workers.compute.ops.structure.indexing import Lookup
from trilane.workers.compute.ops.structure.movement import Concat, Expand
from trilane.workers.compute.ops.structure.padding import Pad


class _Rotation(Rotation):
    is_packed_batching: Literal[0] = 0
    scale: float = 1
    """onnxruntime ignores it."""


class _Grouping(Options):
    num_heads: Annotated[int, Meta(ge=1, le=2**31)]
    kv_num_heads: Annotated[int, Meta(ge=1, le=2**31)]
    scale: float = 0
    softcap: float = 0
    causal: Literal[0, 1] = 1
    local_window_size: Annotated[int, Meta(ge=-1)] = -1
    do_rotary: Literal[0, 1] = 0
    rotary_interleaved: Literal[0, 1] = 0
    smooth_softmax: int = 0
    qk_output: Literal[0] = 0
    sliding_window_cache: Literal[0] = 0
    k_quant_type: Literal["NONE"] = "NONE"
    v_quant_type: Literal["NONE"] = "NONE"
    kv_cache_bit_width: int = 0
    qk_norm_epsilon: float = 0


def _counting(node: SourceNode, first: Value, x: Value, axis: int) -> Value:
    """Emit (item, position): for each item, the numbers from its first one along an axis of x."""
    return node.emit(Add(), node.reshape(first, -1, 1), positions(node, x, axis))


@translates("com.microsoft.RotaryEmbedding")
@in_float32
def _rotary_embedding(node: SourceNode) -> Value:
    how, x, places = node.options(_Rotation), node.input(0), node.cast(node.input(1), np.int64)
    if rank_of(places) < 2:
        places = _counting(node, places, x, -2)
    cos, sin = (node.emit(Lookup(), node.input(position), places) for position in (2, 3))
    if rank_of(x) == 3 and not how.num_heads:
        how.num_heads = last_size(x) // max(2 * last_size(cos), 1)
    return embed(node, x, cos, sin, how)


def _queries_keys_values(node: SourceNode, how: _Grouping) -> list[Value]:
    """Split the operands into heads. The first may hold all three, one after another."""
    counts = how.num_heads, how.kv_num_heads, how.kv_num_heads
    if node.optional_input(1):
        return [split_heads(node, node.input(i), count) for i, count in enumerate(counts)]
    packed = split_heads(node, node.input(0), sum(counts))
    return [node.cut(packed, 1, *ends) for ends in pairwise(np.cumsum([0, *counts]).tolist())]


def _places(node: SourceNode, given: Value, q: Value) -> Value:
    """Emit the positions to rotate by. A prompt counts on from the first of those given."""
    given = node.cast(given, np.int64)
    is_prompt = node.emit(Equal(), size(node, q, 2), node.cast(node.input(6), np.int64))
    counted = _counting(node, node.cut(node.reshape(given, -1), 0, 0, 1), q, 2)
    return node.emit(Where(), is_prompt, counted, given)


@translates("com.microsoft.GroupQueryAttention")
@in_float32
def _group_query_attention(node: SourceNode) -> Sequence[Value]:
    """Each item's new positions end at its own length, unless they are a prompt with padding."""
    refuse_inputs(node, k_scale=12, v_scale=13, q_norm_weight=14, k_norm_weight=15)
    refuse_inputs(node, query_seqlens=16)
    how = node.options(_Grouping)
    q, k, v = _queries_keys_values(node, how)
    ends = node.plus(node.reshape(node.cast(node.input(5), np.int64), -1), 1)
    kept = node.emit(Max(), node.emit(Sub(), ends, size(node, q, 2)), ints(0))
    places, bias, sink = map(node.optional_input, (9, 10, 11))
    if how.do_rotary:
        places = _places(node, places, q) if places else _counting(node, kept, q, 2)
        cos, sin = (node.emit(Lookup(), node.input(position), places) for position in (7, 8))
        q, k = (
            rotate(node, x, cos, sin, how.rotary_interleaved, 2 * last_size(cos)) for x in (q, k)
        )
    k, v = (
        node.emit(ExtendCache(), new, node.optional_input(position), kept, node.input(6))
        for position, new in ((3, k), (4, v))
    )
    if how.smooth_softmax == 1 and not sink:
        sink = node.emit(Expand(), constant(0, q.dtype), size(node, q, 1))
    heads = Heads(node, q, k, v, how.scale or None, max(how.softcap, 0), sink, nan_to_zero=True)
    left = how.local_window_size - 1 if how.local_window_size > 0 else -1
    heads.hide(heads.before(ends), *heads.window(kept, left, 0 if how.causal else -1))
    if bias:  # The cache may be longer than the keys in it.
        missing = node.emit(Sub(), size(node, k, 2), size(node, bias, 3))
        amounts = node.emit(Concat(0), ints([0]), missing)
        heads.add_bias(node.emit(Pad(), bias, amounts, None, ints([3])))
    return [join_heads(node, heads.attend()), k, v]
