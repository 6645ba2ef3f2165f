"""Translators for the operators that find, pick, mark or overwrite elements."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.importers.from_onnx.tensors import element_type
from trilane.workers.compute.ir.emitter import Emitter, ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.bits import BitCast
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Expand, Shape, Slice, Trilu
from trilane.workers.compute.ops.structure.scattering import ScatterElements
from trilane.workers.compute.ops.structure.selection import CountNonZero, FindDistinct, FindNonZero
from trilane.workers.compute.ops.structure.views import Flatten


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


@translates("Hardmax")
def _hardmax(node: SourceNode) -> Value:
    x = node.input(0)
    if node.opset >= 13:
        return node.emit(node.operator(), x)
    rows = node.emit(Flatten(node.attributes.pop("axis", 1)), x)
    return node.reshape_like(node.emit(node.operator(), rows), x)


@translates("EyeLike")
def _eye_like(node: SourceNode) -> Value:
    x, diagonal = node.input(0), ints(node.attributes.pop("k", 0))
    dtype = element_type(node.attributes.pop("dtype")) if "dtype" in node.attributes else x.dtype
    ones = node.emit(Expand(), constant(1, dtype), node.emit(Shape(), x))
    return node.emit(Trilu(upper=0), node.emit(Trilu(upper=1), ones, diagonal), diagonal)


@translates("BitCast")
def _bit_cast(node: SourceNode) -> Value:
    node.attributes["to"] = element_type(node.attributes["to"]).name
    return node.emit_exactly(node.operator(BitCast), node.inputs)[0]


@translates("Slice")
def _slice(node: SourceNode) -> Sequence[Value]:
    node.attributes["open_ended"] = True
    return same_name(node)
