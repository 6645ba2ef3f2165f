"""Translators for convolutions, pools and other operators on images.

ONNX keeps channels first and the core keeps them last, so each is wrapped in transposes. The layout
pass cancels most of those.
"""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Abs, Pow
from trilane.workers.compute.ops.arithmetic.ranking import SuppressOverlaps
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMax, ReduceMean
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.ops.layers.pool import Pool, SumPool
from trilane.workers.compute.ops.layers.resize import Resize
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


def convolve(
    node: SourceNode, kind: type[Convolution], x: Value, weights: Value, *others: Value | None
) -> Value:
    rank = window_rank(node, x, weights)
    weights = node.transpose(weights, *range(2, rank), 1, 0)
    return channels_last(node, node.operator(kind), rank, x, weights, *others)


@translates("ConvTranspose")
def _conv_transpose(node: SourceNode) -> Value:
    x, weights = node.input(0), node.input(1)
    rank = window_rank(node, x, weights)
    if len(node.attributes.get("output_shape", ())) == rank > 2:
        del node.attributes["output_shape"][:2]  # Exporters may list the batch and channels too.
    weights = node.transpose(weights, *range(2, rank), 0, 1)
    return channels_last(node, node.operator(), rank, x, weights, node.optional_input(2))


@translates("MaxPool", "AveragePool", "LRN")
def _pool(node: SourceNode) -> Value:
    node.attributes.pop("storage_order", None)  # Only for MaxPool's indices, which are refused.
    rank = window_rank(node, node.input(0))
    return channels_last(node, _as_in_onnxruntime(node.operator()), rank, node.input(0))


def _as_in_onnxruntime(op: Operator) -> Operator:
    """Let a pool overhang a small image. Refuse those on which engines and specification differ."""
    if isinstance(op, Pool) and op.auto_pad != "NOTSET":
        gaps = (stride - taps for stride, taps in zip(op.strides, op.kernel_shape, strict=False))
        if op.auto_pad == "VALID" and op.ceil_mode:
            raise NotSupportedError("attributes: ceil_mode with auto_pad VALID")
        if op.auto_pad != "VALID" and max((*op.dilations, *gaps, 1)) > 1:
            raise NotSupportedError("attributes: auto_pad SAME with dilations or negative padding")
    return replace(op, overhangs=True) if isinstance(op, Pool) else op


@translates("LpPool")
def _lp_pool(node: SourceNode) -> Value:
    x, power = node.input(0), node.attributes.pop("p", 2)
    if power < 1:
        raise OperandError(f"has no norm of order {power}")
    rank, wide = window_rank(node, x), np.promote_types(x.dtype, np.float32)
    powers = node.emit(Pow(), node.emit(Abs(), node.cast(x, wide)), constant(power, wide))
    sums = channels_last(node, _as_in_onnxruntime(node.operator(SumPool)), rank, powers)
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
    if node.op_type == "Resize" and node.opset > 10:
        op, (x, roi, scales, sizes) = node.operator(), map(node.optional_input, range(4))
        assert isinstance(op, Resize)
        if op.crops and not (sizes and sizes.shape != (0,)):
            raise NotSupportedError("tf_crop_and_resize by scales")  # Engines disagree on the size.
        return node.emit(op, x, roi if op.crops else None, scales, sizes)
    listed = node.attributes.pop("scales", None)
    scales = node.input(1) if listed is None else constant(listed, np.float32)
    shrinks = scales.array is not None and (scales.array < 1).any()
    if shrinks and node.attributes.get("mode", "nearest") == "nearest":
        # Engines disagree on which pixels are kept.
        raise NotSupportedError(f"nearest shrinking in opset {node.opset}")
    node.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return node.emit(node.operator(Resize), node.input(0), None, scales)


@translates("NonMaxSuppression")
def _non_max_suppression(node: SourceNode) -> Value:
    chosen, length = node.emit_all(node.operator(SuppressOverlaps), node.inputs)
    return node.emit(Slice(), chosen, ints([0]), length)
