"""Translators for MediaPipe's custom operators.

The convolution and the pools keep their options as the C structs of LiteRT's own. The operators
that crop a face's parts by its landmarks are those of version 2, which its released models use.
"""

from __future__ import annotations

import itertools
import math
import struct
from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import custom_name
from trilane.workers.compute.importers.from_tflite.node import SourceNode, clamp_of, translates
from trilane.workers.compute.importers.from_tflite.operators.arithmetic import angle
from trilane.workers.compute.limits import MAX_LIST
from trilane.workers.compute.ops.layers.warping import GridSample
from trilane.workers.compute.shapes import OperandError

_MOST_TAPS = 256
_FAR = 2**62

_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_LIST // 4)]
_Index: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Pair: TypeAlias = tuple[int, int]


def _window(node: SourceNode, count: int) -> tuple[Literal["same", "valid"], _Pair, list[int]]:
    """Read a struct of so many integers: the padding, the strides, and the rest."""
    encoded = node.operator.custom_options
    if encoded is None or len(encoded) < 4 * count:
        raise OperandError("lacks its options")
    padding, across, down, *rest = struct.unpack_from(f"<{count}i", encoded)
    if padding not in (1, 2) or min(down, across) < 1:
        raise OperandError(f"cannot have padding {padding} and strides {down, across}")
    return "same" if padding == 1 else "valid", (down, across), rest


@translates(custom_name("Convolution2DTransposeBias"))
def _transpose_conv_bias(node: SourceNode) -> Tensor:
    """As in LiteRT, the size that the file declares for the result settles the padding."""
    padding, stride, _ = _window(node, 3)
    declared, x = node.output().signature, node[0]
    fixed = len(declared) == 4 and -1 not in declared[1:3] and None not in (x.shape or [None])[1:3]
    size = (declared[1], declared[2]) if fixed else None
    return node.graph.transpose_conv(x, node[1], node[2], stride=stride, padding=padding, size=size)


def _pool_window(node: SourceNode) -> tuple[Literal["same", "valid"], _Pair, _Pair, int]:
    padding, stride, (width, height, activation) = _window(node, 6)
    if min(height, width) < 1 or height * width > _MOST_TAPS:
        raise NotSupportedError(f"a window of {height} by {width}")
    return padding, stride, (height, width), activation


@translates(custom_name("MaxPoolingWithArgmax2D"))
def _max_pool_with_argmax(node: SourceNode) -> list[Tensor]:
    """The second result numbers the place of each maximum in its window, row by row, plus 0.1.

    Of equal elements LiteRT takes the first, going column by column.
    """
    graph, x = node.graph, node[0]
    padding, stride, size, activation = _pool_window(node)
    largest = graph.max_pool(x, size, stride=stride, padding=padding)
    margins, spans = [], []
    for axis, step, taps in zip((1, 2), stride, size, strict=True):
        spans.append((node.size(largest, axis) - 1) * step + 1)
        total = graph.maximum(spans[-1] + (taps - 1) - node.size(x, axis), [0])
        margins += [total / 2, total - total / 2]
    amounts = graph.reshape(node.join(0, 0, *margins, 0, 0), [4, 2])
    padded, span = graph.pad(x, amounts, value=np.float32(-np.inf)), node.join(*spans)
    places = graph.constant(0.1)
    for column, row in itertools.product(range(size[1])[::-1], range(size[0])[::-1]):
        tap = graph.slice(
            padded, [row, column], graph.add(span, [row, column]), axes=[1, 2], steps=stride
        )
        places = graph.where(
            graph.compare(tap, "==", largest), row * size[1] + column + 0.1, places
        )
    return [graph.add(largest, 0, activation=clamp_of(activation)), places]


@translates(custom_name("MaxUnpooling2D"))
def _max_unpool(node: SourceNode) -> Tensor:
    graph, x = node.graph, node[0]
    _, stride, (height, width), _ = _pool_window(node)
    if stride != (height, width):
        raise NotSupportedError("strides other than its window")
    values, places = (graph.expand_dims(y, [2, 4]) for y in (x, graph.floor(node[1])))
    numbers = np.arange(height * width, dtype=np.float32).reshape(height, 1, width, 1)
    spread = graph.where(graph.compare(places, "==", numbers), values, 0)
    return graph.reshape(spread, graph.shape(x) * [1, height, width, 1])


@translates(custom_name("Resampler"))
def _resampler(node: SourceNode) -> Tensor:
    return node.emit(GridSample(in_pixels=True), node[0], node[1])


def _check_version(node: SourceNode) -> None:
    if node.operator.version != 2:
        raise NotSupportedError(f"version {node.operator.version}")


def _transformed(node: SourceNode, points: Tensor, matrix: Tensor) -> Tensor:
    """Apply a 4 x 4 matrix to points of (x, y), as if they were (x, y, 0, 1)."""
    graph = node.graph
    columns = graph.transpose(graph.slice(graph.reshape(matrix, [4, 4]), [0], [2]), (1, 0))
    return points @ graph.slice(columns, [0], [2]) + graph.gather(columns, 3)


@translates(custom_name("TransformLandmarks"))
def _transform_landmarks(node: SourceNode) -> Tensor:
    _check_version(node)
    graph, x = node.graph, node[0]
    flat = _transformed(node, graph.slice(x, [0], [2], axes=[2]), node[1])
    return graph.concatenation([flat, graph.slice(x, [2], [_FAR], axes=[2])], 2)


class _Crop(msgspec.Struct):
    output_height: _Size
    output_width: _Size


@translates(custom_name("TransformTensorBilinear"))
def _transform_tensor(node: SourceNode) -> Tensor:
    """Sample an image where the matrix takes each pixel's centre. Outside it, the result is 0."""
    _check_version(node)
    graph, crop = node.graph, node.custom_options(_Crop)
    centres = np.indices((1, crop.output_height, crop.output_width))[:0:-1] + 0.5
    points = _transformed(node, graph.constant(np.moveaxis(centres, 0, -1), np.float32), node[1])
    points -= 0.5
    last = graph.cast(graph.gather(graph.shape(node[0]), [2, 1]) - 1, np.float32)
    margin = graph.min(graph.minimum(points, last - points), [3], keep_axes=True)
    sampled = node.emit(GridSample(in_pixels=True), node[0], points)
    return graph.where(graph.compare(margin, "<", 0), 0, sampled)


class _Region(_Crop):
    subset_idxs: Annotated[list[_Index], msgspec.Meta(min_length=1)]
    left_rotation_idx: _Index
    right_rotation_idx: _Index
    target_rotation_radians: float = 0
    scale_x: float = 1
    scale_y: float = 1


@translates(custom_name("Landmarks2TransformMatrix"))
def _landmarks_to_matrix(node: SourceNode) -> Tensor:
    """Give the matrix that takes a crop's pixels to the turned box around some landmarks."""
    _check_version(node)
    graph, region = node.graph, node.custom_options(_Region)
    points = graph.slice(graph.reshape(node[0], [-1, 3]), [0], [2], axes=[1])
    left, right = (
        graph.gather(points, index)
        for index in (region.left_rotation_idx, region.right_rotation_idx)
    )
    across, down = graph.split(right - left, 2)
    turn = angle(node, down, across) - region.target_rotation_radians
    # The columns of this rotation are the directions of the box's sides.
    rotation = graph.cos(graph.add(turn, [[0, math.pi / 2], [-math.pi / 2, 0]]))
    upright = graph.gather(points, region.subset_idxs) @ rotation
    low, high = graph.min(upright, [0]), graph.max(upright, [0])
    sides = (high - low) * [region.scale_x, region.scale_y]
    linear = rotation * (sides / [region.output_width, region.output_height])
    corner = rotation @ graph.expand_dims((low + high - sides) * 0.5, [1])
    top = graph.concatenation([linear, np.zeros((2, 1), np.float32), corner], 1)
    return graph.expand_dims(graph.concatenation([top, np.eye(4, dtype=np.float32)[2:]], 0), [0])
