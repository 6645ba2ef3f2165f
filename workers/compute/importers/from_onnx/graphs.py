"""Walks a model's graphs and functions in order of dependency, and translates each node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx
from onnx import FunctionProto, GraphProto, NodeProto

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx import functions
from trilane.workers.compute.importers.from_onnx.attributes import (
    check_node,
    check_plain,
    read_attributes,
)
from trilane.workers.compute.importers.from_onnx.node import (
    RefusedWithinError,
    SourceNode,
    has_translator,
    translate,
)
from trilane.workers.compute.importers.from_onnx.order import reads, sort, stored_names, used_in
from trilane.workers.compute.importers.from_onnx.scope import Scope, TensorList
from trilane.workers.compute.importers.from_onnx.tensors import read_sparse, read_tensor, text
from trilane.workers.compute.importers.refusals import Refusals
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_DEPTH, MAX_NODES, MAX_READ_NODES
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, Custom, full_name
from trilane.workers.compute.shapes import OperandError

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())
"""Later opsets are refused, since they could change what an operator means."""

_PLACES_OF_SEQUENCES = {
    **{f"Sequence{x}": range(1) for x in ("At", "Erase", "Insert", "Length")},
    "ConcatFromSequence": range(1),
    "Loop": range(2, MAX_NODES),
}
"""The inputs of each operator that may be sequences."""


class TooComplexError(Exception):
    """The model exceeds a limit once it is expanded. That ends the import, wherever it happens."""


@dataclass
class Reading:
    """What all the graphs of one model share while they are read."""

    external_files: Mapping[str, memoryview]
    functions: Mapping[functions.Key, FunctionProto]
    refusals: Refusals = field(default_factory=Refusals)
    nodes_left: int = MAX_READ_NODES


@dataclass(frozen=True)
class GraphReader:
    """Reads the graphs at one place in a model: at the top, or within some nodes and calls."""

    reading: Reading
    opsets: Mapping[str, int]
    depth: int = 0
    caller: str | None = None
    """The node of the model's own graphs whose function is being expanded."""
    prefix: str | None = ""
    """What the names of nodes start with. With ``None``, they all take the caller's name."""

    def read(
        self, graph: GraphProto, inputs: Mapping[str, Value | None], scope: Scope
    ) -> list[Value | None]:
        """Translate a graph, and return its outputs. One has no value if something was refused."""
        if self.depth > MAX_DEPTH:
            raise TooComplexError(f"nests graphs and functions over {MAX_DEPTH} deep")
        given, blame = [*stored_names(graph), *inputs], self.reading.refusals.blame
        order, used = sort(graph, given, scope), set(used_in(graph))
        scope.declare([*given, *(name for node in graph.node for name in node.output)])
        files = self.reading.external_files
        for tensor in graph.initializer:
            with blame("tensor", text(tensor.name)):
                scope.define(tensor.name, constant(read_tensor(tensor, files)))
        for sparse in graph.sparse_initializer:
            with blame("tensor", text(sparse.values.name)):
                scope.define(sparse.values.name, constant(read_sparse(sparse, files)))
        for name, value in inputs.items():
            scope.define(name, value)
        for index in order:
            node = graph.node[index]
            name = text(node.name) or f"#{index}"
            name = self.caller or name if self.prefix is None else self.prefix + name
            with blame("node", name, text(node.op_type), listed=self.caller):
                self._node(node, name, used, scope)
        return [scope.find(info.name) for info in graph.output]

    def _node(self, node: NodeProto, name: str, used: set[str], scope: Scope) -> None:
        """Translate a node and define its outputs. They get no value if an input was refused."""
        self.reading.nodes_left -= 1
        if self.reading.nodes_left < 0:
            raise TooComplexError(f"expands to over {MAX_READ_NODES:,} nodes")
        try:
            results = self._translate(node, name, scope)
        except RefusedWithinError:
            return
        for position, output in enumerate(node.output):
            if position < len(results):
                scope.define(output, results[position])
            elif output and output in used:
                raise NotSupportedError(f"output {position}")

    def _translate(self, node: NodeProto, name: str, scope: Scope) -> Sequence[Value]:
        domain, op_type, _ = key = functions.key_of(node)
        operator, opset = full_name(domain, op_type), self.opsets.get(domain, 1)
        # This also opens a branch's gates ahead of any loop within the node.
        is_whole = all([scope.find(operand) for operand in reads(node)])  # noqa: C419
        inputs = [scope.find(operand) if operand else None for operand in node.input]
        own, plug_in = self.reading.functions.get(key), CUSTOM_OPERATORS.get(operator)
        is_defined = not plug_in and (domain, op_type) in functions.defined_operators()
        is_known = has_translator(operator) and not (domain and plug_in)
        if own and not plug_in and (domain or not is_known):
            if not is_whole:
                raise RefusedWithinError
            inside = replace(self, caller=self.caller or name, prefix=f"{name}/")
            return inside.call(own, node, inputs, scope)
        if not (is_known or is_defined or plug_in):
            raise NotSupportedError(f"domain '{domain}'" if domain else "")
        check_node(node, opset) if is_known or is_defined else check_plain(node)
        attributes = read_attributes(node, self.reading.external_files)
        if not is_whole:
            self._survey(attributes, scope)
            raise RefusedWithinError
        lists = [i for i, x in enumerate(inputs) if isinstance(x, TensorList)]
        if lists and operator == "Identity":
            return RefusedWithinError.check(inputs)
        if any(i not in _PLACES_OF_SEQUENCES.get(operator, ()) for i in lists):
            raise NotSupportedError("a sequence")
        count = max((i + 1 for i, output in enumerate(node.output) if output), default=1)
        expand = partial(self._expand, node, name, opset, inputs, scope)
        read = replace(self, depth=self.depth + 1).read
        source = SourceNode(
            [name], op_type, opset, inputs, attributes, count, domain, scope, read, expand
        )
        if is_known:
            return translate(source)
        if is_defined:
            return expand()
        return source.emit_all(Custom(operator, len(inputs), attributes), inputs)

    def _survey(self, attributes: Mapping[str, object], scope: Scope) -> None:
        """Read the graphs within a node that lacks an input, to name what else is unsupported."""
        for graph in attributes.values():
            if isinstance(graph, GraphProto):
                unknown = dict.fromkeys(info.name for info in graph.input)
                replace(self, depth=self.depth + 1).read(graph, unknown, Scope(scope))

    def _expand(
        self, node: NodeProto, name: str, opset: int, inputs: list[Value | None], scope: Scope
    ) -> Sequence[Value]:
        function, operands = functions.definition(node, opset, inputs)
        return replace(self, caller=self.caller or name, prefix=None).call(
            function, node, operands, scope
        )

    def call(
        self, function: FunctionProto, node: NodeProto, inputs: list[Value | None], scope: Scope
    ) -> Sequence[Value]:
        """Translate a function's body in the place of a node."""
        opsets = {**self.opsets, **functions.opsets_of(function.opset_import)}
        if not OLDEST_OPSET <= opsets[""] <= NEWEST_OPSET:
            raise NotSupportedError(f"a function of opset {opsets['']}")
        graph = functions.instance(function, node, inputs)
        if len(set(function.input)) < len(function.input):
            raise OperandError("calls a function that names an input twice")
        given = dict(zip((x.name for x in graph.input), filter(None, inputs), strict=True))
        inside = replace(self, opsets=opsets, depth=self.depth + 1)
        results = iter(RefusedWithinError.check(inside.read(graph, given, scope.apart())))
        return [next(results) if name else constant(0) for name in node.output]
