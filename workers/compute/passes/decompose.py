"""Decomposes composite operators into simpler ones, which other passes can move and fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic import quantisation as quantised
from trilane.workers.compute.ops.arithmetic.activations import Clamp, Clip
from trilane.workers.compute.ops.arithmetic.elementwise import (
    Abs,
    Add,
    Div,
    Max,
    Min,
    Mul,
    Neg,
    Pow,
    Round,
    Sqrt,
    Sub,
)
from trilane.workers.compute.ops.arithmetic.logic import Equal, Where
from trilane.workers.compute.ops.arithmetic.normalisation import LRN, LpNormalization
from trilane.workers.compute.ops.arithmetic.reductions import (
    ReduceL2,
    ReduceMax,
    ReduceMin,
    ReduceSum,
)
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Split
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.shapes import is_static

_WIDEST_LRN = 15


def decompose_composite(site: Site) -> Value | Sequence[Value] | None:
    rule = _RULES.get(type(site.op))
    return rule(site, site.op) if rule and site.operand(0).shape is not None else None


def _number(value: float) -> Value:
    return constant(value, np.float32)


def _parameters(site: Site, op: quantised.Affine) -> list[Value | None] | None:
    """Return the scale and the zero point shaped to broadcast, if their form allows that."""
    rank, given = site.operand(0).meta.rank, site.node.inputs[1:]
    if op.block_size or any(x.shape is None or not is_static(x.shape) for x in given if x):
        return None
    if site.operand(1).dtype != np.float32:
        return None
    spread = [-1, *[1] * (rank - op.axis % max(rank, 1) - 1)]
    return [x and site.reshape(x, *([] if x.shape in ((), (1,)) else spread)) for x in given]


def _quantise(site: Site, op: quantised.QuantizeLinear) -> Value | None:
    scale, zero = _parameters(site, op) or (None, None)
    if not scale or not zero or (x := site.operand(0)).dtype != np.float32:
        return None
    return site.unbroadcast(site.quantise(site.emit(Div(), x, scale), zero), x)


def _dequantise(site: Site, op: quantised.DequantizeLinear) -> Value | None:
    scale, zero = _parameters(site, op) or (None, None)
    if not scale:
        return None
    steps = site.cast(site.operand(0), np.float32)
    if zero and (zero.array is None or zero.array.any()):
        steps = site.emit(Sub(), steps, site.cast(zero, np.float32))
    return site.unbroadcast(site.emit(Mul(), steps, scale), site.operand(0))


def _range(site: Site, axes: Value | None) -> tuple[Value, Value]:
    """Return the least and the largest element over these axes, widened to include 0."""
    x = site.operand(0)
    keep: Literal[0, 1] = 1 if axes else 0
    low = site.emit(Min(), site.emit(ReduceMin(keepdims=keep), x, axes), _number(0))
    return low, site.emit(Max(), site.emit(ReduceMax(keepdims=keep), x, axes), _number(0))


def _divisor(site: Site, x: Value, otherwise: Value | None = None) -> Value:
    """Return 1 where ``x`` is 0, and elsewhere ``otherwise``, which is by default ``x``."""
    return site.emit(Where(), site.emit(Equal(), x, _number(0)), _number(1), otherwise or x)


def _quantise_dynamically(site: Site, _: Operator) -> list[Value]:
    low, high = _range(site, None)
    scale = _divisor(site, site.emit(Div(), site.emit(Sub(), high, low), _number(255)))
    zero = site.quantise(site.emit(Div(), site.emit(Neg(), low), scale), constant(0, np.uint8))
    return [site.quantise(site.emit(Div(), site.operand(0), scale), zero), scale, zero]


def _round_to_bytes(site: Site, op: quantised.RoundToBytes) -> Value:
    x = site.operand(0)
    low, high = _range(site, ints(range(op.axis % x.meta.rank, x.meta.rank)))
    if op.symmetric:
        span = site.emit(Max(), high, site.emit(Neg(), low))
    else:
        span = site.emit(Sub(), high, low)
    scale = _divisor(site, site.emit(Div(), span, _number(127 if op.symmetric else 255)))
    steps = site.emit(Round(), site.emit(Div(), x, scale))
    if not op.symmetric:
        first = site.emit(Round(), site.emit(Div(), low, scale))
        steps = site.emit(Min(), site.emit(Max(), steps, first), site.plus(first, 255))
    return site.emit(Mul(), steps, scale)


def _length(site: Site, op: ReduceL2) -> Value:
    x, total = site.operand(0), ReduceSum(op.keepdims, op.noop_with_empty_axes)
    return site.emit(Sqrt(), site.emit(total, site.emit(Mul(), x, x), site.node.inputs[1]))


def _to_unit_length(site: Site, op: LpNormalization) -> Value | None:
    if (x := site.operand(0)).dtype != np.float32:
        return None
    terms = site.emit(Abs(), x) if op.p == 1 else site.emit(Mul(), x, x)
    norm = site.emit(ReduceSum(), terms, ints([op.axis]))
    norm = norm if op.p == 1 else site.emit(Sqrt(), norm)
    return site.emit(Div(), x, _divisor(site, norm, site.emit(Clamp(op.least_norm, np.inf), norm)))


def _normalise_locally(site: Site, op: LRN) -> Value | None:
    x = site.operand(0)
    if op.size > _WIDEST_LRN or not isinstance(channels := x.meta.shape[-1], int):
        return None
    padded = site.emit(Pad(), x, ints([(op.size - 1) // 2, op.size // 2]), None, ints([-1]))
    neighbours = (site.cut(padded, -1, first, first + channels) for first in range(op.size))
    squares = [site.emit(Mul(), y, y) for y in neighbours]
    total = reduce(lambda a, b: site.emit(Add(), a, b), squares)
    base = site.plus(site.times(total, op.alpha / op.size), op.bias)
    return site.emit(Div(), x, site.emit(Pow(), base, constant(op.beta, x.dtype)))


def _split(site: Site, op: Split) -> list[Value] | None:
    """Turn a split into slices, each of which can follow a transpose or be left out by itself."""
    sizes = tuple(part.shape[op.axis] for part in site.node.outputs if part.shape)
    whole = site.operand(0).meta.shape[op.axis]
    if not sizes or not is_static(sizes) or not isinstance(whole, int):
        return None
    return [site.cut(site.operand(0), op.axis, *ends) for ends in pairwise([0, *accumulate(sizes)])]


def _pick(site: Site, op: Gather) -> Value | None:
    """Turn a gather of one constant index into a slice, which can follow a transpose."""
    x, index = site.operand(0), site.operand(1).array
    size = x.meta.shape[op.axis]
    if index is None or index.ndim or x.data is not None:
        return None
    if not isinstance(size, int) or not -size <= index < size:
        return None
    return site.squeeze(site.cut(x, op.axis, int(index) % size, int(index) % size + 1), op.axis)


def _clip(site: Site, _: Clip) -> Value | None:
    x, low, high = site.node.inputs
    if not x or not low or not high or low.rank != 0 or high.rank != 0:
        return None
    return site.emit(Min(), site.emit(Max(), x, low), high)


_RULES: dict[type[Operator], Callable[[Site, Any], Value | Sequence[Value] | None]] = {
    quantised.QuantizeLinear: _quantise,
    quantised.DequantizeLinear: _dequantise,
    quantised.DynamicQuantizeLinear: _quantise_dynamically,
    quantised.RoundToBytes: _round_to_bytes,
    ReduceL2: _length,
    LpNormalization: _to_unit_length,
    LRN: _normalise_locally,
    Split: _split,
    Gather: _pick,
    Clip: _clip,
}
