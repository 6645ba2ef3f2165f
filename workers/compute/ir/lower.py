"""Flattens an ``IrGraph`` into a ``Program``, and works out its signature."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from trilane.runtime.tensors import Quant, Signature, TensorSpec
from trilane.workers.compute.ir.graph import IrGraph, Node, Value
from trilane.workers.compute.ir.image_layouts import trace_layouts
from trilane.workers.compute.ir.program import Program, Step, Tie
from trilane.workers.compute.shapes import Unknown, public_dims


def lower(graph: IrGraph, nodes: Sequence[Node] | None = None) -> Program:
    """Make a program by giving each tensor a numbered slot.

    ``nodes`` take the place of the graph's own nodes, and must compute the same outputs.
    """
    nodes = graph.nodes() if nodes is None else nodes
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
        signature=signature_of(graph),
        ties=_ties(graph),
        constants=constants,
        steps=steps,
        outputs=[slots[value] for value in outputs],
        dtypes=[value.dtype for value in slots],
        variables=graph.variables,
    )


def signature_of(graph: IrGraph) -> Signature:
    """Describe a graph's inputs and outputs, unless its signature is fixed already.

    Output shapes are inferred, since those that a file declares are often stale.
    """
    if graph.signature:
        return graph.signature
    layouts = trace_layouts(graph.nodes())

    def specs(
        values: Iterable[tuple[str, Value]],
        quants: Mapping[str, Quant | None],
        aliases: Mapping[str, Sequence[str]],
    ) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(
                name,
                public_dims(x.shape),
                x.dtype,
                layouts.get(x),
                quants.get(name),
                aliases=aliases.get(name, ()),
            )
            for name, x in values
        )

    inputs = specs(graph.inputs.items(), graph.input_quants, graph.input_aliases)
    return Signature(inputs, specs(graph.outputs, graph.output_quants, graph.output_aliases))


def _ties(graph: IrGraph) -> list[Tie]:
    """Find the inputs that share a dynamic dimension.

    The compiler took their sizes to be equal, so each run has to check that they are.
    """
    sharing = defaultdict(list)
    for index, value in enumerate(graph.inputs.values()):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, Unknown):
                sharing[axis, dim].append(index)
    return [Tie(axis, tuple(tied)) for (axis, _), tied in sharing.items() if len(tied) > 1]
