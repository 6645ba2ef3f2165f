"""Translators for arithmetic, logic, activations, reductions and changes of type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.ops.arithmetic import logic, sampling
from trilane.workers.compute.ops.arithmetic.activations import Clamp
from trilane.workers.compute.ops.arithmetic.bits import BitShift, BitwiseXor
from trilane.workers.compute.ops.arithmetic.elementwise import CopySign, Mod, Sign
from trilane.workers.compute.ops.arithmetic.functions import Atan
from trilane.workers.compute.ops.arithmetic.sequences import CumSum, Range
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.shapes import resolve_axis

_RENAMED = {
    "RELU_N1_TO_1": "relu1",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
}
_PLAIN: dict[str, Operator] = {
    "BITWISE_XOR": BitwiseXor(),
    "LOGICAL_AND": logic.And(),
    "LOGICAL_NOT": logic.Not(),
    "LOGICAL_OR": logic.Or(),
    "RANGE": Range(),
    "RELU_0_TO_1": Clamp(0, 1),
    "SIGN": Sign(),
}
"""The operators that are one of the core's, applied to the real values of all their inputs."""
_RELATIONS: dict[str, Any] = {
    "LESS": "<",
    "LESS_EQUAL": "<=",
    "EQUAL": "==",
    "NOT_EQUAL": "!=",
    "GREATER_EQUAL": ">=",
    "GREATER": ">",
}


def same_name(node: SourceNode, *operands: object, **options: object) -> Tensor:
    """Call the graph's method that has the operator's name, with the result's quant."""
    name = _RENAMED.get(node.operator.name, node.operator.name.removesuffix("_2D"))
    return node.apply(name, *operands, quant=node.quant, **options)


@translates("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "ROUND", "SIN", "SQRT")
@translates("L2_NORMALIZATION")
@translates("ELU", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX", "RELU", "RELU6", "RELU_N1_TO_1", "TANH")
def _unary(node: SourceNode) -> Tensor:
    return same_name(node, node[0])


@translates(*_PLAIN)
def _plain(node: SourceNode) -> Tensor:
    operands = map(node.real, range(len(node.inputs)))
    return node.finish(node.emit(_PLAIN[node.operator.name], *operands))


@translates("ADD_N")
def _add_n(node: SourceNode) -> Tensor:
    return node.finish(sum(map(node.real, range(1, len(node.inputs))), node.real(0)))


@translates("RIGHT_SHIFT")
def _right_shift(node: SourceNode) -> Tensor:
    graph, most = node.graph, 8 * node[0].dtype.itemsize - 1
    return node.emit(BitShift("RIGHT"), node[0], graph.minimum(graph.maximum(node[1], 0), most))


def angle(node: SourceNode, y: Tensor, x: Tensor) -> Tensor:
    """Compute atan2(y, x), with C's answers for zeros of either sign and for infinities."""
    graph = node.graph
    rise, run = graph.abs(y), graph.abs(x)
    slope = graph.where(graph.compare(rise, "==", run), node.emit(Sign(), rise), rise / run)
    acute, side = node.emit(Atan(), slope), node.emit(CopySign(), np.ones((), x.dtype), x)
    return node.emit(
        CopySign(), graph.where(graph.compare(side, "<", 0), math.pi - acute, acute), y
    )


@translates("ATAN2")
def _atan2(node: SourceNode) -> Tensor:
    return angle(node, node[0], node[1])


@translates("CUMSUM")
def _cumsum(node: SourceNode) -> Tensor:
    exclusive, reverse = (node.option(name, False) for name in ("Exclusive", "Reverse"))
    op = CumSum(1 if exclusive else 0, 1 if reverse else 0)
    return node.finish(node.emit(op, node.real(0), node[1]))


@translates("BUCKETIZE")
def _bucketize(node: SourceNode) -> Tensor:
    """Count the boundaries that each element is not below."""
    graph, boundaries = node.graph, np.array(node.option("Boundaries"), np.float32)
    x = graph.expand_dims(node[0] if node[0].dtype.kind == "f" else graph.cast(node[0], "f4"), [-1])
    below = graph.cast(graph.compare(x, "<", graph.cast(boundaries, x.dtype)), np.int32)
    return len(boundaries) - graph.sum(below, [-1])


@translates("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _noise(node: SourceNode) -> Tensor:
    """The seeds stay unread. So a node that has one is refused, since its numbers would differ."""
    uniform = node.operator.name == "RANDOM_UNIFORM"
    return node.emit(sampling.RandomUniform() if uniform else sampling.RandomNormal(), node[0])


@translates("MULTINOMIAL")
def _multinomial(node: SourceNode) -> Tensor:
    classes = node.emit(sampling.Multinomial(), node[0], node[1])
    return node.graph.cast(classes, node.dtype, saturate=False)


@translates("ADD", "SUB", "MUL", "DIV")
def _arithmetic(node: SourceNode) -> Tensor:
    node.ignore("PotScaleInt16")
    return same_name(node, node[0], node[1], activation=node.clamp)


@translates("MAXIMUM", "MINIMUM")
def _extremum(node: SourceNode) -> Tensor:
    return same_name(node, node.like_output(0), node.like_output(1))


@translates("POW", "PRELU")
def _binary(node: SourceNode) -> Tensor:
    return same_name(node, node[0], node[1])


@translates("NEG")
def _neg(node: SourceNode) -> Tensor:
    """This and the floored divisions take the stored integers, whatever their quant."""
    return node.graph.neg(node.tensor(node.value(node[0])))


@translates("FLOOR_MOD")
def _floor_mod(node: SourceNode) -> Tensor:
    return node.emit(Mod(), node[0], node[1])


@translates("FLOOR_DIV")
def _floor_div(node: SourceNode) -> Tensor:
    """Integer division rounds towards zero, which is one too high where the remainders differ."""
    a, b = (node.tensor(node.value(node[position])) for position in (0, 1))
    if a.dtype.kind == "f":
        return node.graph.floor(a / b)
    quotient = a / b
    is_above = node.graph.compare(a - quotient * b, "!=", node.emit(Mod(), a, b))
    return quotient - node.graph.cast(is_above, a.dtype)


@translates("SQUARE", "SQUARED_DIFFERENCE", "RSQRT")
def _powers(node: SourceNode) -> Tensor:
    name = node.operator.name
    x = node.real(0) - node.real(1) if name == "SQUARED_DIFFERENCE" else node.real(0)
    return node.finish(1 / node.graph.sqrt(x) if name == "RSQRT" else x * x)


@translates(*_RELATIONS)
def _compare(node: SourceNode) -> Tensor:
    return node.graph.compare(node[0], _RELATIONS[node.operator.name], node[1])


@translates("SELECT", "SELECT_V2")
def _select(node: SourceNode) -> Tensor:
    condition = node[0]
    if node.operator.name == "SELECT" and node.rank(0) == 1:  # A 1-d condition picks whole rows.
        condition = node.graph.expand_dims(condition, list(range(1, node.rank(1))))
    return node.graph.where(condition, node.like_output(1), node.like_output(2))


@translates("LEAKY_RELU")
def _leaky_relu(node: SourceNode) -> Tensor:
    return same_name(node, node[0], node.option("Alpha"))


@translates("GELU")
def _gelu(node: SourceNode) -> Tensor:
    return same_name(node, node[0], approximate=node.option("Approximate", False))


@translates("SOFTMAX")
def _softmax(node: SourceNode) -> Tensor:
    """Compute in floats and then quantise, since the result may have more bits than the input."""
    return node.finish(node.graph.softmax(node.real(0), beta=node.option("Beta")))


@translates("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: SourceNode) -> Tensor:
    options = {name.lower(): node.option(name) for name in ("Radius", "Bias", "Alpha", "Beta")}
    return same_name(node, node[0], **options)


def _axes(node: SourceNode) -> Tensor | list[int]:
    """Return the axes to reduce. Those that the file lists may repeat."""
    if node.value(node[1]).array is None:
        return node.graph.reshape(node[1], [-1])
    if not (rank := node.rank(0)):
        return []
    return sorted({resolve_axis(axis, rank) for axis in node.numbers(1)})


@translates("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def _reduce(node: SourceNode) -> Tensor:
    graph, x, axes, keep = node.graph, node[0], _axes(node), node.option("KeepDims", False)
    if node.operator.name != "MEAN" or x.quant or x.dtype.kind == "f":
        return same_name(node, x, axes, keep_axes=keep)
    ones = graph.broadcast_to(np.int64(1), graph.shape(x))
    total, count = (graph.sum(terms, axes, keep_axes=keep) for terms in (node.wide(x), ones))
    return graph.cast(total / graph.maximum(count, 1), x.dtype, saturate=False)


@translates("REDUCE_ANY", "REDUCE_ALL")
def _reduce_truths(node: SourceNode) -> Tensor:
    graph = node.graph
    reduce = graph.max if node.operator.name == "REDUCE_ANY" else graph.min
    x, keep_axes = graph.cast(node[0], np.uint8), node.option("KeepDims", False)
    return graph.cast(reduce(x, _axes(node), keep_axes=keep_axes), bool)


@translates("ARG_MAX", "ARG_MIN")
def _arg_extremum(node: SourceNode) -> Tensor:
    node.ignore("OutputType")
    x = node.graph.cast(node[0], np.uint8) if node[0].dtype.kind == "b" else node[0]
    places = node.apply(node.operator.name, x, node.number(1))
    return node.graph.cast(places, node.dtype, saturate=False)


@translates("CAST")
def _cast(node: SourceNode) -> Tensor:
    node.ignore("InDataType", "OutDataType")
    return node.graph.cast(node[0], node.dtype, saturate=False)


@translates("QUANTIZE")
def _quantize(node: SourceNode) -> Tensor:
    if node.quant is None:
        raise NotSupportedError("a result without one scale of up to 16 bits")
    return node.graph.quantize(node[0], node.dtype, node.quant)


@translates("DEQUANTIZE")
def _dequantize(node: SourceNode) -> Tensor:
    return node.graph.dequantize(node[0])


@translates("DENSIFY")
def _densify(node: SourceNode) -> Tensor:
    """A sparse constant is made dense when it is read."""
    return node[0]


@translates("FAKE_QUANT")
def _fake_quant(node: SourceNode) -> Tensor:
    low, high, bits, narrow = map(node.option, ("Min", "Max", "NumBits", "NarrowRange"))
    return node.graph.fake_quant(node[0], low, high, bits=bits, narrow=narrow)


@translates("LSH_PROJECTION")
def _lsh_projection(node: SourceNode) -> Tensor:
    """In TFLite, unlike early NNAPI, a sparse result offsets each hash into a range of its own."""
    if (kind := node.option("Type")) not in (1, 2):
        raise NotSupportedError(f"projection type {kind}")
    result = node.graph.lsh_projection(node[1], node[0], node.optional(2), sparse=kind == 1)
    hashes, bits = node[0].shape or ()
    if kind == 2:
        return result
    if hashes is None or bits is None:
        raise NotSupportedError("seeds of a dynamic shape")
    return result + (np.arange(hashes) << bits).astype(np.int32)
