"""From a graph to a program and its signature."""

from __future__ import annotations

from collections import defaultdict

from trilane.runtime.tensors import Signature, TensorSpec
from trilane.workers.compute.graph import Graph, Node, Value
from trilane.workers.compute.ops.elementwise import Elementwise
from trilane.workers.compute.ops.movement import Transpose
from trilane.workers.compute.ops.views import Identity
from trilane.workers.compute.ops.windows import Windowed
from trilane.workers.compute.program import Input, Program, Step, Tie
from trilane.workers.compute.shapes import Unknown

_BEFORE_TRANSPOSE: dict[tuple[tuple[int, ...], str | None], str] = {
    ((0, 2, 3, 1), "NHWC"): "NCHW",
    ((0, 3, 1, 2), "NCHW"): "NHWC",
}


def lower(graph: Graph) -> Program:
    nodes = graph.nodes()
    outputs = [value for _, value in graph.outputs]
    slots = {value: slot for slot, value in enumerate(graph.inputs.values())}
    constants = {}
    for value in [*(value for node in nodes for value in node.inputs), *outputs]:
        if value and not value.node and value not in slots:
            assert value.array is not None
            slots[value] = len(slots)
            constants[slots[value]] = value.array
    steps = []
    for node in nodes:
        results = range(len(slots), len(slots) + len(node.outputs))
        slots.update(zip(node.outputs, results, strict=True))
        operands = tuple(slots[value] if value else None for value in node.inputs)
        steps.append(Step(node.op, operands, tuple(results), node.sources))
    return Program(
        inputs=[Input(name, value.dtype, _public(value)) for name, value in graph.inputs.items()],
        ties=_ties(graph),
        constants=constants,
        steps=steps,
        outputs=[slots[value] for value in outputs],
        dtypes=[value.dtype for value in slots],
    )


def signature(graph: Graph) -> Signature:
    """Output shapes are inferred. What a file declares for them is often stale, so is not used."""
    layouts = _layouts(graph.nodes())
    inputs = graph.inputs.items()
    return Signature(
        tuple(TensorSpec(name, _public(x), x.dtype, layouts.get(x)) for name, x in inputs),
        tuple(TensorSpec(name, _public(x), x.dtype) for name, x in graph.outputs),
    )


def _public(value: Value) -> tuple[int | None, ...] | None:
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else None for dim in value.shape)


def _ties(graph: Graph) -> list[Tie]:
    """The compiler took these dimensions to be equal, so each run has to check that they are."""
    sharing = defaultdict(list)
    for index, value in enumerate(graph.inputs.values()):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, Unknown):
                sharing[axis, dim].append(index)
    return [Tie(axis, tuple(tied)) for (axis, _), tied in sharing.items() if len(tied) > 1]


def _layouts(nodes: list[Node]) -> dict[Value, str]:
    """Trace images back from the convolutions and pools, through any preprocessing."""
    layouts: dict[Value, str] = {}
    for node in reversed(nodes):
        layout = layouts.get(node.outputs[0])
        images = node.inputs[:1]
        if isinstance(node.op, Windowed):
            layout = "NHWC"
        elif isinstance(node.op, Transpose):
            layout = _BEFORE_TRANSPOSE.get((node.op.order(4), layout))
        elif isinstance(node.op, Elementwise | Identity):
            images = node.inputs
        else:
            continue
        if layout:
            layouts.update((image, layout) for image in images if image and image.rank == 4)
    return layouts
