"""Translators for the activations whose function in the specification falls short."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Elu
from trilane.workers.compute.ops.arithmetic.elementwise import Exp
from trilane.workers.compute.ops.arithmetic.logic import Greater, Less, Where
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


@translates("Shrink")
def _shrink(node: SourceNode) -> Value | Sequence[Value]:
    """For integers, the function drops the fractions of the attributes, and not of the result."""
    if (x := node.input(0)).dtype.kind == "f":
        return node.expand()
    bias, bound = node.attributes.pop("bias", 0), node.attributes.pop("lambd", 0.5)
    real, result = node.cast(x, np.float32), constant(0, np.float32)
    for sign, beyond in ((1, Greater()), (-1, Less())):
        outside = node.emit(beyond, real, constant(sign * bound, np.float32))
        result = node.emit(Where(), outside, node.plus(real, -sign * bias), result)
    return node.cast(result, x.dtype)
