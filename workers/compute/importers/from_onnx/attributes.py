"""Reads a node's attributes, and checks the node against the specification."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.functions import domain_of
from trilane.workers.compute.importers.from_onnx.tensors import read_sparse, read_tensor, text
from trilane.workers.compute.shapes import OperandError

_PLAIN = {
    AttributeProto.AttributeType.Value(kind + s)
    for kind in ("INT", "FLOAT", "STRING")
    for s in ("", "S")
}
_EARLY_IN_ONNXRUNTIME = {"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"}
"""onnxruntime has these operators in opsets that are older than they are."""


def read_attributes(node: NodeProto, external_files: Mapping[str, memoryview]) -> dict[str, Any]:
    return {text(x.name): _value(x, external_files) for x in node.attribute}


def _value(attribute: AttributeProto, external_files: Mapping[str, memoryview]) -> Any:
    if attribute.ref_attr_name:
        raise OperandError("refers to a function's attribute, outside any function")
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t, external_files)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return read_sparse(attribute.sparse_tensor, external_files)
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return list(map(text, value))
    return text(value) if isinstance(value, bytes) else value


def check_plain(node: NodeProto) -> None:
    """Refuse a node that has any attribute but numbers and text."""
    for attribute in node.attribute:
        if attribute.type not in _PLAIN:
            raise NotSupportedError(f"attribute {text(attribute.name)}: no number or text")


def check_node(node: NodeProto, opset: int) -> None:
    """Check a node's inputs, outputs and attributes, as far as the specification knows them."""
    domain = domain_of(node)
    if not onnx.defs.has(node.op_type, domain):
        check_plain(node)
        return
    if not onnx.defs.has(node.op_type, opset, domain):
        if node.op_type not in _EARLY_IN_ONNXRUNTIME:
            raise OperandError(f"does not exist in opset {opset}")
        opset = 17
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise OperandError(f"cannot take {len(node.input)} inputs in opset {opset}")
    for position, (formal, name) in enumerate(zip(schema.inputs, node.input, strict=False)):
        if not name and formal.option == onnx.defs.OpSchema.FormalParameterOption.Single:
            raise OperandError(f"lacks input {position}")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise OperandError(f"cannot give {len(node.output)} outputs")
    _check_attributes(node, schema.attributes, opset)


def _check_attributes(node: NodeProto, known: Mapping[str, Any], opset: int) -> None:
    for attribute in node.attribute:
        if attribute.name not in known:
            raise NotSupportedError(f"attribute {text(attribute.name)} in opset {opset}")
        if attribute.type != known[attribute.name].type.value:
            raise OperandError(f"has the wrong type for attribute {attribute.name}")
    given = {attribute.name for attribute in node.attribute}
    for name, declared in known.items():
        if declared.required and name not in given:
            raise OperandError(f"lacks attribute {name}")
