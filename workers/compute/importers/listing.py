"""Lists the nodes of a model file as the file has them, whether or not the core can run them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import TensorProto

from trilane.runtime import npubin
from trilane.workers.compute.builder import calls
from trilane.workers.compute.formats import compiled_file
from trilane.workers.compute.importers import formats, from_graph, ort_file
from trilane.workers.compute.importers.from_image import import_image
from trilane.workers.compute.importers.from_onnx import model as onnx_model
from trilane.workers.compute.importers.from_onnx.order import all_graphs
from trilane.workers.compute.importers.from_onnx.tensors import text
from trilane.workers.compute.importers.from_tflite import parser as tflite_parser
from trilane.workers.compute.ir.lower import lower

_WEIGHT_TYPES = {"float16": "float16", "float32": "float32", "int8": "quant8", "uint8": "quant8"}
_ONNX_TYPES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_ONNX_TYPES[TensorProto.FLOAT] = "float32"


class ListedNode(NamedTuple):
    """A node of a model file, with the names of the tensors that it reads and writes."""

    name: str
    operator: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


def list_nodes(data: memoryview, max_nesting: int) -> tuple[str, list[ListedNode]]:
    """Return the name of a file's format, and its nodes."""
    if npubin.is_npubin(data):
        return "npubin", list(_of_npubin(npubin.read(data)))
    kind = formats.identify(data)
    if kind in ("onnx", "ort"):
        return kind, list(_of_onnx(ort_file.as_onnx(data) if kind == "ort" else data, max_nesting))
    return kind, list(_of_tflite(data, max_nesting) if kind == "tflite" else _of_graph(data))


def weight_type(data: memoryview, kind: str | None, max_nesting: int) -> str:
    """Name the field of ``Performance`` for the type that most of a model's weights have."""
    weights: list[tuple[str, Sequence[int]]] = []
    if kind == "onnx":
        tensors = onnx_model.parse(data, max_nesting).graph.initializer
        weights = [(_ONNX_TYPES.get(x.data_type, ""), x.dims) for x in tensors]
    elif kind == "tflite":
        subgraphs = tflite_parser.parse(data, max_nesting).subgraphs.values()
        weights = [(x.type, x.shape) for graph in subgraphs for x in graph.tensors if x.data]
    elif kind == "graph":
        made = (call for call, _ in from_graph.rebuild(data).recorder.calls)
        weights = [(x.dtype, x.shape) for x in made if isinstance(x, calls.Constant)]
    counts = Counter(float32=0)
    for dtype, shape in weights:
        if dtype in _WEIGHT_TYPES:
            counts[_WEIGHT_TYPES[dtype]] += math.prod(shape)
    return counts.most_common(1)[0][0]


def _numbered(numbers: Iterable[int | None]) -> list[str]:
    return [f"t{number}" for number in numbers if number is not None]


def _of_onnx(data: memoryview, max_nesting: int) -> Iterator[ListedNode]:
    for _, graph in all_graphs(onnx_model.parse(data, max_nesting).graph):
        for index, node in enumerate(graph.node):
            tensors = (list(map(text, names)) for names in (node.input, node.output))
            yield ListedNode(text(node.name) or f"#{index}", text(node.op_type), *tensors)


def _of_tflite(data: memoryview, max_nesting: int) -> Iterator[ListedNode]:
    for graph in tflite_parser.parse(data, max_nesting).subgraphs.values():
        for index, operator in enumerate(graph.operators):
            sides = operator.inputs, operator.outputs
            tensors = ([graph.tensors[i].name for i in side if i != -1] for side in sides)
            yield ListedNode(graph.node_name(index), operator.name, *tensors)


def _of_graph(data: memoryview) -> Iterator[ListedNode]:
    for call, made in from_graph.rebuild(data).recorder.calls:
        if isinstance(call, calls.Apply):
            given = (x if isinstance(x, list) else [x] for x in call.operands.values())
            read = _numbered(number for numbers in given for number in numbers)
            yield ListedNode(f"t{made.start}", call.op, read, _numbered(made))


def _of_npubin(file: npubin.Npubin) -> Iterator[ListedNode]:
    """List a compiled file's instructions, each named after the nodes whose work it does."""
    if compiled_file.is_ours(file):
        for step in lower(import_image(compiled_file.image_of(file))).steps:
            slots = _numbered(step.inputs), _numbered(step.outputs)
            yield ListedNode(", ".join(step.sources), step.op.name, *slots)
    elif file.profile:
        names = dict(file.profile.nodes)
        for _, nodes in file.profile.instructions:
            yield ListedNode(", ".join(names.get(n, f"#{n}") for n in nodes), "NPU instruction")
