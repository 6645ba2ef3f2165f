"""Translators for softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Div, Max, Mul, Sqrt, Sub
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    RMSNormalization,
)
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMean
from trilane.workers.compute.ops.base import FLOATS
from trilane.workers.compute.ops.structure.views import Flatten, Reshape
from trilane.workers.compute.shapes import (
    OperandError,
    check_same,
    differ,
    resolve_axis,
)


@translates("Softmax", "LogSoftmax")
def _softmax(node: SourceNode) -> Value | Sequence[Value]:
    if node.opset >= 13:
        return same_name(node)
    # Before opset 13, it normalised over all the axes from ``axis`` on.
    x, axis = node.input(0), node.attributes.pop("axis", 1)
    if axis == -1 or (x.rank is not None and resolve_axis(axis, x.rank) == x.rank - 1):
        return node.emit(node.operator(), x)
    return node.reshape_like(node.emit(node.operator(), node.emit(Flatten(axis), x)), x)


@translates("BatchNormalization")
def _batch_normalization(node: SourceNode) -> Value:
    node.attributes.pop("momentum", None)  # Only for training.
    if node.attributes.pop("training_mode", 0) or node.output_count > 1:
        raise NotSupportedError("training mode")
    if not node.attributes.pop("spatial", 1):
        raise NotSupportedError("spatial=0")
    x, rank = node.input(0), rank_of(node.input(0))
    channels = x.meta.shape[1] if rank > 1 else 1
    for shape in (node.input(position).shape for position in range(1, 5)):
        if shape is not None and (len(shape) != 1 or differ(shape[0], channels)):
            raise OperandError(f"needs parameters of shape ({channels},), got {shape}")
    if x.dtype not in FLOATS:
        raise NotSupportedError(f"type {x.dtype}")
    wide, per_channel = np.promote_types(x.dtype, np.float32), constant([-1] + [1] * (rank - 2))
    scale, bias, mean, variance = (
        node.emit(Reshape(), node.emit(Cast(str(wide)), node.input(position)), per_channel)
        for position in range(1, 5)
    )
    variance = node.emit(Add(), variance, constant(node.attributes.pop("epsilon", 1e-5), wide))
    scale = node.emit(Div(), scale, node.emit(Sqrt(), variance))
    bias = node.emit(Sub(), bias, node.emit(Mul(), mean, scale))
    scaled = node.emit(Mul(), node.emit(Cast(str(wide)), x), scale)
    return node.emit(Cast(str(x.dtype)), node.emit(Add(), scaled, bias))


@translates("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_normalization(node: SourceNode) -> Sequence[Value]:
    centres = node.op_type == "LayerNormalization"
    if len(node.inputs) > 2 + centres:
        raise OperandError(f"cannot take {len(node.inputs)} inputs")
    if node.output_count == 1:  # No type for the statistics is more exact than the core's.
        node.attributes.pop("stash_type", None)
    op, x = node.operator(LayerNormalization if centres else RMSNormalization), node.input(0)
    assert isinstance(op, LayerNormalization)
    result = node.emit(op, x, *(y and node.cast(y, x.dtype) for y in node.inputs[1:]))
    if node.op_type == "SimplifiedLayerNormalization":
        result = node.cast(result, node.input(1).dtype)
    return [result, *statistics(node, op, x)[not centres :]] if node.output_count > 1 else [result]


def statistics(node: SourceNode, op: LayerNormalization, x: Value) -> list[Value]:
    """Emit the mean that a normalisation subtracts, and the factor by which it then multiplies."""
    axes = constant(range(resolve_axis(op.axis, rank_of(x)), rank_of(x)), np.int64)
    x = node.emit(Cast("float32"), x)
    mean = node.emit(ReduceMean(), x, axes)
    centred = node.emit(Sub(), x, mean) if op.centres else x
    variance = node.emit(ReduceMean(), node.emit(Mul(), centred, centred), axes)
    deviation = node.emit(Sqrt(), node.emit(Add(), variance, constant(op.epsilon, np.float32)))
    return [mean, node.emit(Div(), constant(1, np.float32), deviation)]


@translates("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: SourceNode) -> Value:
    """Treat each group of channels as one row of a layer normalisation."""
    node.accept("stash_type", 1)
    x, rank = node.input(0), rank_of(node.input(0))
    channels = x.meta.shape[resolve_axis(1, rank)]
    groups = node.attributes.pop("num_groups", None)
    if groups is not None and (groups < 1 or differ(channels // groups * groups, channels)):
        raise OperandError(f"cannot divide {channels} channels into {groups} groups")
    rows = node.reshape(x, 0, groups or 0, -1)
    op = LayerNormalization(epsilon=node.attributes.pop("epsilon", 1e-5))
    result = node.emit(op, rows, constant([1], x.dtype))
    by_group = groups is not None and node.opset < 21
    if not by_group:
        result = node.reshape_like(result, x)
    for position, combine in ((1, Mul()), (2, Add())):
        parameter = node.input(position)
        if parameter.shape is not None:
            check_same(parameter.shape, (groups if by_group else channels,), "scale and a bias")
        spread = [1] * (1 if by_group else rank - 2)
        result = node.emit(combine, result, node.reshape(parameter, -1, *spread))
    return node.reshape_like(result, x) if by_group else result


@translates("MeanVarianceNormalization")
def _mean_variance_normalization(node: SourceNode) -> Value:
    """The specification's function loses a variance that is small, or is small beside the mean.

    Equal values give 0, as the specification says, though onnxruntime gives NaN.
    """
    x, axes = node.input(0), constant(node.attributes.pop("axes", (0, 2, 3)), np.int64)
    centred = node.emit(Sub(), x, node.emit(ReduceMean(), x, axes))
    variance = node.emit(ReduceMean(), node.emit(Mul(), centred, centred), axes)
    wide = np.float64 if x.dtype == np.float64 else np.float32
    least = constant(np.finfo(wide).tiny, wide)
    return node.emit(Div(), centred, node.emit(Max(), node.emit(Sqrt(), variance), least))
