"""Translators for the activations whose function in the specification falls short."""

from __future__ import annotations

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Elu
from trilane.workers.compute.ops.arithmetic.elementwise import Exp
from trilane.workers.compute.ops.arithmetic.logic import Less, Where
from trilane.workers.compute.shapes import OperandError


@translates("Celu")
def _celu(node: SourceNode) -> Value:
    """The function scales an ``Elu``, which bends the wrong half if the scale is negative."""
    x, alpha = node.input(0), node.attributes.pop("alpha", 1)
    if not alpha:
        raise OperandError("has an alpha of 0")
    if alpha > 0:
        return node.times(node.emit(Elu(), node.times(x, 1 / alpha)), alpha)
    curve = node.times(node.plus(node.emit(Exp(), node.times(x, 1 / alpha)), -1), alpha)
    return node.emit(Where(), node.emit(Less(), x, constant(0, x.dtype)), curve, x)
