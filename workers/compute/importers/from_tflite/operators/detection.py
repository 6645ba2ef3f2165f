"""Translators for the operators that choose among the boxes of a detector."""

from __future__ import annotations

from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import custom_name
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.ops.arithmetic.boxes import PickBoxes
from trilane.workers.compute.ops.arithmetic.ranking import TopK
from trilane.workers.compute.ops.arithmetic.sequences import Range
from trilane.workers.compute.shapes import OperandError

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


def _filled(node: SourceNode, x: Tensor, count: Tensor) -> Tensor:
    """Keep the first ``count`` rows of a matrix, and make the others zeros."""
    graph = node.graph
    rows = node.emit(Range(), 0, graph.squeeze(node.size(x, 0)), 1)
    return graph.where(graph.compare(graph.expand_dims(rows, [1]), "<", count), x, 0)


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(node: SourceNode) -> list[Tensor]:
    graph, soft = node.graph, node.operator.name.endswith("5")
    operands = node[0], graph.expand_dims(node[1], [0]), node[2], node[3], node[4]
    places, _, scores, count = node.emit_all(PickBoxes(), *operands, node[5] if soft else None)
    places, count = (graph.cast(x, np.int32, saturate=False) for x in (places, count))
    return [places, scores, count] if soft else [places, count]


class _DetectionOptions(msgspec.Struct):
    max_detections: _Count
    max_classes_per_detection: _Count
    num_classes: _Count
    nms_iou_threshold: Annotated[float, msgspec.Meta(gt=0, le=1)]
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    nms_score_threshold: float = 0
    detections_per_class: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 100
    use_regular_nms: bool = False


@translates(custom_name("TFLite_Detection_PostProcess"))
def _detection_post_process(node: SourceNode) -> list[Tensor]:
    """Give boxes, classes, scores and their count. The rows past that count are zeros.

    The regular mode suppresses within each class. The fast one suppresses by each box's best score,
    and then gives a row to each of the best classes of a box that is left.
    """
    graph, options = node.graph, node.custom_options(_DetectionOptions)
    most, each = options.max_detections, options.max_classes_per_detection
    boxes, scores = _decoded(node, options), _class_scores(node, options.num_classes)
    regular = options.use_regular_nms
    rivals = graph.transpose(scores, (1, 0)) if regular else graph.max(scores, [1])
    # This operator keeps a box that is exactly at either threshold, and PickBoxes drops it.
    with np.errstate(over="ignore"):
        overlap = np.nextafter(np.float32(options.nms_iou_threshold), np.float32(2))
        floor = np.nextafter(np.float32(options.nms_score_threshold), np.float32(-np.inf))
    places, classes, best, count = node.emit_all(
        PickBoxes(options.detections_per_class if regular else None),
        boxes,
        rivals if regular else graph.expand_dims(rivals, [0]),
        most,
        overlap,
        floor,
    )
    if regular:
        classes, best = (graph.expand_dims(x, [1]) for x in (classes, best))
    else:
        best, classes = node.emit_all(
            TopK(), graph.gather(scores, places), [min(each, options.num_classes)]
        )
    used = 1 if regular else min(each, options.num_classes)
    corners = graph.tile(graph.gather(boxes, places), [1, used])
    results = []
    for x, shape in ((corners, [4]), (graph.cast(classes, np.float32), []), (best, [])):
        spare = (each - used) * (shape or [1])[0]
        amounts = [[0, most * (each - 1)], [0, 0]] if regular else [[0, 0], [0, spare]]
        results.append(graph.reshape(graph.pad(_filled(node, x, count), amounts), [1, -1, *shape]))
    return [*results, graph.cast(graph.reshape(count, [1]), np.float32)]


def _decoded(node: SourceNode, options: _DetectionOptions) -> Tensor:
    """Turn offsets from anchors, both as (y, x, height, width), into the boxes' corners."""
    graph = node.graph
    offsets = graph.slice(graph.squeeze(node.real(0), [0]), [0], [4], axes=[1])
    scales = options.y_scale, options.x_scale, options.h_scale, options.w_scale
    shifts, growths = graph.split(offsets / scales, 2, 1)
    anchors = graph.slice(node.real(2), [0], node.size(offsets, 0))
    origins, sizes = graph.split(anchors, 2, 1)
    centres, halves = shifts * sizes + origins, graph.exp(growths) * (sizes * 0.5)
    return graph.concatenation([centres - halves, centres + halves], 1)


def _class_scores(node: SourceNode, classes: int) -> Tensor:
    """Return the scores by box and class, without the background's if there are such."""
    graph, columns = node.graph, node.known_size(1, 2)
    if columns - classes not in (0, 1):
        raise OperandError(f"needs scores for {classes} classes, got {columns}")
    return graph.slice(graph.squeeze(node.real(1), [0]), [columns - classes], [columns], axes=[1])
