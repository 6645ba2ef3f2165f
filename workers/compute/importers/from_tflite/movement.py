"""Translators for the operators that move elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.ops.structure.indexing import GatherND
from trilane.workers.compute.shapes import OperandError, resolve_axis

_FAR = 2**62


@translates("RESHAPE")
def _reshape(node: SourceNode) -> Tensor:
    listed, given = node.option("NewShape", []), node.optional(1)
    if given and node.rank(1) == 1 and given.dtype.kind == "i":
        return node.graph.reshape(node[0], given)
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


@translates("TRANSPOSE")
def _transpose(node: SourceNode) -> Tensor:
    order = [resolve_axis(axis, node.rank(0)) for axis in node.numbers(1)]
    return node.graph.transpose(node[0], tuple(order))


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(node: SourceNode) -> Tensor:
    return node.apply(node.operator.name, node[0], node.option("BlockSize"))


@translates("CONCATENATION", "PACK")
def _concatenation(node: SourceNode) -> Tensor:
    parts, axis = [node[position] for position in range(len(node.inputs))], node.option("Axis", 0)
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
    sizes, axis = node.numbers(1), resolve_axis(node.number(2), node.rank(0))
    if -1 in sizes:
        if (total := (node[0].shape or ())[axis]) is None:
            raise NotSupportedError("the rest of a dynamic axis")
        sizes[sizes.index(-1)] = total - sum(sizes) - 1
    return node.graph.split(node[0], tuple(sizes), axis)


@translates("GATHER")
def _gather(node: SourceNode) -> Tensor:
    return node.graph.gather(node[0], node[1], node.option("Axis", 0))


@translates("GATHER_ND")
def _gather_nd(node: SourceNode) -> Tensor:
    recorder = node.graph.recorder
    x = recorder.ir_tensor(node[0])
    return recorder.add_tensor(recorder.lowering.moved(GatherND(), x, node.stored(1)))


@translates("EMBEDDING_LOOKUP")
def _embedding_lookup(node: SourceNode) -> Tensor:
    graph, table = node.graph, node[1]
    if node.dtype.kind != "f" or table.dtype == node.dtype:
        return graph.lookup(node[0], table)
    if table.quant is None:
        return graph.lookup(node[0], graph.dequantize(table))
    return graph.dequantize(graph.lookup(node[0], table))


@translates("HASHTABLE_LOOKUP")
def _hashtable_lookup(node: SourceNode) -> Sequence[Tensor]:
    return node.graph.lookup(node[0], node[2], keys=node[1])


@translates("PAD", "PADV2")
def _pad(node: SourceNode) -> Tensor:
    return node.graph.pad(node[0], node[1], value=node.optional(2))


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
    if not any(masks.values()):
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
    bounds = [-far] if "Begin" in kinds else begin, [far] if "End" in kinds else end
    return graph.slice(x, *bounds, axes=[axis], steps=[step])
