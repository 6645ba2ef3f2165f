"""Operators that pick the largest or the least elements. By default, the first wins a tie."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import (
    INDICES,
    NUMBERS,
    SINGLE,
    WIDE_FLOATS,
    Operand,
    Operator,
    register,
    sizes,
)
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import DType, Workspace

_INT64 = np.dtype(np.int64)


class ArgExtremum(Operator):
    """Finds the index of the largest or the least element along an axis."""

    axis: int = 0
    keepdims: Literal[0, 1] = 1
    select_last_index: Literal[0, 1] = 0

    types = NUMBERS
    find: ClassVar[Any]
    result_type = _INT64

    def shape(self, x: TensorMeta) -> Shape:
        axis = shapes.resolve_axis(self.axis, x.rank)
        result = (*x.shape[:axis], *[1] * self.keepdims, *x.shape[axis + 1 :])
        if x.shape[axis] == 0 and not shapes.may_be_empty(result):
            raise OperandError(f"cannot search the empty axis {axis} of shape {x.shape}")
        return result

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        searched = np.flip(x, self.axis) if self.select_last_index else x
        type(self).find(searched, self.axis, out, keepdims=bool(self.keepdims))
        if self.select_last_index:
            np.subtract(x.shape[self.axis] - 1, out, out)


@register
class ArgMax(ArgExtremum):
    find = np.ndarray.argmax


@register
class ArgMin(ArgExtremum):
    find = np.ndarray.argmin


@register
class Hardmax(Operator):
    axis: int = -1

    types = WIDE_FLOATS

    def shape(self, x: TensorMeta) -> Shape:
        shapes.resolve_axis(self.axis, x.rank)
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out.fill(0)
        np.put_along_axis(out, x.argmax(self.axis, keepdims=True), 1, self.axis)


@register
class TopK(Operator):
    axis: int = -1
    largest: Literal[0, 1] = 1
    sorted: Literal[0, 1] = 1
    """Ignored: 0 allows any order, so the results are always sorted."""

    operands = (Operand("x"), sizes("k"))
    types = NUMBERS

    def dtype(self, shared: DType) -> list[DType]:
        return [shared, _INT64]

    def shape(self, x: TensorMeta, k: TensorMeta) -> list[Shape]:
        axis, count = shapes.resolve_axis(self.axis, x.rank), k.number()
        size = x.shape[axis]
        if isinstance(count, int) and isinstance(size, int) and count > size:
            raise OperandError(f"cannot pick {count} of {size} elements")
        return [shapes.with_dim(x.shape, axis, count)] * 2

    def run(self, work: Workspace, values: Array, places: Array, x: Array, k: Array) -> None:
        values, places, x = (a.swapaxes(self.axis, -1) for a in (values, places, x))
        size, count = x.shape[-1], places.shape[-1]
        lines = np.ascontiguousarray(x).reshape(-1, size)
        rivals = self._rivals(lines, count)
        keys = self._keys(lines.take(rivals))
        if len(rivals) == places.size:
            order = keys.reshape(-1, count).argsort(stable=True)
            order += np.arange(0, places.size, count)[:, None]
        else:
            firsts = rivals.searchsorted(np.arange(0, lines.size, size))
            order = np.lexsort((keys, rivals // size))[firsts[:, None] + np.arange(count)]
        best = rivals.take(order).reshape(places.shape)
        values[...], places[...] = lines.take(best), best - best // size * size

    def _keys(self, x: Array) -> Array:
        """Map elements to keys that are least for the best, or such keys back. A NaN comes last."""
        if not self.largest:
            return x
        return -x if x.dtype.kind == "f" else ~x  # Unlike -x, ~x cannot overflow.

    def _rivals(self, lines: Array, count: int) -> Array:
        """List the flat places of a few elements, among which are the best of each line.

        They are those that reach the line's last winner, or that of a sample if the line is long.
        """
        sample = lines[:, :: math.isqrt(lines.shape[1] // count // 32) | 1]
        bar = self._keys(np.partition(self._keys(sample), count - 1)[:, count - 1, None])
        return np.flatnonzero(~(lines < bar if self.largest else lines > bar))


@register
class SuppressOverlaps(Operator):
    """ONNX's ``NonMaxSuppression``, with results whose shapes do not depend on the boxes.

    The first result has room for the longest answer, and the second says how many of its rows are
    filled.
    """

    center_point_box: Literal[0, 1] = 0

    operands = (
        Operand("boxes"),
        Operand("scores"),
        Operand("most", INDICES, optional=True, decides_shape=True),
        Operand("iou_threshold", optional=True),
        Operand("score_threshold", optional=True),
    )
    types = SINGLE
    in_onnx = False
    foldable = False

    def dtype(self, shared: DType) -> list[DType]:
        return [_INT64, _INT64]

    def shape(
        self,
        boxes: TensorMeta,
        scores: TensorMeta,
        most: TensorMeta | None,
        *thresholds: TensorMeta | None,
    ) -> list[Shape]:
        if scores.rank != 3:
            raise OperandError(f"needs scores by image, class and box, got shape {scores.shape}")
        images, classes, count = scores.shape
        shapes.check_same(boxes.shape, (images, count, 4), "tensor of boxes")
        each = _first(most) if most else 0
        for threshold in filter(None, thresholds if shapes.differ(each, 0) else ()):
            _first(threshold)
        if isinstance(each, int) and isinstance(count, int):
            return [(images * classes * max(min(each, count), 0), 3), (1,)]
        return [(shapes.Unknown(), 3), (1,)]

    def run(self, work: Workspace, chosen: Array, length: Array, *operands: Any) -> None:
        boxes, scores, _, overlap, floor = operands
        most, filled = len(chosen) // max(scores.shape[0] * scores.shape[1], 1), 0
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            first, second = first - second / 2, first + second / 2
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=2)
        for image, kind in np.ndindex(scores.shape[:2] if most else 0):
            work.checkpoint()
            row = scores[image, kind]
            rivals = np.arange(len(row)) if floor is None else np.flatnonzero(row > floor.item(0))
            rivals = rivals[np.argsort(-row[rivals], stable=True)]
            for _ in range(most):
                if not len(rivals):
                    break
                chosen[filled], filled = (image, kind, rivals[0]), filled + 1
                shares = _overlaps(corners[image, rivals[0]], corners[image, rivals[1:]])
                rivals = rivals[1:][~(shares > (0 if overlap is None else overlap.item(0)))]
        chosen[filled:], length[0] = 0, filled


def _first(x: TensorMeta) -> Any:
    """Return a tensor's first element, or an ``Unknown`` if that is not known."""
    if 0 in x.shape:
        raise OperandError(f"needs a number, got shape {x.shape}")
    return shapes.Unknown() if x.data is None else x.data.item(0)


def _overlaps(box: Array, others: Array) -> Array:
    """Compute the intersection over union of a box with others. It is NaN if neither has area."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (others[:, 2:] - others[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod()
    shares: Array = shared / (areas - shared)
    return shares
