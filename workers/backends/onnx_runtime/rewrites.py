"""Changes to an ONNX model that suit it to the engine's optimiser and to an image."""

from __future__ import annotations

import copy
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, TensorProto, helper, inliner

from trilane.workers.backends import placement
from trilane.workers.backends.onnx_runtime.image import SHAPE_NODES, placeholder
from trilane.workers.backends.onnx_runtime.weights import external_size
from trilane.workers.compute.importers.from_onnx.order import (
    all_graphs,
    all_nodes,
    inner_graphs,
    stored_names,
    stored_tensors,
)

_STANDARD = "", "ai.onnx"
_MOST_REPACKED_BYTES = 256 * 2**20
"""Each worker repacks its own copy of the products' float weights, unless they are larger."""
MOST_INNER_BYTES = 256 * 2**20
"""Weights in nodes, functions and inner graphs stay in the graph, unless they are larger."""


def fix_initialisers(model: ModelProto) -> None:
    """Remove the initialisers from the graph's inputs, where old files list them.

    One that is optimised away would otherwise become a real input.
    """
    stored, inputs = set(stored_names(model.graph)), model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name in stored:
            del inputs[index]
    model.ir_version = max(model.ir_version, 4)


def forget_shapes(model: ModelProto) -> None:
    """Remove the declared shapes, since the engine would fold stale ones into constants.

    Those of inputs stay, and so do those that a loop or a search reads from its body's outputs.
    """
    branching = (node for node in all_nodes(model.graph.node) if node.op_type == "If")
    plain = [model.graph, *(graph for node in branching for graph in inner_graphs(node))]
    declared = [(graph, graph.value_info) for _, graph in all_graphs(model.graph)]
    for graph, infos in (*declared, *((graph, graph.output) for graph in plain)):
        given = {info.name for info in graph.input}
        for info in infos:
            if info.name not in given and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def cut_passed_inputs(model: ModelProto) -> None:
    """Replace each output that only passes on an input of numbers, which the engine would copy.

    Its placeholder is the input's shape. The optimiser then drops the ``Identity`` nodes.
    """
    graph, stored = model.graph, set(stored_names(model.graph))
    if not any(opset.domain in _STANDARD for opset in model.opset_import):
        return
    given = [info for info in graph.input if info.name not in stored]
    sources = {info.name: index for index, info in enumerate(given)}
    for node in graph.node:
        is_identity = node.op_type == "Identity" and node.domain in _STANDARD
        if is_identity and len(node.input) == len(node.output) == 1 and node.input[0] in sources:
            sources.setdefault(node.output[0], sources[node.input[0]])
    made = set()
    for output in graph.output:
        if (index := sources.get(output.name)) is None:
            continue
        kind, name = given[index].type.tensor_type.elem_type, placeholder(index, output.name)
        is_numbers = kind not in (TensorProto.UNDEFINED, TensorProto.STRING)
        if is_numbers and output.type.tensor_type.elem_type in (kind, TensorProto.UNDEFINED):
            if name not in made:
                made.add(name)
                graph.node.append(helper.make_node("Shape", [given[index].name], [name]))
            output.CopyFrom(helper.make_tensor_value_info(name, TensorProto.INT64, None))


def name_nodes(model: ModelProto) -> None:
    """Give each unnamed node its name in ``ModelSource.nodes``, for the engine to report it by."""
    for _, graph in all_graphs(model.graph):
        taken = {node.name for node in graph.node}
        for index, node in enumerate(graph.node):
            if not node.name and f"#{index}" not in taken:
                node.name = f"#{index}"


def remove_labels(model: ModelProto) -> None:
    """Remove the metadata and the graphs' names, from which providers may make file names."""
    del model.metadata_props[:]
    for index, (_, graph) in enumerate(all_graphs(model.graph)):
        graph.name = f"graph{index}"


def note_shape_nodes(model: ModelProto) -> None:
    """List in the metadata the nodes that only compute shapes, since a worker parses no graph."""
    graphs = [graph for _, graph in all_graphs(model.graph)]
    given = {info.name for graph in graphs for info in graph.input} - {*stored_names(model.graph)}
    nodes = [
        # An inner graph may read any tensor, so its node counts as one that makes data by itself.
        placement.Node(x.name, x.op_type, () if any(inner_graphs(x)) else x.input, x.output)
        for x in all_nodes(model.graph.node)
    ]
    names = sorted(placement.shape_nodes(nodes, given) - {""})
    model.metadata_props.add(key=SHAPE_NODES, value=json.dumps(names))


def hide_large_matrices(model: ModelProto) -> list[TensorProto]:
    """If a model's products have very large float weights, turn those into inputs and return them.

    The engine copies each weight several times while it optimises and saves a graph. It has next to
    nothing to gain from seeing these, which only products and lookups read.
    """
    graph = model.graph
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    found = [
        index
        for index, tensor in enumerate(graph.initializer)
        if tensor.data_location == tensor.EXTERNAL
        and tensor.data_type == tensor.FLOAT
        and readers[tensor.name] <= {"MatMul", "Gemm", "Gather"}
    ]
    multiplied = (
        x for x in map(graph.initializer.__getitem__, found) if readers[x.name] - {"Gather"}
    )
    if sum(4 * math.prod(tensor.dims) for tensor in multiplied) <= _MOST_REPACKED_BYTES:
        return []
    hidden = [copy.deepcopy(graph.initializer.pop(index)) for index in reversed(found)][::-1]
    for tensor in hidden:
        declared = graph.input.add(name=tensor.name).type.tensor_type
        declared.elem_type = tensor.data_type
        for size in tensor.dims:
            declared.shape.dim.add(dim_value=size)
    return hidden


def hoist_inner_weights(model: ModelProto, files: Mapping[str, memoryview]) -> None:
    """Make large external weights into initialisers of the main graph, wherever they are.

    The engine takes only those from memory. All others go into one protobuf, which holds 2 GiB.
    """

    def size(tensors: Iterable[TensorProto]) -> int:
        return sum(external_size(tensor, files) for tensor in tensors)

    if size(stored_tensors(model)) - size(model.graph.initializer) <= MOST_INNER_BYTES:
        return
    if model.functions:
        model.CopyFrom(inliner.inline_local_functions(model))
    for depth, graph in reversed(list(all_graphs(model.graph))):
        for node in graph.node:
            values = [x.t for x in node.attribute if _is_external(x.t)]
            if node.op_type == "Constant" and node.domain in _STANDARD and values:
                node.input.append(_hoist(values[0], model.graph))
                node.op_type = "Identity"
                del node.attribute[:]
        given = {info.name for info in graph.input}
        for index in reversed(range(len(graph.initializer) if depth else 0)):
            if _is_external(tensor := graph.initializer[index]) and tensor.name not in given:
                names = [_hoist(tensor, model.graph)], [tensor.name]
                graph.node.insert(0, helper.make_node("Identity", *names))
                del graph.initializer[index]


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _hoist(tensor: TensorProto, main: GraphProto) -> str:
    """Copy a tensor to the main graph under a new name, and return that."""
    name = f"trilane/hoisted/{len(main.initializer)}"
    main.initializer.append(tensor)
    main.initializer[-1].name = name
    return name
