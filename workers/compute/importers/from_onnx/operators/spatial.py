"""Translators for convolutions, pools and other operators on images.

ONNX keeps channels first and the core keeps them last, so each is wrapped in transposes. The layout
pass cancels most of those.
"""

from __future__ import annotations

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Abs, Pow
from trilane.workers.compute.ops.arithmetic.ranking import SuppressOverlaps
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMax, ReduceMean
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.ops.layers.pool import MaxPool, SumPool
from trilane.workers.compute.ops.layers.resize import Resize
from trilane.workers.compute.ops.layers.unpool import ArgMaxPool
from trilane.workers.compute.ops.structure.movement import Slice
from trilane.workers.compute.shapes import (
    OperandError,
)


def channels_last(
    node: SourceNode, op: Operator, rank: int, x: Value, *others: Value | None
) -> Value:
    """Apply a channels-last operator to a channels-first tensor, between two transposes."""
    result = node.emit(op, node.transpose(x, 0, *range(2, rank), 1), *others)
    return node.transpose(result, 0, rank - 1, *range(1, rank - 1))


def window_rank(node: SourceNode, *operands: Value) -> int:
    """Find the rank of a window operator's input, from its kernel or else from its operands."""
    kernel = node.attributes.get("kernel_shape")
    return len(kernel) + 2 if kernel else rank_of(*operands)


def _window(node: SourceNode, kind: type[Operator] | None = None) -> Operator:
    """Make a convolution or a pool, which behaves as onnxruntime's does."""
    node.attributes["as_onnxruntime"] = True
    return node.operator(kind)


def convolve(
    node: SourceNode, kind: type[Convolution], x: Value, weights: Value, *others: Value | None
) -> Value:
    rank = window_rank(node, x, weights)
    weights = node.transpose(weights, *range(2, rank), 1, 0)
    return channels_last(node, _window(node, kind), rank, x, weights, *others)


@translates("ConvTranspose")
def _conv_transpose(node: SourceNode) -> Value:
    x, weights = node.input(0), node.input(1)
    rank = window_rank(node, x, weights)
    if len(node.attributes.get("output_shape", ())) == rank > 2:
        del node.attributes["output_shape"][:2]  # Exporters may list the batch and channels too.
    weights = node.transpose(weights, *range(2, rank), 0, 1)
    return channels_last(node, _window(node), rank, x, weights, node.optional_input(2))


def _pooled(node: SourceNode, x: Value, kind: type[Operator] | None = None) -> Value:
    if node.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        node.attributes.pop("pads", None)
    rank = window_rank(node, x)
    return channels_last(node, _window(node, kind), rank, x)


@translates("AveragePool")
def _average_pool(node: SourceNode) -> Value:
    return _pooled(node, node.input(0))


@translates("MaxPool")
def _max_pool(node: SourceNode) -> list[Value]:
    order, attributes = node.attributes.pop("storage_order", 0), dict(node.attributes)
    results = [_pooled(node, node.input(0), MaxPool)]
    if node.output_count > 1:
        node.attributes = attributes | {"storage_order": order}
        results.append(_pooled(node, node.input(0), ArgMaxPool))
    return results


@translates("MaxUnpool")
def _max_unpool(node: SourceNode) -> Value:
    """The specification and onnxruntime read the indices differently if the result is enlarged."""
    y, wanted = node.emit(node.operator(), node.input(0), node.input(1)), node.optional_input(2)
    if wanted and (wanted.data is None or tuple(wanted.data.flat) != y.shape):
        raise NotSupportedError("an output_shape that may differ from what its attributes give")
    return y


@translates("LRN")
def _local_response(node: SourceNode) -> Value:
    return channels_last(node, node.operator(), rank_of(node.input(0)), node.input(0))


@translates("LpPool")
def _lp_pool(node: SourceNode) -> Value:
    x, power = node.input(0), node.attributes.pop("p", 2)
    if power < 1:
        raise OperandError(f"has no norm of order {power}")
    wide = np.promote_types(x.dtype, np.float32)
    powers = node.emit(Pow(), node.emit(Abs(), node.cast(x, wide)), constant(power, wide))
    sums = _pooled(node, powers, SumPool)
    return node.cast(node.emit(Pow(), sums, constant(1 / power, wide)), x.dtype)


@translates("DepthToSpace", "SpaceToDepth")
def _blocks(node: SourceNode) -> Value:
    return channels_last(node, node.operator(), 4, node.input(0))


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: SourceNode) -> Value:
    reduction = ReduceMax if node.op_type == "GlobalMaxPool" else ReduceMean
    spatial = constant(range(2, rank_of(node.input(0))), np.int64)
    return node.emit(reduction(noop_with_empty_axes=1), node.input(0), spatial)


@translates("Resize", "Upsample")
def _resize(node: SourceNode) -> Value:
    """Integers are interpolated as floats, and then truncated."""
    dtype = node.input(0).dtype
    if dtype.kind not in "iu" or node.attributes.get("mode") != "linear":
        return _resized(node)
    node.accept("antialias", 0)
    node.inputs[0] = node.cast(node.input(0), np.float32)
    return node.cast(_resized(node), dtype)


def _resized(node: SourceNode) -> Value:
    node.attributes["as_onnxruntime"] = True
    if node.op_type == "Resize" and node.opset > 10:
        op, (x, roi, scales, sizes) = node.operator(), map(node.optional_input, range(4))
        assert isinstance(op, Resize)
        return node.emit(op, x, roi if op.crops else None, scales, sizes)
    listed = node.attributes.pop("scales", None)
    scales = node.input(1) if listed is None else constant(listed, np.float32)
    node.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="simple")
    return node.emit(node.operator(Resize), node.input(0), None, scales)


@translates("NonMaxSuppression")
def _non_max_suppression(node: SourceNode) -> Value:
    chosen, length = node.emit_all(node.operator(SuppressOverlaps), node.inputs)
    return node.emit(Slice(), chosen, ints([0]), length)
