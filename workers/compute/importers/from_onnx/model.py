"""Reads an ONNX file into an ``IrGraph``, or reports all that the core lacks for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.importers.from_onnx.in_place import ITSELF, without_weights
from trilane.workers.compute.importers.from_onnx.node import (
    SourceNode,
    supported_operators,
    translate,
)
from trilane.workers.compute.importers.from_onnx.order import all_graphs, sort, used_in
from trilane.workers.compute.importers.from_onnx.scope import Scope
from trilane.workers.compute.importers.from_onnx.tensors import (
    element_type,
    external_entries,
    read_tensor,
    text,
)
from trilane.workers.compute.importers.refusals import Refusals
from trilane.workers.compute.ir.graph import IrGraph, Value, constant
from trilane.workers.compute.limits import MAX_NODES
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, Custom, full_name
from trilane.workers.compute.ops.structure.branches import Merge, holds
from trilane.workers.compute.shapes import Dim, OperandError, Unknown, check_limits

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())
"""Later opsets are refused, since they could change what an operator means."""

_DEFAULT_DOMAINS = ("", "ai.onnx")
_PLAIN_ATTRIBUTES = {
    AttributeProto.AttributeType.Value(kind + s)
    for kind in ("INT", "FLOAT", "STRING")
    for s in ("", "S")
}


def parse(data: memoryview, max_nesting: int) -> ModelProto:
    """Parse an ONNX file, and check it against the limits on size and nesting.

    Its large weights stay in ``data``, which ``with_itself`` adds to its external files.
    """
    model = ModelProto()
    try:
        model.ParseFromString(without_weights(data))  # type: ignore[arg-type, unused-ignore]
    except DecodeError:
        starts_well = (
            data[0] == 0x08 and len(data) > 1 and data[1] < 0x20
        )  # ir_version comes first.
        cause = (
            "is truncated, damaged or too deeply nested" if starts_well else "is not ONNX or TFLite"
        )
        raise InvalidModelError(f"the model file {cause}. Download or export it again.") from None
    if not model.graph.output or not model.opset_import:
        raise InvalidModelError(
            "the model file has no graph outputs or no opset: it is truncated, or is not ONNX."
        )
    depths, graphs = zip(*all_graphs(model.graph), strict=True)
    for what in ("node", "initializer", "input", "output"):
        if (count := sum(len(getattr(graph, what)) for graph in graphs)) > MAX_NODES:
            raise InvalidModelError(f"the model has {count:,} {what}s; the limit is {MAX_NODES:,}")
    if (depth := max(depths)) > max_nesting:
        raise InvalidModelError(
            f"the model nests graphs {depth} deep, over the daemon's max_model_nesting of "
            f"{max_nesting}."
        )
    return model


def external_file_names(model: ModelProto) -> list[str]:
    """List the files that hold the model's external data."""
    tensors = []
    for _, graph in all_graphs(model.graph):
        tensors += [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    external = [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]
    return sorted({external_entries(tensor)["location"] for tensor in external} - {ITSELF})


@np.errstate(all="ignore")
def import_model(model: ModelProto, external_files: Mapping[str, memoryview]) -> IrGraph:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    opset = max(versions, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise NotSupportedError(
            f"the model uses ONNX opset {opset}, and the core reads {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}. Convert it with onnx.version_converter."
        )
    if any(graph.sparse_initializer for _, graph in all_graphs(model.graph)):
        raise NotSupportedError("the core does not read sparse initialisers")
    return _Importer(opset, external_files).read(model.graph)


class _Importer:
    """Walks one model's graphs in order of dependency, and translates each node."""

    def __init__(self, opset: int, external_files: Mapping[str, memoryview]) -> None:
        self._opset, self._external_files = opset, external_files
        self._supported = supported_operators()
        self._named_dims: dict[tuple[int, str], Unknown] = defaultdict(Unknown)
        self._refusals = Refusals()

    def read(self, graph: GraphProto) -> IrGraph:
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [info for info in graph.input if info.name not in stored]
        scope = Scope()
        self._read_body(graph, inputs, scope)
        self._refusals.raise_any()
        return IrGraph(
            {text(info.name): scope.need(info.name) for info in inputs},
            [(text(info.name), _output(info, scope.need(info.name))) for info in graph.output],
        )

    def _read_body(self, graph: GraphProto, inputs: Sequence[ValueInfoProto], scope: Scope) -> None:
        given, blame = [item.name for item in (*graph.initializer, *inputs)], self._refusals.blame
        order, used = sort(graph, given, scope), set(used_in(graph))
        scope.declare([*given, *(name for node in graph.node for name in node.output)])
        for tensor in graph.initializer:
            with blame("tensor", text(tensor.name)):
                scope.define(tensor.name, constant(read_tensor(tensor, self._external_files)))
        for info in inputs:
            with blame("input", text(info.name)):
                scope.define(info.name, self._input(info))
        for index in order:
            node = graph.node[index]
            name = text(node.name) or f"#{index}"
            with blame("node", name, text(node.op_type)):
                self._node(node, name, used, scope)

    def _input(self, info: ValueInfoProto) -> Value:
        kind = info.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            raise NotSupportedError(kind.replace("_", " "))
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            return Value(element_type(tensor.elem_type), None)
        shape = tuple(self._dim(axis, dim) for axis, dim in enumerate(tensor.shape.dim))
        check_limits(shape)
        return Value(element_type(tensor.elem_type), shape)

    def _dim(self, axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        # Exporters reuse names loosely, so only a real name, on the same axis, means one size.
        name = text(dim.dim_param)
        return self._named_dims[axis, name] if name.isidentifier() and name != "None" else Unknown()

    def _node(self, node: NodeProto, name: str, used: set[str], scope: Scope) -> None:
        """Translate a node and define its outputs. They get no value if an input was refused."""
        custom = self._custom(node)
        attributes = {} if custom else self._attributes(node)
        inputs = [scope.find(operand) if operand else None for operand in node.input]
        count = max((i + 1 for i, output in enumerate(node.output) if output), default=1)
        source = SourceNode([name], node.op_type, self._opset, inputs, attributes, count)
        if node.op_type == "If" and not custom:
            results = self._if(source, scope)
        elif any(operand and not value for operand, value in zip(node.input, inputs, strict=True)):
            results = None
        else:
            results = source.emit_all(custom, inputs) if custom else translate(source)
        for position, output in enumerate(node.output if results is not None else ()):
            if results and position < len(results):
                scope.define(output, results[position])
            elif output and output in used:
                raise NotSupportedError(f"output {position}")

    def _custom(self, node: NodeProto) -> Custom | None:
        """Return a plug-in's operator for a node, or ``None`` if the core has the operator."""
        standard = node.domain in _DEFAULT_DOMAINS
        if standard and node.op_type in self._supported:
            return None
        name = full_name("" if standard else text(node.domain), text(node.op_type))
        if name not in CUSTOM_OPERATORS:
            raise NotSupportedError("" if standard else f"domain '{text(node.domain)}'")
        for attribute in node.attribute:
            if attribute.type not in _PLAIN_ATTRIBUTES:
                raise NotSupportedError(f"attribute {text(attribute.name)}: no number or text")
        attributes = {text(a.name): self._attribute(a) for a in node.attribute}
        return Custom(name, len(node.input), attributes)

    def _if(self, node: SourceNode, scope: Scope) -> Sequence[Value] | None:
        """Translate an ``If``. If its condition is a constant, only the branch taken is read."""
        condition, branches = node.optional_input(0), []
        known = holds(condition.meta) if condition and condition.array is not None else None
        for truth in (True, False) if known is None else (known,):
            graph = node.attributes["then_branch" if truth else "else_branch"]
            if graph.input or len(graph.output) < node.output_count:
                raise OperandError("has a branch with inputs, or with too few outputs")
            inner = scope.branch(node, condition if known is None else None, truth)
            self._read_body(graph, [], inner)
            branches.append([inner.find(info.name) for info in graph.output[: node.output_count]])
        if not condition or not all(map(all, branches)):
            return None
        if known is not None:
            return list(filter(None, branches[0]))
        return [node.emit(Merge(), condition, a, b) for a, b in zip(*branches, strict=True)]

    def _attributes(self, node: NodeProto) -> dict[str, Any]:
        """Check a node against the specification of its opset, and return its attributes."""
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
        except onnx.defs.SchemaError:
            raise OperandError(f"does not exist in opset {self._opset}") from None
        if not schema.min_input <= len(node.input) <= schema.max_input:
            raise OperandError(f"cannot take {len(node.input)} inputs in opset {self._opset}")
        if not schema.min_output <= len(node.output) <= schema.max_output:
            raise OperandError(f"cannot give {len(node.output)} outputs")
        known, attributes = schema.attributes, {}
        for attribute in node.attribute:
            if attribute.name not in known:
                raise NotSupportedError(f"attribute {text(attribute.name)} in opset {self._opset}")
            if attribute.type != known[attribute.name].type.value:  # type: ignore[attr-defined]
                raise OperandError(f"has the wrong type for attribute {attribute.name}")
            attributes[attribute.name] = self._attribute(attribute)
        for name, declared in known.items():
            if declared.required and name not in attributes:
                raise OperandError(f"lacks attribute {name}")
        return attributes

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            raise OperandError("refers to a function's attribute, outside any function")
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(attribute.t, self._external_files)
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return list(map(text, value))
        return text(value) if isinstance(value, bytes) else value


def _output(info: ValueInfoProto, value: Value) -> Value:
    """Check that an output has the element type that the file declares for it."""
    declared = info.type.tensor_type.elem_type
    if declared and declared != onnx.helper.np_dtype_to_tensor_dtype(value.dtype):
        raise InvalidModelError(
            f"output '{text(info.name)}' is computed as {value.dtype}, but declared otherwise"
        )
    return value
