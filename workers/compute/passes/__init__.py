"""The compiler's rewrites of a graph. None is needed for a right answer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from trilane.workers.compute.ir.graph import IrGraph
from trilane.workers.compute.ir.lower import signature_of
from trilane.workers.compute.passes import decompose, layout, patterns, simplify, weights
from trilane.workers.compute.passes.rewrite import Budget, Rule, apply_rules

_PASSES: list[list[Rule]] = [
    [simplify.drop_identity, simplify.fold_constants, simplify.fix_reshape, simplify.fix_clip],
    [patterns.fuse_patterns, decompose.decompose_composite],
    [
        simplify.fold_constants,
        layout.merge_transposes,
        layout.sink_past_elementwise,
        layout.sink_past_listed_axes,
        layout.sink_past_reduction,
        layout.sink_past_reshape,
    ],
    [simplify.fold_constants, weights.use_linear, weights.fuse_scale_or_shift],
]


def optimise(graph: IrGraph) -> IrGraph:
    refined = refine_shapes(graph)
    return rewrite_graph(replace(refined, signature=signature_of(refined)), _PASSES[1:])


def refine_shapes(graph: IrGraph) -> IrGraph:
    """Only as much as can tell more about the outputs."""
    return rewrite_graph(graph, _PASSES[:1])


@np.errstate(all="ignore")
def rewrite_graph(graph: IrGraph, passes: list[list[Rule]]) -> IrGraph:
    budget = Budget(graph)
    for rules in passes:
        graph = apply_rules(graph, rules, budget)
    return replace(graph, budget_bytes=budget.most)
