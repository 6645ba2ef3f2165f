"""Reads an ONNX file into a graph, or says all that stands in the way."""

from __future__ import annotations

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.graph import Graph, Value, constant
from trilane.workers.compute.importers.onnx_operators import (
    SourceNode,
    supported_operators,
    translate,
)
from trilane.workers.compute.importers.onnx_tensors import (
    element_type,
    external_files,
    read_tensor,
    text,
)
from trilane.workers.compute.limits import MAX_NODES
from trilane.workers.compute.shapes import Dim, OperandError, Unknown, check_limits

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())
"""A later one could change what an operator means."""

_DEFAULT_DOMAINS = ("", "ai.onnx")
_NODES_NAMED = 5
"""For each cause of a refusal."""


def load_specification() -> None:
    """onnx builds its operators' schemas on first use, which takes longer than a small import."""
    onnx.defs.get_schema("Add")


def parse(data: memoryview, max_nesting: int) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)  # type: ignore[arg-type, unused-ignore]
    except DecodeError:
        starts_well = data[0] == 0x08 and len(data) > 1 and data[1] < 0x20  # The IR version.
        cause = "is truncated, damaged or too deeply nested" if starts_well else "is not ONNX"
        raise InvalidModelError(f"the model file {cause}. Download or export it again.") from None
    if not model.graph.output or not model.opset_import:
        raise InvalidModelError(
            "the model file has no graph outputs or no opset: it is truncated, or is not ONNX."
        )
    for what in ("node", "initializer", "input", "output"):
        if (count := len(getattr(model.graph, what))) > MAX_NODES:
            raise InvalidModelError(f"the model has {count:,} {what}s; the limit is {MAX_NODES:,}")
    if (depth := max(depth for depth, _ in _graphs(model.graph))) > max_nesting:
        raise InvalidModelError(
            f"the model nests graphs {depth} deep, over the daemon's max_model_nesting of "
            f"{max_nesting}."
        )
    return model


def _graphs(graph: GraphProto, depth: int = 0) -> Iterator[tuple[int, GraphProto]]:
    """A graph and all those within it, with their depths. Protobuf bounds the recursion."""
    yield depth, graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner, depth + 1)


def sidecar_names(model: ModelProto) -> list[str]:
    """The files that hold the model's external data."""
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    return external_files([*model.graph.initializer, *(attribute.t for attribute in attributes)])


@np.errstate(all="ignore")
def import_model(model: ModelProto, sidecars: Mapping[str, memoryview]) -> Graph:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    opset = max(versions, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise NotSupportedError(
            f"the model uses ONNX opset {opset}, and the core reads {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}. Convert it with onnx.version_converter."
        )
    if model.graph.sparse_initializer:
        raise NotSupportedError("the core does not read sparse initialisers")
    return _Importer(opset, sidecars).read(model.graph)


class _Importer:
    def __init__(self, opset: int, sidecars: Mapping[str, memoryview]) -> None:
        self._opset, self._sidecars = opset, sidecars
        self._supported = supported_operators()
        self._values: dict[str, Value] = {}
        """A name is missing if what makes it was refused."""
        self._named_dims: dict[tuple[int, str], Unknown] = defaultdict(Unknown)
        self._refusals: dict[str, list[str]] = defaultdict(list)

    def read(self, graph: GraphProto) -> Graph:
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [info for info in graph.input if info.name not in stored]
        order = _sort(graph, [item.name for item in (*graph.initializer, *inputs)])
        for tensor in graph.initializer:
            with self._blame(f"tensor '{text(tensor.name)}'"):
                self._values[tensor.name] = constant(read_tensor(tensor, self._sidecars))
        for info in inputs:
            with self._blame(f"input '{text(info.name)}'"):
                self._values[info.name] = self._input(info)
        used = {name for node in graph.node for name in node.input}
        used.update(info.name for info in graph.output)
        for index in order:
            node = graph.node[index]
            name = text(node.name) or f"#{index}"
            with self._blame(f"node '{name}'", text(node.op_type)):
                self._node(node, name, used)
        if self._refusals:
            raise NotSupportedError(self._list_refusals())
        return Graph(
            {text(info.name): self._values[info.name] for info in inputs},
            [(text(info.name), self._output(info)) for info in graph.output],
        )

    @contextlib.contextmanager
    def _blame(self, subject: str, op_type: str = "") -> Iterator[None]:
        """A malformed part ends the import. An unsupported one is noted, to name them all."""
        try:
            yield
        except OperandError as error:
            kind = f" ({op_type})" if op_type else ""
            raise InvalidModelError(f"{subject}{kind} {error}") from None
        except NotSupportedError as error:
            self._refusals[" with ".join(filter(None, [op_type, str(error)]))].append(subject)

    def _list_refusals(self) -> str:
        causes = []
        for cause, subjects in self._refusals.items():
            more = len(subjects) - _NODES_NAMED
            named = ", ".join(subjects[:_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
            causes.append(f"{cause} ({named})")
        return f"the core does not support: {'; '.join(causes)}."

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

    def _output(self, info: ValueInfoProto) -> Value:
        value, declared = self._values[info.name], info.type.tensor_type.elem_type
        if declared and declared != onnx.helper.np_dtype_to_tensor_dtype(value.dtype):
            raise InvalidModelError(
                f"output '{text(info.name)}' is computed as {value.dtype}, but declared otherwise"
            )
        return value

    def _node(self, node: NodeProto, name: str, used: set[str]) -> None:
        if node.domain not in _DEFAULT_DOMAINS:
            raise NotSupportedError(f"domain '{text(node.domain)}'")
        if node.op_type not in self._supported:
            raise NotSupportedError
        attributes = self._attributes(node)
        if any(operand and operand not in self._values for operand in node.input):
            return
        inputs = [self._values[operand] if operand else None for operand in node.input]
        count = max((i + 1 for i, output in enumerate(node.output) if output), default=1)
        results = translate(SourceNode(name, node.op_type, self._opset, inputs, attributes, count))
        self._values.update(zip(node.output, results, strict=False))
        for position, output in enumerate(node.output):
            if position >= len(results) and output and output in used:
                raise NotSupportedError(f"output {position}")

    def _attributes(self, node: NodeProto) -> dict[str, Any]:
        """Check a node's form against the specification of its opset."""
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
            return read_tensor(attribute.t, self._sidecars)
        value = onnx.helper.get_attribute_value(attribute)
        return text(value) if isinstance(value, bytes) else value


def _makers(graph: GraphProto, given: Sequence[str]) -> dict[str, int | None]:
    """For each tensor, the index of the node that makes it, if it is not given."""
    if "" in given:
        raise InvalidModelError("the model has an input or an initialiser without a name")
    makers: dict[str, int | None] = {}
    made = [(name, i) for i, node in enumerate(graph.node) for name in node.output if name]
    for name, maker in [*((name, None) for name in given), *made]:
        if name in makers:
            raise InvalidModelError(f"the model defines tensor '{text(name)}' twice")
        makers[name] = maker
    read = [name for node in graph.node for name in node.input if name]
    for name in [*read, *(info.name for info in graph.output)]:
        if name not in makers:
            raise InvalidModelError(f"the model uses tensor '{text(name)}', which nothing defines")
    return makers


def _sort(graph: GraphProto, given: Sequence[str]) -> list[int]:
    """Order the nodes so that each follows its inputs, keeping the file's order where it does."""
    makers = _makers(graph, given)
    waiting = [{makers[name] for name in node.input if name} - {None} for node in graph.node]
    readers = defaultdict(list)
    for index, needs in enumerate(waiting):
        for maker in needs:
            readers[maker].append(index)
    order, ready = [], [index for index, needs in enumerate(waiting) if not needs]
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader].remove(order[-1])
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    for index, needs in enumerate(waiting):
        if needs:
            name = text(graph.node[index].name) or f"#{index}"
            raise InvalidModelError(f"the model has a cycle, which node '{name}' is in or after")
    return order
