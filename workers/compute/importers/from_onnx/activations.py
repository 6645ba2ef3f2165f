"""Translators for the activations whose function in the specification falls short."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Exp
from trilane.workers.compute.ops.arithmetic.logic import Less, Where


@translates("Celu")
def _celu(node: SourceNode) -> Value | Sequence[Value]:
    """The function scales an ``Elu``, which bends the wrong half if the scale is negative."""
    x, alpha = node.input(0), node.attributes.pop("alpha", 1)
    if not alpha < 0:
        return node.expand()
    curve = node.times(node.plus(node.emit(Exp(), node.times(x, 1 / alpha)), -1), alpha)
    return node.emit(Where(), node.emit(Less(), x, constant(0, x.dtype)), curve, x)
