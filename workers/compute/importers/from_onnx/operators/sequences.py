"""Translators for sequences and optionals within a graph, which cost nothing in a run.

PyTorch exports ``split``, ``chunk`` and ``unbind`` as a sequence from which it picks by constant
positions. The importer follows such sequences itself. Those whose length only a run can tell are in
``open_sequences``, and allow less.
"""

from __future__ import annotations

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.open_sequences import Appended, Collected, Parts
from trilane.workers.compute.importers.from_onnx.scope import TensorList
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_LIST
from trilane.workers.compute.ops.structure.movement import Concat, Split
from trilane.workers.compute.shapes import OperandError, resolve_axis


def _sequence(node: SourceNode) -> TensorList:
    if not isinstance(sequence := node.input(0), TensorList):
        raise OperandError("needs a sequence, got a tensor")
    return sequence


def _items(node: SourceNode) -> list[Value]:
    if type(sequence := _sequence(node)) is not TensorList:
        raise NotSupportedError("a sequence whose length depends on the run")
    return list(sequence.tensors)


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
    sequence, at = _sequence(node), node.optional_input(2)
    items = list(sequence.tensors) if isinstance(sequence, Appended) and not at else _items(node)
    if len(items) >= MAX_LIST:
        raise NotSupportedError(f"a sequence of over {MAX_LIST:,} tensors")
    items.insert(_position(at, len(items), inserting=True) if at else len(items), node.input(1))
    return sequence.with_tensors(items)


@translates("SequenceErase")
def _erase(node: SourceNode) -> Value:
    items = _items(node)
    del items[_position(node.optional_input(1) or ints(-1), len(items))]
    return TensorList(items)


@translates("SequenceLength")
def _length(node: SourceNode) -> Value:
    sequence = _sequence(node)
    if isinstance(sequence, Parts | Collected):
        return sequence.length(node)
    return ints(len(_items(node)))


@translates("SequenceAt")
def _at(node: SourceNode) -> Value:
    sequence, at = _sequence(node), node.input(1)
    if isinstance(sequence, Parts):
        return sequence.item(node, node.reshape(node.cast(at, np.int64)))
    items = _items(node)
    return items[_position(at, len(items))]


@translates("ConcatFromSequence")
def _concat(node: SourceNode) -> Value:
    axis, on_new_axis = node.attributes.pop("axis"), bool(node.attributes.pop("new_axis", 0))
    if isinstance(sequence := _sequence(node), Collected):
        return sequence.joined(node, axis, on_new_axis=on_new_axis)
    items = [node.unsqueeze(x, axis) if on_new_axis else x for x in _items(node)]
    return node.emit(Concat(axis), *items)


@translates("SplitToSequence")
def _split(node: SourceNode) -> Value:
    """As in onnxruntime, ``keepdims`` counts for a size of 1 too, which is PyTorch's ``unbind``."""
    x, sizes = node.input(0), node.cast(node.optional_input(1) or ints(1), np.int64)
    axis, keeps_axis = node.attributes.pop("axis", 0), node.attributes.pop("keepdims", 1)
    if not keeps_axis and not rank_of(sizes):
        if sizes.array is None:
            raise NotSupportedError("keepdims=0 with a size that the model computes")
        keeps_axis = sizes.array != 1
    parts = Parts(x, sizes, axis, bool(keeps_axis or rank_of(sizes)))
    if rank_of(sizes):
        count = sizes.meta.shape[0]
        if isinstance(count, int) and 0 < count <= MAX_LIST:
            return TensorList(node.emit_all(Split(axis=axis, num_outputs=count), [x, sizes]))
        return parts
    if sizes.array is not None and sizes.array.item() < 1:
        raise OperandError(f"cannot split into parts of size {sizes.array.item()}")
    length = None if x.shape is None else x.shape[resolve_axis(axis, len(x.shape))]
    if isinstance(length, int) and sizes.array is not None and length <= MAX_LIST:
        count = -(-length // sizes.array.item())
        return TensorList(parts.item(node, ints(position)) for position in range(count))
    return parts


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
