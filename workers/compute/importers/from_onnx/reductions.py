"""Translators for the reductions that are made of others."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Abs, Pow
from trilane.workers.compute.ops.arithmetic.reductions import ReduceSum
from trilane.workers.compute.shapes import OperandError


@translates("GlobalLpPool")
def _global_lp_pool(node: SourceNode) -> Value:
    x, power = node.input(0), node.attributes.pop("p", 2)
    if power == 0:
        raise OperandError("has no norm of order 0")
    wide, spatial = np.promote_types(x.dtype, np.float32), ints(range(2, rank_of(x)))
    powers = node.emit(Pow(), node.emit(Abs(), node.cast(x, wide)), constant(power, wide))
    sums = node.emit(ReduceSum(noop_with_empty_axes=1), powers, spatial)
    return node.cast(node.emit(Pow(), sums, constant(1 / power, wide)), x.dtype)
