"""Translators for the operators that pick, find or overwrite elements by their indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.importers.from_tflite.weights import dtype_of
from trilane.workers.compute.ops.arithmetic.logic import Where
from trilane.workers.compute.ops.arithmetic.ranking import TopK
from trilane.workers.compute.ops.arithmetic.sequences import Range
from trilane.workers.compute.ops.structure.indexing import GatherND
from trilane.workers.compute.ops.structure.scattering import ScatterND
from trilane.workers.compute.ops.structure.selection import CountNonZero, FindDistinct, FindNonZero
from trilane.workers.compute.shapes import OperandError, resolve_axis

_FAR = 2**62
_SEGMENT_REDUCTIONS: dict[str, Any] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


def _count(node: SourceNode, limit: Tensor) -> Tensor:
    """List the numbers from 0 up to a limit, as int64."""
    return node.emit(Range(), 0, node.graph.reshape(node.wide(limit), []), 1)


def _as_output(node: SourceNode, indices: Tensor, position: int) -> Tensor:
    return node.graph.cast(indices, dtype_of(node.output(position)), saturate=False)


@translates("GATHER")
def _gather(node: SourceNode) -> Tensor:
    graph, axis, batch = node.graph, node.option("Axis", 0), node.option("BatchDims", 0)
    if not batch:
        return graph.gather(node[0], node[1], axis)
    rank, depth = node.rank(0), node.rank(1)
    axis, batch = resolve_axis(axis, rank), batch + depth * (batch < 0)
    if not 0 <= batch <= min(axis, depth):
        raise OperandError(f"cannot gather on axis {axis} with {batch} batch axes")
    # The axes between the batch and the gathered one move out of the way, and then back.
    x = graph.transpose(node[0], (*range(batch), axis, *range(batch, axis), *range(axis + 1, rank)))
    picked, end = (
        node.emit(GatherND(batch), x, graph.expand_dims(node[1], [-1])),
        depth + axis - batch,
    )
    order = *range(batch), *range(depth, end), *range(batch, depth)
    return graph.transpose(picked, (*order, *range(end, end + rank - axis - 1)))


@translates("GATHER_ND")
def _gather_nd(node: SourceNode) -> Tensor:
    return node.emit(GatherND(), node[0], node[1])


@translates("EMBEDDING_LOOKUP")
def _embedding_lookup(node: SourceNode) -> Tensor:
    """The rows of a table with several scales are looked up first, and then scaled."""
    graph, ids = node.graph, node[0]
    if node.dtype.kind == "f" and (table := node.blockwise(1)):
        steps, scales = (graph.lookup(ids, x) for x in (table.steps, table.scales))
        blocks = graph.reshape(steps, node.join(graph.shape(scales), table.size))
        real = graph.cast(blocks, np.float32) * graph.expand_dims(scales, [-1])
        real = graph.reshape(real, graph.shape(steps))
        return graph.cast(real, node.dtype)
    if node.dtype.kind != "f" or node[1].dtype == node.dtype:
        return graph.lookup(ids, node[1])
    if node[1].quant or node[1].dtype.kind == "f":
        return graph.dequantize(graph.lookup(ids, node[1]))
    return graph.lookup(ids, graph.dequantize(node[1]))


@translates("HASHTABLE_LOOKUP")
def _hashtable_lookup(node: SourceNode) -> Sequence[Tensor]:
    return node.graph.lookup(node[0], node[2], keys=node[1])


@translates("TOPK_V2")
def _top_k(node: SourceNode) -> Sequence[Tensor]:
    values, places = node.emit_all(TopK(), node[0], node.wide(node[1]))
    return values, _as_output(node, places, 1)


@translates("WHERE")
def _where(node: SourceNode) -> Tensor:
    places = node.emit(FindNonZero(), node[0], node.emit(CountNonZero(), node[0]))
    return node.graph.transpose(node.graph.slice(places, [0], [node.rank(0)]), (1, 0))


@translates("UNIQUE")
def _unique(node: SourceNode) -> Sequence[Tensor]:
    node.ignore("IdxOutType")
    firsts, inverse, _, length = node.emit_all(FindDistinct(sorted=0), node[0])
    distinct = node.graph.gather(node[0], node.graph.slice(firsts, [0], length))
    return distinct, _as_output(node, inverse, 1)


@translates("ONE_HOT")
def _one_hot(node: SourceNode) -> Tensor:
    """Unlike in ONNX, a negative index selects no class."""
    graph, rank = node.graph, node.rank(0) + 1
    axis = resolve_axis(node.option("Axis", 0), rank)
    classes = graph.reshape(_count(node, node[1]), [-1, *[1] * (rank - 1 - axis)])
    hot = graph.compare(graph.expand_dims(node.wide(node[0]), [axis]), "==", classes)
    return node.emit(Where(), hot, *(graph.reshape(node[i], []) for i in (2, 3)))


def _diagonal(node: SourceNode, rows: Tensor, columns: Tensor) -> Tensor:
    down = node.graph.expand_dims(_count(node, rows), [1])
    return node.graph.compare(down, "==", _count(node, columns))


@translates("MATRIX_DIAG")
def _matrix_diag(node: SourceNode) -> Tensor:
    x, size = node.graph.expand_dims(node[0], [-1]), node.size(node[0], -1)
    return node.emit(Where(), _diagonal(node, size, size), x, np.zeros((), x.dtype))


@translates("MATRIX_SET_DIAG")
def _matrix_set_diag(node: SourceNode) -> Tensor:
    graph, rows, columns = node.graph, node.size(node[0], -2), node.size(node[0], -1)
    places = graph.minimum(_count(node, rows), columns - 1)
    values = graph.expand_dims(graph.gather(node[1], places, -1), [-1])
    return node.emit(Where(), _diagonal(node, rows, columns), values, node[0])


@translates("SCATTER_ND")
def _scatter_nd(node: SourceNode) -> Tensor:
    zeros = node.graph.broadcast_to(np.zeros((), node[1].dtype), node[2])
    return node.emit(ScatterND("add"), zeros, node[0], node[1])


@translates("SPARSE_TO_DENSE")
def _sparse_to_dense(node: SourceNode) -> Tensor:
    node.ignore("ValidateIndices")
    graph = node.graph
    indices = node[0] if node.rank(0) == 2 else graph.reshape(node[0], [-1, 1])
    values = graph.broadcast_to(node[2], node.size(indices, 0))
    dense = graph.broadcast_to(graph.reshape(node[3], []), node[1])
    return node.emit(ScatterND(), dense, indices, values)


@translates("SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{kind}" for kind in _SEGMENT_REDUCTIONS))
def _segments(node: SourceNode) -> Tensor:
    """Rows with a negative segment are dropped: they go to one more segment, which is cut off."""
    graph, x, ids = node.graph, node[0], node.wide(node[1])
    if x.dtype.kind == "b":
        raise NotSupportedError("type bool")
    reduction = _SEGMENT_REDUCTIONS[node.operator.name.rpartition("_")[2]]
    if given := node.optional(2):
        count = graph.reshape(node.wide(given), [1])
    else:
        count = graph.max(node.join(-1, ids), [0], keep_axes=True) + 1
    limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    shape = node.join(count + 1, graph.slice(graph.shape(x), [node.rank(1)], [_FAR]))
    places = graph.expand_dims(graph.maximum(ids, -1), [-1])
    empty = graph.broadcast_to(np.asarray(start, x.dtype), shape)
    return graph.slice(node.emit(ScatterND(reduction), empty, places, x), [0], count)


@translates("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(node: SourceNode) -> Tensor:
    """Starts are clamped so that the update fits. The last axes that it fills are copied whole."""
    graph, x, update = node.graph, node[0], node[1]
    if node.rank(0) != node.rank(1):
        raise OperandError(f"cannot update shape {x.shape} with shape {update.shape}")
    pairs = enumerate(zip(x.shape or (), update.shape or (), strict=True))
    depth = max((axis + 1 for axis, (m, n) in pairs if m is None or m != n), default=0)
    if not depth:
        return update
    sizes = graph.shape(update)
    places = graph.minimum(graph.maximum(node.wide(node[2]), 0), graph.shape(x) - sizes)
    places = graph.slice(places, [0], [depth])
    for axis, unit in enumerate(np.eye(depth, dtype=np.int64)):
        steps = graph.reshape(_count(node, node.size(update, axis)), [-1, *[1] * (depth - axis)])
        places += steps * unit
    return node.emit(ScatterND(), x, places, update)
