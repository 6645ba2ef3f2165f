"""Translators for the operators that move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.lowering import make
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.limits import MAX_RANK
from trilane.workers.compute.ops.arithmetic.bits import BitCast
from trilane.workers.compute.ops.structure.indexing import ReverseSequence
from trilane.workers.compute.ops.structure.movement import Split
from trilane.workers.compute.shapes import OperandError, resolve_axis

_FAR = 2**62


@translates("RESHAPE")
def _reshape(node: SourceNode) -> Tensor:
    listed, given = node.option("NewShape", []), node.optional(1)
    if given and given.dtype.kind == "i" and node.rank(1) == 1:
        return node.graph.reshape(node[0], given)
    if given and given.dtype.kind == "i" and set((given.shape or ())[:-1]) == {1}:
        # LiteRT's default kernels also take the sizes from a matrix of one row.
        return node.graph.reshape(node[0], node.graph.reshape(given, [-1]))
    # Old files write the shape of a scalar as [0].
    return node.graph.reshape(node[0], [] if listed == [0] else listed)


@translates("SQUEEZE")
def _squeeze(node: SourceNode) -> Tensor:
    return node.graph.squeeze(node[0], node.option("SqueezeDims", []) or None)


@translates("EXPAND_DIMS", "TILE", "BROADCAST_TO")
def _with_a_list(node: SourceNode) -> Tensor:
    return node.apply(node.operator.name, node[0], node[1])


@translates("FILL")
def _fill(node: SourceNode) -> Tensor:
    return node.graph.broadcast_to(node[1], node[0])


@translates("SHAPE")
def _shape(node: SourceNode) -> Tensor:
    node.ignore("OutType")
    return node.graph.cast(node.graph.shape(node[0]), node.dtype, saturate=False)


@translates("RANK")
def _rank(node: SourceNode) -> Tensor:
    return node.graph.constant(node.rank(0), np.int32)


@translates("ZEROS_LIKE")
def _zeros_like(node: SourceNode) -> Tensor:
    return node.graph.broadcast_to(np.zeros((), node.dtype), node.graph.shape(node[0]))


@translates("BROADCAST_ARGS")
def _broadcast_args(node: SourceNode) -> Tensor:
    graph, lengths = node.graph, [node.known_size(position, 0) for position in (0, 1)]
    a, b = (graph.pad(node[i], [[max(lengths) - lengths[i], 0]], value=1) for i in (0, 1))
    return graph.where(graph.compare(a, "==", 1), b, a)


@translates("BITCAST")
def _bitcast(node: SourceNode) -> Tensor:
    if node[0].dtype.itemsize != node.dtype.itemsize:
        raise NotSupportedError("types of different widths")
    return node.emit(BitCast(node.dtype.name), node[0])


@translates("TRANSPOSE")
def _transpose(node: SourceNode) -> Tensor:
    order = [resolve_axis(axis, node.rank(0)) for axis in node.numbers(1)]
    return node.graph.transpose(node[0], tuple(order))


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(node: SourceNode) -> Tensor:
    return node.apply(node.operator.name, node[0], node.option("BlockSize"))


@translates("CONCATENATION", "PACK")
def _concatenation(node: SourceNode) -> Tensor:
    """LiteRT changes the scales of parts only if it concatenates uint8."""
    rescales = node.operator.name == "CONCATENATION" and node.dtype == np.uint8
    parts = [node[i] if rescales else node.like_output(i) for i in range(len(node.inputs))]
    axis = node.option("Axis", 0)
    if node.operator.name == "PACK":
        node.ignore("ValuesCount")
        parts = [node.graph.expand_dims(part, [axis]) for part in parts]
    return node.graph.concatenation(parts, axis, quant=node.quant)


@translates("UNPACK")
def _unpack(node: SourceNode) -> Sequence[Tensor]:
    axis = node.option("Axis")
    parts = node.graph.split(node[0], node.option("Num"), axis)
    return [node.graph.squeeze(part, [axis]) for part in parts]


@translates("SPLIT")
def _split(node: SourceNode) -> Sequence[Tensor]:
    return node.graph.split(node[1], node.option("NumSplits"), node.number(0))


@translates("SPLIT_V")
def _split_v(node: SourceNode) -> Sequence[Tensor]:
    node.ignore("NumSplits")
    graph, sizes, axis = node.graph, node.wide(node[1]), node.number(2)
    rest = node.size(node[0], axis) - graph.sum(sizes, [0]) - 1
    if node.value(sizes).array is None or -1 in node.numbers(1):
        sizes = graph.where(graph.compare(sizes, "==", -1), rest, sizes)
    op = make(Split, num_outputs=len(node.operator.outputs), axis=axis)
    return node.emit_all(op, node[0], sizes)


@translates("REVERSE_V2")
def _reverse(node: SourceNode) -> Tensor:
    count = node.known_size(1, 0)
    if not 0 < count <= MAX_RANK:
        raise NotSupportedError(f"{count} axes")
    starts, ends = [-1] * count, [-_FAR] * count
    return node.graph.slice(node[0], starts, ends, axes=node[1], steps=starts)


@translates("REVERSE_SEQUENCE")
def _reverse_sequence(node: SourceNode) -> Tensor:
    op = ReverseSequence(node.option("BatchDim"), node.option("SeqDim"))
    return node.emit(op, node[0], node[1])


def _block(node: SourceNode) -> list[int]:
    """Return the size of a block on each axis between the batch and the channels."""
    block = node.numbers(1)
    if len(block) != node.rank(0) - 2 or min(block, default=0) < 1 or math.prod(block) >= 2**31:
        raise OperandError(f"cannot cut shape {node[0].shape} into blocks of {block}")
    return block


@translates("SPACE_TO_BATCH_ND")
def _space_to_batch(node: SourceNode) -> Tensor:
    graph, block = node.graph, _block(node)
    none, count = np.zeros((1, 2), np.int64), len(block)
    x = graph.pad(node[0], graph.concatenation([none, node.wide(node[2]), none], 0))
    batch, *sizes, channels = (node.size(x, axis) for axis in range(count + 2))
    sizes = [size / step for size, step in zip(sizes, block, strict=True)]
    parts = (part for pair in zip(sizes, block, strict=True) for part in pair)
    x = graph.reshape(x, node.join(batch, *parts, channels))
    x = graph.transpose(x, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))
    return graph.reshape(x, node.join(batch * math.prod(block), *sizes, channels))


@translates("BATCH_TO_SPACE_ND")
def _batch_to_space(node: SourceNode) -> Tensor:
    graph, block = node.graph, _block(node)
    count = len(block)
    batch, *sizes, channels = (node.size(node[0], axis) for axis in range(count + 2))
    batch /= math.prod(block)
    x = graph.reshape(node[0], node.join(*block, batch, *sizes, channels))
    pairs = (axis for inner in range(count) for axis in (count + 1 + inner, inner))
    x = graph.transpose(x, (count, *pairs, 2 * count + 1))
    whole = node.join(*sizes) * block
    x = graph.reshape(x, node.join(batch, whole, channels))
    before, after = (graph.gather(node.wide(node[2]), side, 1) for side in (0, 1))
    return graph.slice(x, before, whole - after, axes=list(range(1, count + 1)))


@translates("PAD", "PADV2")
def _pad(node: SourceNode) -> Tensor:
    return node.graph.pad(node.like_output(0), node[1], value=node.optional(2))


@translates("MIRROR_PAD")
def _mirror_pad(node: SourceNode) -> Tensor:
    if (mode := node.option("Mode", 0)) not in (0, 1):
        raise NotSupportedError(f"mode {mode}")
    return node.graph.pad(
        node[0], node[1], padding="mirror_symmetric" if mode else "mirror_reflect"
    )


@translates("SLICE")
def _slice(node: SourceNode) -> Tensor:
    graph = node.graph
    starts, sizes = (graph.cast(node[position], np.int64) for position in (1, 2))
    ends = graph.where(graph.compare(sizes, "==", -1), _FAR, starts + sizes)
    return graph.slice(node[0], starts, ends)


@translates("STRIDED_SLICE")
def _strided_slice(node: SourceNode) -> Tensor:
    """Each mask has a bit for each entry of an index, such as ``x[1, ..., None, ::2]``."""
    masks = {
        kind: node.option(f"{kind}Mask", 0)
        for kind in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    }
    if not node.option("Offset", False) and not any(masks.values()):
        return node.graph.slice(node[0], node[1], node[2], steps=node[3])
    steps = node.numbers(3)
    if not node[1].shape == node[2].shape == (len(steps),):
        raise OperandError("needs begins, ends and strides of one length")
    entries = [{kind for kind, mask in masks.items() if mask >> i & 1} for i in range(len(steps))]
    skipped = node.rank(0) - sum(not kinds & {"Ellipsis", "NewAxis"} for kinds in entries)
    result, dropped, added, axis = node[0], list[int](), list[int](), 0
    for entry, (kinds, step) in enumerate(zip(entries, steps, strict=True)):
        if "Ellipsis" in kinds:
            axis += skipped
        elif "NewAxis" in kinds:
            added.append(axis - len(dropped) + len(added))
        else:
            result = _cut(node, result, axis, entry, kinds, step)
            dropped += [axis] * ("ShrinkAxis" in kinds)
            axis += 1
    result = node.graph.squeeze(result, dropped) if dropped else result
    return node.graph.expand_dims(result, added) if added else result


def _cut(node: SourceNode, x: Tensor, axis: int, entry: int, kinds: set[str], step: int) -> Tensor:
    """Apply one entry of a strided slice to an axis of ``x``."""
    graph, far = node.graph, _FAR if step > 0 else -_FAR
    begin, end = (graph.gather(node[position], [entry]) for position in (1, 2))
    if "ShrinkAxis" in kinds:
        return graph.gather(x, [0] if "Begin" in kinds else begin, axis)
    if {"Begin", "End"} <= kinds and step == 1:
        return x
    if node.option("Offset", False):  # The end counts from where the slice really begins.
        size, backwards = node.size(x, axis), int(step < 0)
        start = graph.constant([-far]) if "Begin" in kinds else node.wide(begin)
        start = graph.where(graph.compare(start, "<", 0), start + size, start)
        end = graph.minimum(graph.maximum(start, -backwards), size - backwards) + node.wide(end)
    bounds = [-far] if "Begin" in kinds else begin, [far] if "End" in kinds else end
    return graph.slice(x, *bounds, axes=[axis], steps=[step])
