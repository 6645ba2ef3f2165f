"""The compiler's rewrites of a graph. None is needed for a right answer."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.graph import Graph
from trilane.workers.compute.passes import epilogues, layout, patterns, simplify, weights
from trilane.workers.compute.passes.rewrite import rewrite


@np.errstate(all="ignore")
def optimise(graph: Graph) -> Graph:
    fold = simplify.FoldConstants(graph)
    graph = rewrite(graph, simplify.drop_identity, fold, simplify.fix_reshape, simplify.fix_clip)
    graph = rewrite(graph, patterns.fuse_patterns)
    graph = rewrite(
        graph,
        layout.merge_transposes,
        layout.sink_past_elementwise,
        layout.sink_past_reduction,
    )
    graph = rewrite(
        graph,
        epilogues.use_linear,
        epilogues.fuse_scale_or_shift,
        epilogues.fuse_residual,
        epilogues.fuse_activation,
    )
    return rewrite(graph, fold, weights.use_winograd)
