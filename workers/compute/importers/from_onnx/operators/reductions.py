"""Translators for the reductions that are made of others, or that compute integers as floats.

Integers are reduced in float64 and then truncated, as onnxruntime does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import (
    Abs,
    Add,
    Exp,
    Floor,
    Log,
    Max,
    Pow,
    Sub,
)
from trilane.workers.compute.ops.arithmetic.logic import Less, Where
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMax, ReduceSum, Reduction
from trilane.workers.compute.ops.base import limits_of
from trilane.workers.compute.shapes import OperandError


@translates("GlobalLpPool")
def _global_lp_pool(node: SourceNode) -> Value:
    x, power = node.input(0), node.attributes.pop("p", 2)
    if power == 0:
        raise OperandError("has no norm of order 0")
    wide, spatial = np.promote_types(x.dtype, np.float32), ints(range(2, rank_of(x)))
    powers = node.emit(Pow(), node.emit(Abs(), node.cast(x, wide)), constant(power, wide))
    sums = node.emit(ReduceSum(noop_with_empty_axes=1), powers, spatial)
    return node.cast(node.emit(Pow(), sums, constant(1 / power, wide)), x.dtype)


def _as_floats(node: SourceNode) -> Value:
    """Return the first input in a type that is fit to compute in."""
    x = node.input(0)
    return node.cast(x, np.float32 if x.dtype.kind == "f" and x.dtype.itemsize < 8 else np.float64)


def _axes(node: SourceNode) -> Value | None:
    return (
        ints(node.attributes.pop("axes")) if "axes" in node.attributes else node.optional_input(1)
    )


def _truncated(node: SourceNode, result: Value) -> Value:
    """Give a result the input's type. An integer saturates."""
    dtype = node.input(0).dtype
    if dtype.kind not in "iu":
        return node.cast(result, dtype)
    low, high = limits_of(dtype)
    within = node.cast(node.emit(Max(), result, constant(low, np.float64)), dtype)
    beyond = node.emit(Less(), constant(np.nextafter(high + 1.0, 0)), result)
    return node.emit(Where(), beyond, constant(high, dtype), within)


@translates("ReduceMean", "ReduceL2")
def _mean_or_length(node: SourceNode) -> Value | Sequence[Value]:
    if node.op_type == "ReduceMean":
        node.attributes["zero_if_empty"] = True
    if node.input(0).dtype.kind not in "iu":
        return same_name(node)
    axes = _axes(node)
    return _truncated(node, node.emit(node.operator(), _as_floats(node), axes))


@translates("ReduceLogSum")
def _log_sum(node: SourceNode) -> Value:
    axes = _axes(node)
    total = node.emit(node.operator(ReduceSum), _as_floats(node), axes)
    return _truncated(node, node.emit(Log(), total))


@translates("ReduceLogSumExp")
def _log_sum_exp(node: SourceNode) -> Value:
    """Take the largest element out first. The specification's function overflows without that."""
    x, axes, total = _as_floats(node), _axes(node), node.operator(ReduceSum)
    assert isinstance(total, Reduction)
    largest = node.emit(ReduceMax(1, total.noop_with_empty_axes), x, axes)
    finite = node.emit(Less(), node.emit(Abs(), largest), constant(np.inf, x.dtype))
    shift = node.emit(Where(), finite, largest, constant(0, x.dtype))
    terms = node.emit(Exp(), node.emit(Sub(), x, shift))
    if node.input(0).dtype.kind in "iu":
        terms = node.emit(Floor(), terms)
    logarithm = node.emit(Log(), node.emit(total, terms, axes))
    return _truncated(node, node.emit(Add(), logarithm, node.reshape_like(shift, logarithm)))
