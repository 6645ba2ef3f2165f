"""Translators for arithmetic, activations, products, convolutions and pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.ops.arithmetic.elementwise import Mod
from trilane.workers.compute.shapes import resolve_axis

_RENAMED = {
    "RELU_N1_TO_1": "relu1",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
}
_RELATIONS: dict[str, Any] = {
    "LESS": "<",
    "LESS_EQUAL": "<=",
    "EQUAL": "==",
    "NOT_EQUAL": "!=",
    "GREATER_EQUAL": ">=",
    "GREATER": ">",
}


def _same_name(node: SourceNode, *operands: object, **options: object) -> Tensor:
    """Call the graph's method that has the operator's name, with the result's quant."""
    name = _RENAMED.get(node.operator.name, node.operator.name.removesuffix("_2D"))
    return node.apply(name, *operands, quant=node.quant, **options)


@translates("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "NEG", "ROUND", "SIN", "SQRT")
@translates("L2_NORMALIZATION")
@translates("ELU", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX", "RELU", "RELU6", "RELU_N1_TO_1", "TANH")
def _unary(node: SourceNode) -> Tensor:
    return _same_name(node, node[0])


@translates("ADD", "SUB", "MUL", "DIV")
def _arithmetic(node: SourceNode) -> Tensor:
    node.ignore("PotScaleInt16")
    return _same_name(node, node[0], node[1], activation=node.activation)


@translates("MAXIMUM", "MINIMUM", "POW", "PRELU")
def _binary(node: SourceNode) -> Tensor:
    return _same_name(node, node[0], node[1])


@translates("FLOOR_DIV")
def _floor_div(node: SourceNode) -> Tensor:
    """Integer division rounds towards zero, so the remainder is taken off first."""
    a, b = node[0], node[1]
    if a.quant or b.quant:
        raise NotSupportedError("quantised operands")
    if a.dtype.kind == "f":
        return node.graph.floor(a / b)
    (remainder,) = node.emit(Mod(), node.stored(0), node.stored(1))
    return (a - remainder) / b


@translates("SQUARE", "SQUARED_DIFFERENCE", "RSQRT")
def _powers(node: SourceNode) -> Tensor:
    graph, name = node.graph, node.operator.name
    x, *others = (
        graph.dequantize(x) if x.quant else x for x in filter(None, node.inputs or [node[0]])
    )
    if name == "SQUARED_DIFFERENCE":
        x -= others[0] if others else node[1]
    real = 1 / graph.sqrt(x) if name == "RSQRT" else x * x
    return graph.quantize(real, node.dtype, node.quant) if node.quant else real


@translates(*_RELATIONS)
def _compare(node: SourceNode) -> Tensor:
    return node.graph.compare(node[0], _RELATIONS[node.operator.name], node[1])


@translates("SELECT", "SELECT_V2")
def _select(node: SourceNode) -> Tensor:
    condition = node[0]
    if node.operator.name == "SELECT" and node.rank(0) == 1:  # A 1-d condition picks whole rows.
        condition = node.graph.expand_dims(condition, list(range(1, node.rank(1))))
    return node.graph.where(condition, node[1], node[2], quant=node.quant)


@translates("LEAKY_RELU")
def _leaky_relu(node: SourceNode) -> Tensor:
    return _same_name(node, node[0], node.option("Alpha"))


@translates("GELU")
def _gelu(node: SourceNode) -> Tensor:
    return _same_name(node, node[0], approximate=node.option("Approximate", False))


@translates("SOFTMAX")
def _softmax(node: SourceNode) -> Tensor:
    """Compute in floats and then quantise, since the result may have more bits than the input."""
    x = node.graph.dequantize(node[0]) if node[0].quant else node[0]
    result = node.graph.softmax(x, beta=node.option("Beta"))
    return node.graph.quantize(result, node.dtype, node.quant) if node.quant else result


@translates("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: SourceNode) -> Tensor:
    options = {name.lower(): node.option(name) for name in ("Radius", "Bias", "Alpha", "Beta")}
    return _same_name(node, node[0], **options)


@translates("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def _reduce(node: SourceNode) -> Tensor:
    axes = sorted({resolve_axis(axis, node.rank(0)) for axis in node.numbers(1)})
    return _same_name(node, node[0], axes, keep_axes=node.option("KeepDims", False))


@translates("ARG_MAX", "ARG_MIN")
def _arg_extremum(node: SourceNode) -> Tensor:
    node.ignore("OutputType")
    places = node.apply(node.operator.name, node[0], node.number(1))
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


@translates("FAKE_QUANT")
def _fake_quant(node: SourceNode) -> Tensor:
    low, high, bits, narrow = map(node.option, ("Min", "Max", "NumBits", "NarrowRange"))
    return node.graph.fake_quant(node[0], low, high, bits=bits, narrow=narrow)


@translates("FULLY_CONNECTED")
def _fully_connected(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType")
    x, keep_axes = node[0], node.option("KeepNumDims", False)
    symmetric = not node.option("AsymmetricQuantizeInputs", False)
    if _is_hybrid(node):
        if not keep_axes:
            x = node.graph.reshape(x, [-1, *(size or 0 for size in (node[1].shape or ())[1:])])
        x = node.graph.dynamic_fake_quant(x, axis=-1, symmetric=symmetric)
    operands = x, node[1], node.optional(2)
    return _same_name(node, *operands, keep_axes=keep_axes, activation=node.activation)


def _is_hybrid(node: SourceNode) -> bool:
    """Whether a float input meets integer weights.

    LiteRT then quantises the input on the fly, which shows in the results.
    """
    return node[0].dtype == np.float32 and node[1].dtype.kind != "f"


@translates("BATCH_MATMUL")
def _batch_matmul(node: SourceNode) -> Tensor:
    def operand(position: int, flipped: bool) -> Tensor:
        *outer, rows, columns = range(max(node.rank(position), 2))
        x = node[position]
        return node.graph.transpose(x, (*outer, columns, rows)) if flipped else x

    node.ignore("AsymmetricQuantizeInputs")
    a, b = operand(0, node.option("AdjX", False)), operand(1, node.option("AdjY", False))
    return node.graph.matmul(a, b, quant=node.quant)


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType", "DepthMultiplier")  # As in LiteRT, the shapes decide.
    options = {}
    channels, depth = ((node[position].shape or (None,))[-1] for position in (0, 1))
    if channels is None or depth is None:
        raise NotSupportedError("a dynamic number of channels")
    if node.operator.name == "CONV_2D" and channels > depth > 0:
        options["groups"] = channels // depth
    x, symmetric = node[0], node.operator.name == "CONV_2D" and node[1].quant is not None
    return _same_name(
        node,
        node.graph.dynamic_fake_quant(x, symmetric=symmetric) if _is_hybrid(node) else x,
        node[1],
        node.optional(2),
        stride=node.pair("Stride{}"),
        dilation=node.pair("Dilation{}Factor"),
        padding=node.padding,
        activation=node.activation,
        **options,
    )


@translates("TRANSPOSE_CONV")
def _transpose_conv(node: SourceNode) -> Tensor:
    node.ignore("QuantizedBiasType")
    listed = node.stored(0).data  # Some sizes, such as the batch, may be unknown.
    size = [] if listed is None else listed.reshape(-1).tolist()[1:3]
    if list(map(type, size)) != [int, int]:
        raise NotSupportedError("a height or width computed by the model")
    return _same_name(
        node,
        node[2],
        node[1],
        node.optional(3),
        stride=node.pair("Stride{}"),
        padding=node.padding,
        size=size,
        activation=node.activation,
    )


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(node: SourceNode) -> Tensor:
    size, stride = node.pair("Filter{}", "Height", "Width"), node.pair("Stride{}")
    return _same_name(
        node, node[0], size, stride=stride, padding=node.padding, activation=node.activation
    )


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: SourceNode) -> Tensor:
    corners, centres = node.option("AlignCorners", False), node.option("HalfPixelCenters", False)
    name = node.operator.name.removesuffix("_NEIGHBOR")
    return node.apply(name, node[0], node[1], align_corners=corners, half_pixel=centres)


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
