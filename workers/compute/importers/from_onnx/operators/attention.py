"""The translator for ONNX's Attention, and the parts that every form of attention is made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce, wraps

import numpy as np
from onnx import TensorProto

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, Translator, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Tanh
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Narrow, Sqrt, Sub
from trilane.workers.compute.ops.arithmetic.logic import And, IsNaN, Less, LessOrEqual, Where
from trilane.workers.compute.ops.arithmetic.normalisation import Softmax
from trilane.workers.compute.ops.arithmetic.sequences import Range
from trilane.workers.compute.ops.layers.attention import FusedAttention
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.movement import Concat, Expand, Shape, Transpose
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.ops.structure.views import Reshape
from trilane.workers.compute.shapes import OperandError, Unknown, differ


def in_float32(translator: Translator) -> Translator:
    """Make a translator see float16 inputs as float32, and narrow its float32 results again.

    The results have the type of the first input that is of floats.
    """

    @wraps(translator)
    def widened(node: SourceNode) -> Value | Sequence[Value]:
        floats = [x.dtype for x in node.inputs if x and x.dtype.kind == "f"]
        narrows = floats[:1] == [np.float16]
        node.inputs = [
            node.cast(x, np.float32) if x and x.dtype == np.float16 else x for x in node.inputs
        ]
        results = translator(node)
        return [
            node.emit(Narrow("float16"), y) if narrows and y.dtype == np.float32 else y
            for y in ([results] if isinstance(results, Value) else results)
        ]

    return widened


def size(node: SourceNode, x: Value, axis: int) -> Value:
    """Emit the size of an axis, as a list of one number."""
    return node.emit(Shape(axis, axis + 1 or None), x)


def positions(node: SourceNode, x: Value, axis: int) -> Value:
    """Emit the numbers from 0 up to the size of an axis."""
    return node.emit(Range(), ints(0), node.reshape(size(node, x, axis)), ints(1))


def swap(node: SourceNode, x: Value) -> Value:
    """Swap the heads and the positions."""
    if x.node and x.node.op == Transpose((0, 2, 1, 3)) and (original := x.node.inputs[0]):
        return original
    return node.transpose(x, 0, 2, 1, 3)


def split_heads(node: SourceNode, x: Value, heads: int) -> Value:
    """Turn (batch, position, hidden) into (batch, head, position, feature)."""
    hidden = x.shape[-1] if x.shape else Unknown()
    if heads < 1 or x.rank not in (3, None) or differ(hidden // heads * heads, hidden):
        raise OperandError(f"cannot divide shape {x.shape} into {heads} heads")
    return swap(node, node.reshape(x, 0, 0, heads, -1))


def join_heads(node: SourceNode, x: Value) -> Value:
    return node.reshape(swap(node, x), 0, 0, -1)


def per_item(node: SourceNode, numbers: Value) -> Value:
    """Shape a number for each item of the batch so that it broadcasts with the scores."""
    return node.reshape(node.cast(numbers, np.int64), -1, 1, 1, 1)


@dataclass
class Heads:
    """The queries, keys and values of one attention, as (batch, head, position, feature)."""

    node: SourceNode
    q: Value
    k: Value
    v: Value
    scale: float | None = None
    """The factor of the scores. By default it is one over the root of a head's features."""
    softcap: float = 0
    sink: Value | None = None
    """For each head, the score of one more key, which has no value."""
    bias: Value | None = None
    nan_to_zero: bool = False

    def add_bias(self, term: Value | None) -> None:
        both = self.bias and term and self.node.emit(Add(), self.bias, term)
        self.bias = both or self.bias or term

    def penalty(self, visible: Value, amount: float = -math.inf) -> Value:
        """Emit a term for the scores, which is 0 for the keys that are visible."""
        return self.node.emit(Where(), visible, *(constant(n, self.q.dtype) for n in (0, amount)))

    def hide(self, *visible: Value) -> None:
        """Leave the queries only the keys for which all these conditions hold."""
        if visible:
            self.add_bias(self.penalty(reduce(lambda a, b: self.node.emit(And(), a, b), visible)))

    def before(self, ends: Value) -> Value:
        """Emit whether each key comes before its item's end."""
        return self.node.emit(Less(), positions(self.node, self.k, 2), per_item(self.node, ends))

    def window(self, first: Value, left: int, right: int) -> list[Value]:
        """Emit the conditions that a key is at most so far from a query. -1 means any distance.

        ``first`` is the position of the first query among the keys.
        """
        node, keys = self.node, positions(self.node, self.k, 2)
        rows = node.unsqueeze(positions(node, self.q, 2), 1)
        queries = node.emit(Add(), rows, per_item(node, first))
        pairs = (node.plus(queries, -left), keys), (keys, node.plus(queries, min(right, 2**62)))
        bounded = zip(pairs, (left, right), strict=True)
        return [node.emit(LessOrEqual(), *pair) for pair, most in bounded if most >= 0]

    def attend(self) -> Value:
        """Emit the result. The fused operator does all but capped scores and sinks."""
        node = self.node
        if self.softcap or self.sink:
            return node.emit(MatMul(), self.stages()[-1], self._repeated(self.v))
        q, scale = self._scaled()
        op = FusedAttention(scale, self.nan_to_zero, repeats=None, broadcasts=False)
        return swap(node, node.emit(op, *(swap(node, x) for x in (q, self.k, self.v)), self.bias))

    def stages(self) -> list[Value]:
        """Emit the scores: scaled, then capped, then with the bias, and then as weights."""
        node, (q, scale) = self.node, self._scaled()
        keys = node.transpose(self._repeated(self.k), 0, 1, 3, 2)
        capped = scores = node.times(node.emit(MatMul(), q, keys), scale)
        if self.softcap:
            ratios = node.emit(Tanh(), node.times(scores, 1 / self.softcap))
            capped = node.times(ratios, self.softcap)
        biased = node.emit(Add(), capped, self.bias) if self.bias else capped
        if self.sink:
            rows = node.emit(Concat(0), node.emit(Shape(end=3), biased), ints([1]))
            column = node.emit(Expand(), node.reshape(self.sink, -1, 1, 1), rows)
            weights = node.cut(node.emit(Softmax(), node.emit(Concat(3), column, biased)), 3, 1)
        else:
            weights = node.emit(Softmax(), biased)
        if self.nan_to_zero:
            weights = node.emit(Where(), node.emit(IsNaN(), weights), constant(0, q.dtype), weights)
        return [scores, capped, biased, weights]

    def _scaled(self) -> tuple[Value, float]:
        """Return the queries, and what is left of the scale if it is not known until the run."""
        if self.scale is not None:
            return self.q, self.scale
        if self.q.shape and isinstance(features := self.q.shape[-1], int):
            return self.q, max(features, 1) ** -0.5
        root = self.node.emit(Sqrt(), self.node.cast(size(self.node, self.q, 3), self.q.dtype))
        return self.node.emit(Div(), self.q, root), 1

    def _repeated(self, x: Value) -> Value:
        """Repeat each head of the keys or values for the heads of the queries that share it."""
        node, heads = self.node, size(self.node, self.q, 1)
        count = node.emit(Div(), heads, size(node, x, 1))
        grouped = node.emit(Concat(0), count, ints([1, 1]))
        sizes = node.emit(Concat(0), size(node, x, 0), heads, node.emit(Shape(2), x))
        repeated = node.emit(Expand(), node.unsqueeze(x, 2), grouped)
        return node.emit(Reshape(allowzero=1), repeated, sizes)


def with_past(node: SourceNode, new: Value, past: Value | None) -> Value:
    return node.emit(Concat(2), past, new) if past else new


@translates("Attention")
def _attention(node: SourceNode) -> Value | Sequence[Value]:
    """Unknown ranks and a softmax in another precision are left to the specification."""
    precision = node.attributes.pop("softmax_precision", TensorProto.FLOAT)
    if precision != TensorProto.FLOAT or node.input(0).rank is None:
        return node.expand()
    if node.input(0).dtype.kind != "f":
        raise OperandError(f"needs queries of floats, got {node.input(0).dtype}")
    return _fused_attention(node)


@in_float32
def _fused_attention(node: SourceNode) -> Sequence[Value]:
    take: Callable[..., int] = node.attributes.pop
    q, k, v = map(node.input, range(3))
    mask, past_k, past_v, lengths = map(node.optional_input, range(3, 7))
    if bool(past_k) != bool(past_v) or (past_k and lengths):
        raise OperandError("needs past keys and values together, and then no lengths")
    counts, is_flat = (take("q_num_heads", 0), *[take("kv_num_heads", 0)] * 2), rank_of(q) == 3
    if is_flat:
        q, k, v = (split_heads(node, x, n) for x, n in zip((q, k, v), counts, strict=True))
    k, v = with_past(node, k, past_k), with_past(node, v, past_v)
    heads = Heads(node, q, k, v, take("scale", None), max(take("softcap", 0), 0))
    if mask:
        term = heads.penalty(mask) if mask.dtype == bool else node.cast(mask, q.dtype)
        heads.add_bias(_padded(node, term, k) if node.opset > 23 else term)
    left, right = take("left_window_size", -1), take("right_window_size", -1)
    if min(left, right) < -1:
        raise OperandError("needs window sizes from -1 up")
    first = size(node, past_k, 2) if past_k else ints([0])
    first = node.emit(Sub(), lengths, size(node, q, 2)) if lengths else first
    visible = heads.window(first, left, 0 if take("is_causal", 0) else right)
    heads.hide(*visible, *[heads.before(x) for x in [lengths] if x])
    heads.nan_to_zero = bool(mask or lengths or left >= 0)
    if (stage := take("qk_matmul_output_mode", 0)) not in range(4):
        raise NotSupportedError(f"attribute qk_matmul_output_mode={stage}")
    y = join_heads(node, heads.attend()) if is_flat else heads.attend()
    return [y, k, v, heads.stages()[stage]] if node.output_count > 3 else [y, k, v]


def _padded(node: SourceNode, bias: Value, k: Value) -> Value:
    """Hide the keys that a short mask does not reach."""
    if bias.shape and k.shape and bias.shape[-1] == k.shape[2]:
        return bias
    missing = node.emit(Sub(), size(node, k, 2), size(node, bias, -1))
    amounts = node.emit(Concat(0), ints([0]), missing)
    return node.emit(Pad(), bias, amounts, constant(-math.inf, bias.dtype), ints([-1]))
