"""Finds the outputs of an ONNX graph whose rank follows that of what is given for a scalar."""

from __future__ import annotations

import functools
import operator

from onnx import GraphProto

from trilane.runtime.protocol.records import MAX_TENSORS
from trilane.workers.compute.importers.from_onnx.tensors import text
from trilane.workers.compute.ops.arithmetic.elementwise import Elementwise
from trilane.workers.compute.ops.base import OPERATORS, Operator

_ONLY_THE_FIRST = "CastLike", "Clip", "Dropout", "Expand", "Identity", "PRelu"
"""These pass on the axes of their first input, and of no other."""


def broadcast_scalars(graph: GraphProto) -> dict[str, list[str]]:
    """Name, for each output that has any, the scalar inputs that reach it element by element."""
    shapes = ((info.name, info.type.tensor_type) for info in graph.input[:MAX_TENSORS])
    scalars = [name for name, x in shapes if x.HasField("shape") and not x.shape.dim]
    masks = {name: 1 << bit for bit, name in enumerate(scalars)}  # which of them reach a tensor
    for node in graph.node if scalars else ():
        if node.op_type in _ONLY_THE_FIRST:
            inputs = node.input[:1]
        elif node.op_type in ("Mean", "Sum") or _is_elementwise(node.op_type):
            inputs = node.input[:]
        else:
            continue
        mask = functools.reduce(operator.or_, (masks.get(name, 0) for name in inputs), 0)
        masks |= dict.fromkeys(node.output, mask)
    return {
        text(info.name): [text(name) for bit, name in enumerate(scalars) if mask >> bit & 1]
        for info in graph.output[:MAX_TENSORS]
        if (mask := masks.get(info.name, 0))
    }


def _is_elementwise(name: str) -> bool:
    return issubclass(OPERATORS.get(name, Operator), Elementwise)
