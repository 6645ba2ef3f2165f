"""Translators for sequences and optionals within a graph, which cost nothing in a run.

PyTorch exports ``split``, ``chunk`` and ``unbind`` as a sequence from which it picks by constant
positions. The importer follows such sequences itself, and refuses one that only a run can tell.
"""

from __future__ import annotations

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.scope import TensorList
from trilane.workers.compute.ir.emitter import Emitter, ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_LIST
from trilane.workers.compute.ops.arithmetic.elementwise import Mul
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Concat, Slice, Split
from trilane.workers.compute.shapes import OperandError, resolve_axis


def _sequence(node: SourceNode) -> TensorList:
    if not isinstance(sequence := node.input(0), TensorList):
        raise OperandError("needs a sequence, got a tensor")
    return sequence


def _items(node: SourceNode) -> list[Value]:
    if (items := _sequence(node).items) is None:
        raise NotSupportedError("a sequence whose length depends on the run")
    return list(items)


def _position(value: Value, count: int, *, inserting: bool = False) -> int:
    if value.array is None:
        raise NotSupportedError("a position that the model computes")
    position = int(value.meta.number())
    if not -count <= position < count + inserting:
        raise OperandError(f"has no position {position} in a sequence of {count}")
    return position + count if position < 0 else position


@translates("SequenceConstruct", "SequenceEmpty")
def _construct(node: SourceNode) -> Value:
    node.attributes.pop("dtype", None)
    return TensorList([node.input(position) for position in range(len(node.inputs))])


@translates("SequenceInsert")
def _insert(node: SourceNode) -> Value:
    items, at = _items(node), node.optional_input(2)
    if len(items) >= MAX_LIST:
        raise NotSupportedError(f"a sequence of over {MAX_LIST:,} tensors")
    items.insert(_position(at, len(items), inserting=True) if at else len(items), node.input(1))
    return TensorList(items)


@translates("SequenceErase")
def _erase(node: SourceNode) -> Value:
    items = _items(node)
    del items[_position(node.optional_input(1) or ints(-1), len(items))]
    return TensorList(items)


@translates("SequenceLength")
def _length(node: SourceNode) -> Value:
    return ints(len(_items(node)))


@translates("SequenceAt")
def _at(node: SourceNode) -> Value:
    sequence, at = _sequence(node), node.input(1)
    if sequence.pick and at.array is not None and at.meta.number() >= 0:
        return sequence.pick(node, int(at.meta.number()))
    items = _items(node)
    return items[_position(at, len(items))]


@translates("ConcatFromSequence")
def _concat(node: SourceNode) -> Value:
    items, axis = _items(node), node.attributes.pop("axis")
    if node.attributes.pop("new_axis", 0):
        items = [node.unsqueeze(x, axis) for x in items]
    return node.emit(Concat(axis), *items)


@translates("SplitToSequence")
def _split(node: SourceNode) -> Value:
    x, sizes = node.input(0), node.optional_input(1)
    axis, keeps_axis = node.attributes.pop("axis", 0), node.attributes.pop("keepdims", 1) or sizes
    if sizes and sizes.rank != 0:
        count = sizes.shape[0] if sizes.shape else None
        if not isinstance(count, int) or not 0 < count <= MAX_LIST:
            raise NotSupportedError(f"a number of parts that is not fixed, or over {MAX_LIST:,}")
        return TensorList(node.emit_all(Split(axis=axis, num_outputs=count), [x, sizes]))
    size = node.cast(sizes, np.int64) if sizes else ints(1)
    if size.array is not None and size.array.item() < 1:
        raise OperandError(f"cannot split into parts of size {size.array.item()}")

    def pick(reader: Emitter, position: int) -> Value:
        if not keeps_axis:
            return reader.emit(Gather(axis), x, ints(position))
        start, end = (reader.emit(Mul(), size, ints([position + n])) for n in (0, 1))
        return reader.emit(Slice(), x, start, end, ints([axis]))

    length = None if x.shape is None else x.shape[resolve_axis(axis, len(x.shape))]
    if isinstance(length, int) and size.array is not None and length <= MAX_LIST:
        count = -(-length // size.array.item())
        return TensorList([pick(node, position) for position in range(count)])
    return TensorList(None, pick)


@translates("Optional", "OptionalGetElement")
def _optional(node: SourceNode) -> Value:
    """An optional that has an element is that element."""
    if not node.optional_input(0):
        raise NotSupportedError("an empty optional")
    node.attributes.pop("type", None)
    return node.input(0)


@translates("OptionalHasElement")
def _has_element(node: SourceNode) -> Value:
    return constant(node.optional_input(0) is not None)
