"""Estimates, from a graph alone, how much of its work native kernels would do."""

from __future__ import annotations

import math

from trilane.workers.compute.ir.graph import Node, Value
from trilane.workers.compute.native.lowering.selection import Selection
from trilane.workers.compute.ops.arithmetic.spectra import DFT, Frames
from trilane.workers.compute.ops.layers.attention import FusedAttention
from trilane.workers.compute.ops.layers.conv import Convolution
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.einsum import Einsum
from trilane.workers.compute.ops.layers.integers import IntegerMatMul
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul
from trilane.workers.compute.ops.layers.recurrent import Recurrent
from trilane.workers.compute.ops.structure.branches import Route
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.loops import LoopEnd, LoopStart
from trilane.workers.compute.ops.structure.views import View

_TYPICAL_SIZE = 64
"""The size assumed for a dynamic dimension or a loop. The first axis, the batch, is taken as 1."""
_PER_ELEMENT = 8
"""Reading or writing an element takes about as long as this many multiply-adds in a product."""
_PER_ITERATION = 500_000
"""The runner's Python takes about as long as this many for each iteration of a loop."""
_AS_FAST = DFT | Frames
"""These count as native, since their numpy kernels are no slower than the other engines' own."""


def native_share(selection: Selection) -> float:
    """Estimate the share from 0 to 1. A graph that computes nothing counts as all native."""
    total, native, repeats = 0, 0, 1
    for node in selection.nodes:
        if isinstance(node.op, LoopStart):
            repeats *= _TYPICAL_SIZE
            total += repeats * _PER_ITERATION
        elif isinstance(node.op, LoopEnd):
            repeats //= _TYPICAL_SIZE
        elif node not in selection.precomputed and not isinstance(node.op, View | Route):
            total += (work := repeats * _work(node))
            native += work * (selection.is_native(node) or isinstance(node.op, _AS_FAST))
    return native / total if total else 1


def _sizes(value: Value | None) -> list[int]:
    shape = (None,) * 3 if value is None or value.shape is None else value.shape
    return [n if isinstance(n, int) else _TYPICAL_SIZE if i else 1 for i, n in enumerate(shape)]


def _work(node: Node) -> int:
    """Estimate the work of a node, in multiply-adds."""
    op, operands = node.op, [_sizes(x) for x in node.inputs if x]
    results = sum(math.prod(_sizes(x)) for x in node.outputs)
    largest = 0 if isinstance(op, Gather) else max(map(math.prod, operands), default=0)
    depth = 0
    if isinstance(op, Convolution | ConvTranspose | Recurrent):
        depth = math.prod(operands[1]) // max(_sizes(node.outputs[0])[-1], 1)
    elif isinstance(op, MatMul | Linear | IntegerMatMul | Einsum):
        depth = math.prod(operands[0][-1:])
    elif isinstance(op, FusedAttention):
        depth = 2 * operands[1][1 + op.heads_first[0]]
    return results * depth + _PER_ELEMENT * max(results, largest)
