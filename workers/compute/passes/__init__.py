"""The compiler's rewrites of an ``IrGraph``.

They make a model faster, and none is needed to run it.

A pass is a list of rules, and a rule is a function that may replace one node (see ``rewrite``).
This package may import ``ir`` and ``ops``.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from trilane.workers.compute.ir.graph import IrGraph
from trilane.workers.compute.ir.lower import signature_of
from trilane.workers.compute.passes import (
    attention,
    decompose,
    duplicates,
    layout,
    patterns,
    simplify,
    tables,
    weights,
)
from trilane.workers.compute.passes.rewrite import Budget, Rule, apply_rules

_FIRST_PASS: list[Rule] = [
    simplify.drop_identity,
    duplicates.fold_once,
    attention.transpose_stack,
    simplify.fix_reshape,
    simplify.fix_clip,
]
_LATER_PASSES: list[list[Rule]] = [
    [patterns.fuse_patterns, attention.fuse_attention, decompose.decompose_composite],
    [duplicates.fold_once, *duplicates.RULES],
    [
        duplicates.fold_once,
        attention.share_heads,
        layout.merge_transposes,
        layout.sink_past_elementwise,
        layout.sink_past_listed_axes,
        layout.sink_past_reduction,
        layout.sink_past_reshape,
        layout.sink_past_normalisation,
    ],
    [
        simplify.drop_identity,
        duplicates.fold_once,
        attention.read_cache_in_place,
        attention.fuse_rotation,
        weights.use_linear,
        weights.fuse_scale_or_shift,
        tables.tabulate,
    ],
]


def optimise(graph: IrGraph) -> IrGraph:
    """Run every pass. The signature is fixed after the first, which may tell more about shapes."""
    refined = refine_shapes(graph)
    return rewrite_graph(replace(refined, signature=signature_of(refined)), _LATER_PASSES)


def refine_shapes(graph: IrGraph) -> IrGraph:
    """Run only the first pass, whose folding can tell more about the shapes of the outputs."""
    return rewrite_graph(graph, [_FIRST_PASS])


@np.errstate(all="ignore")
def rewrite_graph(graph: IrGraph, passes: list[list[Rule]]) -> IrGraph:
    """Apply these passes in order, within the graph's budget for constants."""
    budget = Budget(graph)
    for rules in passes:
        graph = apply_rules(graph, rules, budget)
    return replace(graph, budget_bytes=budget.most)
