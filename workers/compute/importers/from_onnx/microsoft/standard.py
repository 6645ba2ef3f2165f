"""Lets an operator of onnxruntime's be translated as the standard one that it extends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import helper

from trilane.workers.compute.importers.from_onnx.attributes import check_node
from trilane.workers.compute.importers.from_onnx.node import SourceNode
from trilane.workers.compute.ir.graph import Value

OPSET = 19


def standard_node(
    node: SourceNode,
    op_type: str,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any] | None = None,
    opset: int = OPSET,
) -> SourceNode:
    """Make a node of a standard operator. By default it takes over the remaining attributes."""
    if attributes is None:
        attributes, node.attributes = node.attributes, {}
    given = {name: value for name, value in attributes.items() if value != []}
    proto = helper.make_node(op_type, ["x" if x else "" for x in inputs], ["y"])
    proto.attribute.extend(helper.make_attribute(*item) for item in given.items())
    check_node(proto, opset)
    return replace(
        node, domain="", op_type=op_type, opset=opset, inputs=list(inputs), attributes=given
    )
