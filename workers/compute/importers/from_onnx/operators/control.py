"""Translators for ``If``, ``Loop`` and ``Scan``."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ValueInfoProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import (
    RefusedWithinError,
    SourceNode,
    translates,
)
from trilane.workers.compute.importers.from_onnx.open_sequences import Appended, Collected
from trilane.workers.compute.importers.from_onnx.order import stored_names
from trilane.workers.compute.importers.from_onnx.scope import Scope, TensorList
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ir.loops import Iteration, emit_loop
from trilane.workers.compute.ops.structure.branches import Gate, Merge, holds
from trilane.workers.compute.ops.structure.movement import Shape, Slice
from trilane.workers.compute.shapes import OperandError, resolve_axis


def _formal_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    stored = set(stored_names(graph))
    return [info for info in graph.input if info.name not in stored]


def _read(
    node: SourceNode,
    graph: GraphProto,
    values: Sequence[Value],
    scope: Scope,
    sequences: Container[int] = (),
) -> list[Value | None]:
    """Translate a graph within a node, on these inputs.

    Only its outputs at the positions ``sequences`` may be sequences.
    """
    names = [info.name for info in _formal_inputs(graph)]
    if not len(set(names)) == len(names) == len(values):
        raise OperandError(f"has a graph of {len(names)} inputs, where {len(values)} are given")
    results = node.read_graph(graph, dict(zip(names, values, strict=True)), scope)
    if any(isinstance(x, TensorList) for i, x in enumerate(results) if i not in sequences):
        raise NotSupportedError("a sequence as a result")
    return results


@translates("If")
def _if(node: SourceNode) -> Sequence[Value]:
    """If the condition is a constant, only the branch taken is read.

    Otherwise a branch that cannot be computed is a fault only of the runs that take it.
    """
    condition, count = node.input(0), node.output_count
    graphs = {True: node.attributes.pop("then_branch"), False: node.attributes.pop("else_branch")}
    if any(len(graph.output) < count for graph in graphs.values()):
        raise OperandError("has a branch with too few outputs")
    if condition.array is not None:
        taken = graphs[holds(condition.meta)]
        return RefusedWithinError.check(_read(node, taken, [], Scope(node.scope))[:count])
    branches, fault = {}, ""
    for truth, graph in graphs.items():
        try:
            branches[truth] = _read(node, graph, [], node.scope.branch(node, condition, truth))
        except InvalidModelError as error:
            if fault:
                raise
            fault = f"takes a branch in which {error}"
    sides = [RefusedWithinError.check(results[:count]) for results in branches.values()]
    if fault:
        (sound,) = branches
        return [node.emit_exactly(Gate(sound, fault), [condition, x])[0] for x in sides[0]]
    return [node.emit(Merge(), condition, a, b) for a, b in zip(*sides, strict=True)]


def _as_declared(node: SourceNode, scalar: Value, info: ValueInfoProto) -> Value:
    """Give a scalar one axis, if a body declares it so."""
    return node.reshape(scalar, 1) if info.type.tensor_type.shape.dim else scalar


@translates("Loop")
def _loop(node: SourceNode) -> Sequence[Value]:
    """As in onnxruntime, the body's condition counts even if the node has none.

    A sequence must start empty and gain one item in each iteration. It is not carried, since the
    loop can collect those items and their shapes.
    """
    graph = node.attributes.pop("body")
    initial = [node.input(position) for position in range(2, len(node.inputs))]
    formal = _formal_inputs(graph)
    if len(formal) < 2 or len(graph.output) <= len(initial):
        raise OperandError("has a body without a count, a condition or a carried value")
    lists = {i: x for i, x in enumerate(initial) if isinstance(x, TensorList)}
    if any(x.tensors or type(x) is not TensorList for x in lists.values()):
        raise NotSupportedError("a sequence that does not start empty")
    tensors = [x for i, x in enumerate(initial) if i not in lists]
    items: list[Value] = []

    def body(number: Value, carried: Sequence[Value]) -> Iteration:
        first = _as_declared(node, number, formal[0]), _as_declared(node, constant(True), formal[1])
        empty = {i: Appended() for i in lists}
        given = *first, *_among(carried, empty)
        goes_on, *results = RefusedWithinError.check(
            _read(node, graph, given, Scope(node.scope), {1 + i for i in lists})
        )
        items[:] = (_only_new_item(x, results[i]) for i, x in empty.items())
        results = [x for i, x in enumerate(results) if i not in lists]
        shapes = (node.emit(Shape(), x) for x in items)
        flat = [node.reshape(x, -1) for x in items]
        return Iteration(
            goes_on, results[: len(tensors)], [*results[len(tensors) :], *shapes], flat
        )

    begins = node.scope.gated(node.optional_input(1) or constant(True))
    results = emit_loop(node, begins, tensors, body, most=node.optional_input(0)) or ()
    count = len(results) - 2 * len(items)
    collected = map(Collected, results[count + len(items) :], results[count:], items)
    return _among(results[:count], dict(zip(lists, collected, strict=True)))


def _among(values: Sequence[Value], placed: Mapping[int, Value]) -> list[Value]:
    """Put values among others, each at its own position."""
    rest = iter(values)
    return [placed.get(i) or next(rest) for i in range(len(values) + len(placed))]


def _only_new_item(before: Appended, after: Value) -> Value:
    if isinstance(after, Appended) and after.origin is before.origin and len(after.tensors) == 1:
        return after.tensors[0]
    raise NotSupportedError("a sequence that does not gain one item in each iteration")


@translates("Scan")
def _scan(node: SourceNode) -> Sequence[Value]:
    if node.opset < 9:
        raise NotSupportedError("the batch axis of opset 8")
    graph, scanned = node.attributes.pop("body"), node.attributes.pop("num_scan_inputs")
    inputs = [node.input(position) for position in range(len(node.inputs))]
    count = len(inputs) - scanned
    if not 0 <= count < len(inputs) or len(graph.output) < count:
        raise OperandError(f"cannot scan {scanned} of its {len(inputs)} inputs with this body")
    rows = [
        _flipped(node, _move_axis(node, x, axis, 0), backwards)
        for x, (axis, backwards) in zip(inputs[count:], _ways(node, "input", scanned), strict=True)
    ]
    ways = _ways(node, "output", len(graph.output) - count)

    def body(number: Value, given: Sequence[Value]) -> Iteration:
        results = RefusedWithinError.check(_read(node, graph, given, Scope(node.scope)))
        return Iteration(constant(True), results[:count], results[count:])

    begins = node.scope.gated(constant(True))
    results = emit_loop(node, begins, inputs[:count], body, sliced=rows) or ()
    stacks = (
        _move_axis(node, _flipped(node, x, backwards), 0, axis)
        for x, (axis, backwards) in zip(results[count:], ways, strict=True)
    )
    return [*results[:count], *stacks]


def _ways(node: SourceNode, side: str, count: int) -> list[tuple[int, int]]:
    """Return the axis and the direction of each of a scan's inputs or outputs."""
    axes, directions = (
        node.attributes.pop(f"scan_{side}_{x}", [0] * count) for x in ("axes", "directions")
    )
    if not len(axes) == len(directions) == count:
        raise OperandError(f"needs an axis and a direction for each of {count} scanned {side}s")
    return list(zip(axes, directions, strict=True))


def _move_axis(node: SourceNode, x: Value, source: int, target: int) -> Value:
    if source == target:
        return x
    order = list(range(rank := rank_of(x)))
    order.insert(resolve_axis(target, rank), order.pop(resolve_axis(source, rank)))
    return node.transpose(x, *order)


def _flipped(node: SourceNode, x: Value, backwards: int) -> Value:
    """Reverse the first axis, if the direction is backwards."""
    bounds = -1, np.iinfo(np.int64).min, 0, -1
    return node.emit(Slice(), x, *(ints([n]) for n in bounds)) if backwards else x
