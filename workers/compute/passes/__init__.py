"""The compiler's rewrites of a graph. None is needed for a right answer."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.graph import Graph
from trilane.workers.compute.passes import epilogues, layout, patterns, simplify, weights
from trilane.workers.compute.passes.rewrite import Budget, Rule, apply_rules

_PASSES: list[list[Rule]] = [
    [simplify.drop_identity, simplify.fold_constants, simplify.fix_reshape, simplify.fix_clip],
    [patterns.fuse_patterns],
    [
        layout.merge_transposes,
        layout.sink_past_elementwise,
        layout.sink_past_listed_axes,
        layout.sink_past_reduction,
    ],
    [epilogues.defer_relu],
    [
        epilogues.use_linear,
        epilogues.fuse_scale_or_shift,
        epilogues.fuse_residual,
        epilogues.fuse_activation,
    ],
    [simplify.fold_constants, weights.use_winograd],
    [weights.use_panels],
]


def optimise(graph: Graph) -> Graph:
    return _apply(graph, _PASSES)


def settle_shapes(graph: Graph) -> Graph:
    """Only as much as can tell more about the outputs."""
    return _apply(graph, _PASSES[:1])


@np.errstate(all="ignore")
def _apply(graph: Graph, passes: list[list[Rule]]) -> Graph:
    budget = Budget(graph)
    for rules in passes:
        graph = apply_rules(graph, rules, budget)
    return graph
