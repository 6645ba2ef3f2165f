"""Finds the body of a function, be it the model's own or the specification's, for one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.importers.from_onnx.order import all_nodes, inner_graphs
from trilane.workers.compute.importers.from_onnx.tensors import text
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_DEPTH, MAX_NODES
from trilane.workers.compute.shapes import OperandError, public_dims

Key: TypeAlias = tuple[str, str, str]


def domain_of(item: NodeProto | FunctionProto | onnx.OperatorSetIdProto) -> str:
    """Return a domain's name, which is empty for ONNX's own."""
    return "" if item.domain == "ai.onnx" else text(item.domain)


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(x): x.version for x in sorted(entries, key=lambda x: x.version)}


def key_of(node: NodeProto) -> Key:
    """Return the key of the model's function that a node would call."""
    return domain_of(node), text(node.op_type), text(node.overload)


def own_functions(model: onnx.ModelProto) -> dict[Key, FunctionProto]:
    """Index a model's functions, and check that expanding them ends, and within the limits."""
    functions = {(domain_of(f), text(f.name), text(f.overload)): f for f in model.functions}
    sizes: dict[Key, int] = {}

    def count(nodes: Iterable[NodeProto], callers: tuple[Key, ...]) -> int:
        keys = list(map(key_of, all_nodes(nodes)))
        for key in filter(functions.__contains__, keys):
            if key in callers:
                raise InvalidModelError(f"the model's function '{key[1]}' calls itself")
            if len(callers) >= MAX_DEPTH:
                raise NotSupportedError(f"the core expands functions up to {MAX_DEPTH} deep.")
            if key not in sizes:
                sizes[key] = count(functions[key].node, (*callers, key))
        return sum(1 + sizes.get(key, 0) for key in keys)

    if functions and (total := count(model.graph.node, ())) > MAX_NODES:
        raise NotSupportedError(
            f"the model's functions expand to {total:,} nodes; the core's limit is {MAX_NODES:,}."
        )
    return functions


@functools.cache
def defined_operators() -> dict[tuple[str, str], list[Any]]:
    """Map each operator that the specification defines as a function to the schemas that do."""
    found: dict[tuple[str, str], list[Any]] = {}
    schemas: Sequence[Any] = onnx.defs.get_all_schemas_with_history()
    for schema in sorted(schemas, key=lambda schema: schema.since_version):
        if schema.has_function or schema.has_context_dependent_function:
            found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def definition(
    node: NodeProto, opset: int, inputs: Sequence[Value | None]
) -> tuple[FunctionProto, list[Value | None]]:
    """Return the specification's function for a node, and the inputs to call it with.

    An operator that is older than its first definition gets that one. What was an attribute then
    may be an input there.
    """
    schemas = defined_operators().get((domain_of(node), node.op_type))
    if not schemas:
        raise NotSupportedError("these operands and attributes")
    schema = ([x for x in schemas if x.since_version <= opset] or schemas[:1])[-1]
    operands, given = list(inputs), {x.name: x for x in node.attribute}
    for position, formal in enumerate(schema.inputs):
        if position == len(operands) and formal.name in given.keys() - schema.attributes:
            operands.append(constant(list(given[formal.name].ints), np.int64))
    fixed = schema.function_opset_versions
    versions = fixed or schema.context_dependent_function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions))
    try:
        if fixed:
            body = schema.get_function_with_opset_version(version)
        else:
            types = [_type_of(x).SerializeToString() for x in inputs]
            build = schema.get_context_dependent_function_with_opset_version
            body = build(version, node.SerializeToString(), types)
    except (
        RuntimeError,
        ValueError,
        IndexError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise NotSupportedError(f"these operands and attributes: {error}") from None
    function = FunctionProto.FromString(body)
    if not function.node:
        raise NotSupportedError("these operands and attributes")
    defaults = (x.default_value for x in schema.attributes.values())
    function.attribute_proto.extend(x for x in defaults if x.type)
    return function, operands


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(code, public_dims(value.shape))


def instance(
    function: FunctionProto, node: NodeProto, inputs: Sequence[Value | None]
) -> GraphProto:
    """Make a graph of a function's body, with the attributes and the inputs that a call gives."""
    if len(inputs) > len(function.input) or len(node.output) > len(function.output):
        raise OperandError("has more inputs or outputs than its function")
    present = [name for name, value in zip(function.input, inputs, strict=False) if value]
    graph = GraphProto(node=function.node)
    for name in present:
        graph.input.add().name = text(name)
    for name, wanted in zip(function.output, node.output, strict=False):
        if wanted:
            graph.output.add().name = text(name)
    attributes = {x.name: x for x in (*function.attribute_proto, *node.attribute)}
    _bind(graph, attributes, set(function.input) - set(present))
    return graph


def _bind(graph: GraphProto, attributes: Mapping[str, AttributeProto], absent: set[str]) -> None:
    for node in graph.node:
        for inner in inner_graphs(node):
            _bind(inner, attributes, absent - {x.name for x in (*inner.input, *inner.initializer)})
        for position, name in enumerate(node.input):
            if name in absent:
                node.input[position] = ""
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if not attribute.ref_attr_name:
                continue
            if given := attributes.get(attribute.ref_attr_name):
                name = text(attribute.name)
                attribute.CopyFrom(given)
                attribute.name = name
            else:
                del node.attribute[position]
