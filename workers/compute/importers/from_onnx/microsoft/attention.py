"""Translators for Attention and MultiHeadAttention, which share their masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import Options, SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import (
    Heads,
    in_float32,
    join_heads,
    size,
    split_heads,
    with_past,
)
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Sub
from trilane.workers.compute.ops.arithmetic.logic import And, Greater, Not, Where
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.movement import Concat, Slice
from trilane.workers.compute.shapes import OperandError, check_same


class _Scoring(Options):
    num_heads: int
    scale: float = 0
    mask_filter_value: float = -10000
    unidirectional: int = 0


class _SelfAttention(_Scoring):
    qkv_hidden_sizes: tuple[int, int, int] | None = None
    do_rotary: Literal[0] = 0
    rotary_embedding_dim: int = 0
    past_present_share_buffer: Literal[0] = 0


def last_size(x: Value) -> int:
    """Return the size of the last axis, which must be known at load."""
    if not x.shape or not isinstance(count := x.shape[-1], int):
        raise NotSupportedError("a dynamic number of features")
    return count


def refuse_inputs(node: SourceNode, **positions: int) -> None:
    for name, position in positions.items():
        if node.optional_input(position):
            raise NotSupportedError(f"the input {name}")


def _visible(heads: Heads, mask: Value) -> Value:
    """Emit which keys a mask leaves.

    It has a flag for each key, or for each query and key. Or else it lists where each item's keys
    end, and then perhaps where they start.
    """
    node, rank = heads.node, rank_of(mask)
    if rank == 1:
        batch = size(node, heads.q, 0)
        ends = node.emit(Slice(), mask, ints([0]), batch)
        padded = node.emit(Concat(0), mask, node.times(ends, 0))
        starts = node.emit(Slice(), padded, batch, node.times(batch, 2))
        return node.emit(And(), heads.before(ends), node.emit(Not(), heads.before(starts)))
    if rank not in (2, 3):
        raise NotSupportedError(f"a mask of rank {rank}")
    return node.unsqueeze(node.emit(Greater(), mask, constant(0, mask.dtype)), *range(1, 5 - rank))


def _masked(
    node: SourceNode, how: _Scoring, qkv: Sequence[Value], mask: Value | None, bias: Value | None
) -> Heads:
    q, k, v = qkv
    heads = Heads(node, q, k, v, how.scale or None)
    if mask:
        heads.add_bias(heads.penalty(_visible(heads, mask), how.mask_filter_value))
    if how.unidirectional:
        (earlier,) = heads.window(node.emit(Sub(), size(node, k, 2), size(node, q, 2)), -1, 0)
        least = constant(np.finfo(np.float32).min, q.dtype)
        heads.bias = node.emit(Where(), earlier, heads.bias or constant(0, q.dtype), least)
    heads.add_bias(bias)
    return heads


def attend_to_self(
    node: SourceNode,
    project: Callable[[int, int], Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
) -> list[Value]:
    """Emit Attention's two results, consuming the node's attributes.

    ``project(start, end)`` emits the input's product with those columns of the weights, which are
    the node's second input, and adds their biases.
    """
    how, columns = node.options(_SelfAttention), last_size(node.input(1))
    sizes = how.qkv_hidden_sizes or (columns // 3,) * 3
    if min(sizes) < 0 or sum(sizes) != columns:
        raise OperandError(f"cannot divide {columns} columns into {sizes}")
    ends = pairwise([0, *accumulate(sizes)])
    q, k, v = (split_heads(node, project(*pair), how.num_heads) for pair in ends)
    if past:
        k, v = (
            with_past(node, x, node.squeeze(node.cut(past, 0, i, i + 1), 0))
            for i, x in enumerate((k, v))
        )
    y = join_heads(node, _masked(node, how, (q, k, v), mask, bias).attend())
    if node.output_count == 1:
        return [y]
    return [y, node.emit(Concat(0), node.unsqueeze(k, 0), node.unsqueeze(v, 0))]


@translates("com.microsoft.Attention")
@in_float32
def _attention(node: SourceNode) -> Sequence[Value]:
    x, weights, biases = node.input(0), node.input(1), node.optional_input(2)
    refuse_inputs(node, past_sequence_length=6)
    if biases and biases.shape is not None:
        check_same(biases.shape, (last_size(weights),), "bias")

    def project(start: int, end: int) -> Value:
        y = node.emit(MatMul(), x, node.cut(weights, 1, start, end))
        return node.emit(Add(), y, node.cut(biases, 0, start, end)) if biases else y

    return attend_to_self(node, project, *map(node.optional_input, (3, 4, 5)))


@translates("com.microsoft.MultiHeadAttention")
@in_float32
def _multi_head_attention(node: SourceNode) -> Sequence[Value]:
    """Keys and values that come with their heads first have had their biases added."""
    refuse_inputs(node, past_sequence_length=8, cache_indirection=9)
    how = node.options(_Scoring)
    if rank_of(node.input(0)) != 3 or not node.optional_input(2):
        raise NotSupportedError("packed queries, keys or values")
    biases, mask, bias, past_k, past_v = map(node.optional_input, range(3, 8))

    def by_head(position: int) -> Value:
        if rank_of(x := node.input(position)) == 4:
            return x
        if biases:
            start = position * last_size(node.input(0))
            x = node.emit(Add(), x, node.cut(biases, 0, start, start + last_size(x)))
        return split_heads(node, x, how.num_heads)

    k, v = with_past(node, by_head(1), past_k), with_past(node, by_head(2), past_v)
    heads = _masked(node, how, (by_head(0), k, v), mask, bias)
    return [join_heads(node, heads.attend()), k, v]
