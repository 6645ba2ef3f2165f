"""Translators for the operators that find, pick or overwrite elements."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.emitter import Emitter, ints
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Shape, Slice
from trilane.workers.compute.ops.structure.scattering import ScatterElements
from trilane.workers.compute.ops.structure.selection import CountNonZero, FindDistinct, FindNonZero


def non_zero(emitter: Emitter, x: Value) -> Value:
    """List the coordinates of the elements that are not zero, with a row for each axis."""
    return emitter.emit(FindNonZero(), x, emitter.emit(CountNonZero(), x))


def _along_axis(node: SourceNode) -> tuple[Value, int]:
    """Return the first input and the axis to work on. Without an axis, the input is flattened."""
    axis = node.attributes.pop("axis", None)
    return (node.reshape(node.input(0), -1), 0) if axis is None else (node.input(0), axis)


@translates("NonZero")
def _non_zero(node: SourceNode) -> Value:
    return non_zero(node, node.input(0))


@translates("Compress")
def _compress(node: SourceNode) -> Value:
    x, axis = _along_axis(node)
    size = node.emit(Gather(), node.emit(Shape(), x), ints([axis]))
    condition = node.emit(Slice(), node.reshape(node.input(1), -1), ints([0]), size)
    return node.emit(Gather(axis), x, node.squeeze(non_zero(node, condition), 0))


@translates("Unique")
def _unique(node: SourceNode) -> Sequence[Value]:
    x, axis = _along_axis(node)
    search = FindDistinct(axis, 1 if node.attributes.pop("sorted", 1) == 1 else 0)
    firsts, inverse, counts, length = node.emit_all(search, [x])
    firsts, counts = (node.emit(Slice(), room, ints([0]), length) for room in (firsts, counts))
    return [node.emit(Gather(axis), x, firsts), firsts, inverse, counts]


@translates("Scatter")
def _scatter(node: SourceNode) -> Value:
    return node.emit(node.operator(ScatterElements), *node.inputs)
