"""Non-maximum suppression as TFLite has it, with one budget of boxes for all the classes."""

from __future__ import annotations

from typing import Any

import numpy as np

from trilane.workers.compute.ops.base import SINGLE, Operand, Operator, register, sizes
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, check_same
from trilane.workers.compute.workspace import DType, Workspace

_INT64 = np.dtype(np.int64)


@register
class PickBoxes(Operator):
    """Takes the best score above a floor, drops its class's boxes that overlap it, and repeats.

    Boxes are two opposite corners, and scores are (classes, boxes). An intersection over union of
    ``overlap`` or more drops a box, and with a ``sigma`` a smaller one lowers its score. The
    results are the boxes' indices, their classes, their scores, and how many of those are filled.
    """

    per_class: int | None = None

    operands = (
        Operand("boxes"),
        Operand("scores"),
        sizes("most"),
        Operand("overlap"),
        Operand("floor"),
        Operand("sigma", optional=True),
    )
    types = SINGLE
    in_onnx = False
    foldable = False

    def dtype(self, shared: DType) -> list[DType]:
        return [_INT64, _INT64, shared, _INT64]

    def shape(
        self, boxes: TensorMeta, scores: TensorMeta, most: TensorMeta, *limits: TensorMeta | None
    ) -> list[Shape]:
        if scores.rank != 2:
            raise OperandError(f"needs scores by class and box, got shape {scores.shape}")
        check_same(boxes.shape, (scores.shape[1], 4), "list of boxes")
        for limit in filter(None, limits):
            limit.number()
        return [*[(most.number(),)] * 3, ()]

    def run(self, work: Workspace, *arrays: Any) -> None:
        places, classes, picked, count, boxes, scores, _, overlap, floor, sigma = arrays
        places[:] = classes[:] = picked[:] = count[()] = 0
        if not scores.size:
            return
        corners = np.ascontiguousarray(boxes.T)
        low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
        areas, overlap, floor = (high - low).prod(0), overlap.item(), floor.item()
        best, rows, taken = np.fmax.reduce(scores, 1, initial=-np.inf), {}, [0] * len(scores)
        softness = 0 if sigma is None else sigma.item()
        zeros = np.zeros_like(low)  # numpy compares with these faster than with a number.
        for filled in range(len(places)):
            work.checkpoint()
            if not best[kind := int(best.argmax())] > floor:
                break
            if kind not in rows:
                rows[kind] = np.fmax(scores[kind], -np.inf)  # This drops each NaN.
            row = rows[kind]
            box = int(row.argmax())
            places[filled], classes[filled], picked[filled] = box, kind, row[box]
            count[()] = filled + 1
            sides = np.minimum(high, high[:, box, None])
            sides -= np.maximum(low, low[:, box, None])
            np.maximum(sides, zeros, out=sides)
            shared = sides[0] * sides[1]
            shares = np.fmax(shared / (areas + areas[box] - shared), zeros[0])
            if softness > 0:
                row[:] = np.where(row > floor, row * np.exp(shares**2 / (-2 * softness)), -np.inf)
            row[shares >= overlap] = row[box] = -np.inf
            taken[kind] += 1
            best[kind] = -np.inf if taken[kind] == self.per_class else row[row.argmax()]
