"""Decides which nodes of a graph run as native code, and makes the program that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trilane.workers.compute.ir.graph import IrGraph, Node, Value
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.ir.program import Program
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.formula import apply_formula
from trilane.workers.compute.native.kernels.movement import copy
from trilane.workers.compute.native.kernels.sharing import assist
from trilane.workers.compute.native.kernels.walker import perform, walk
from trilane.workers.compute.native.lowering import families, fusion  # noqa: F401
from trilane.workers.compute.native.lowering.bands import join_in_bands
from trilane.workers.compute.native.lowering.preparation import prepare
from trilane.workers.compute.native.lowering.registry import (
    Family,
    Module,
    StepDraft,
    assumed_dims,
    family_for,
    shape_of,
)
from trilane.workers.compute.native.steps.elementwise import Map
from trilane.workers.compute.native.target import Target
from trilane.workers.compute.native.vector.control import Extent
from trilane.workers.compute.passes.rewrite import Budget, sources_of
from trilane.workers.compute.shapes import is_small, product


class Selection:
    """A graph, prepared for native kernels, and the nodes that those can compute."""

    def __init__(self, graph: IrGraph) -> None:
        self.graph = prepare(graph)
        self.nodes = self.graph.nodes()
        self.precomputed = _shape_arithmetic(self.nodes)
        ranked = [node for node in self.nodes if node not in self.precomputed and _has_shapes(node)]
        self.elementwise = set(filter(fusion.has_function, ranked))
        self.families = {node: family for node in ranked if (family := family_for(node))}

    def is_native(self, node: Node) -> bool:
        return node in self.elementwise or node in self.families

    @np.errstate(all="ignore")
    def compile(self, target: Target) -> Program:
        """Fuse the nodes into steps, generate their kernels, and return the program."""
        module, budget = Module(target), Budget(self.graph)
        for kernel in (walk, copy, assist, perform):  # library.py relies on this order.
            module.number(kernel())
        outputs = {value for _, value in self.graph.outputs}
        groups = fusion.find_groups(self.nodes, outputs, self.elementwise, self.families)
        by_root, heads = {g.members[0]: g for g in groups}, {g.head for g in groups}
        steps = []
        for node in self.nodes:
            group = by_root.get(node)
            if node in heads or (node in self.elementwise and not group):
                continue  # It is part of a later step.
            head = group.head if group else node
            if head and head in self.families and module.packed_bytes <= budget.most:
                steps.append(_headed_step(module, head, self.families[head], group))
            else:
                steps += filter(None, (head, _formula_step(module, group) if group else None))
        program = lower(self.graph, list(join_in_bands(steps, outputs)))
        return replace(program, code=assemble(module.kernels, target))


def _has_shapes(node: Node) -> bool:
    """Whether all a node's ranks are known, and its results are not all known to be empty."""
    ranked = all(x.shape is not None for x in (*node.inputs, *node.outputs) if x)
    return ranked and not all(0 in shape_of(x) for x in node.outputs)


def _shape_arithmetic(nodes: Sequence[Node]) -> set[Node]:
    """Find the nodes that a plan computes once with numpy, as they depend only on shapes."""
    known: set[Node] = set()
    for node in nodes:
        is_fixed = all(x.array is not None or x.node in known for x in node.inputs if x)
        if not node.op.reads_data or (is_fixed and not node.op.varies):
            known.add(node)
    precomputed, deciding = set(), set[Value | None]()
    for node in reversed(nodes):
        decides = not deciding.isdisjoint(node.outputs)
        if node in known and (decides or all(is_small(x.shape) for x in node.outputs)):
            precomputed.add(node)
        everything = decides and node in known and node.op.reads_data
        deciding.update(
            x for i, x in enumerate(node.inputs) if everything or node.op.operand(i).decides_shape
        )
    return precomputed


def _headed_step(module: Module, head: Node, family: Family, group: fusion.Group | None) -> Node:
    """Build the step of a node that has a kernel, with the group after it as its epilogue."""
    formula, fused, tensors = fusion.as_epilogue(head, group)
    draft, members = StepDraft(module, head, formula), group.members[::-1] if group else []
    spec, results = family.build(draft), (members or [head])[-1].outputs
    inputs = (*draft.inputs, *tensors)
    op = spec.kind(
        head=head.op,
        label=spec.label or head.op.name,
        formula=fused,
        result_types=tuple(x.dtype.name for x in results),
        assumed=assumed_dims(*inputs, results[0]),
        packed=draft.packed,
        **spec.fields,
    )
    return Node(op, inputs, tuple(sources_of([head, *members])), results)


def _formula_step(module: Module, group: fusion.Group) -> Node:
    """Build the step of a group that is no other step's epilogue."""
    formula, fused, tensors, inner = fusion.as_step(group)
    shape, members = shape_of(group.result), group.members[::-1]
    columns = Extent.whole("columns", product(shape[len(shape) - inner :]), module.target.lanes)
    op = Map(
        head=None,
        packed={},
        label="+".join(dict.fromkeys(node.op.name for node in members)),
        formula=fused,
        result_types=(group.result.dtype.name,),
        assumed=assumed_dims(*tensors, group.result),
        inner=inner,
        kernel=module.number(apply_formula(formula, columns)),
    )
    return Node(op, tuple(tensors), tuple(sources_of(members)), (group.result,))
