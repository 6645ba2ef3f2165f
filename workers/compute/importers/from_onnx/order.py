"""How the nodes of an ONNX graph, and the graphs within them, depend on each other."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.importers.from_onnx.tensors import text


def inner_graphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_graphs(graph: GraphProto, depth: int = 0) -> Iterator[tuple[int, GraphProto]]:
    """Yield a graph and all those within it, with their depths. Protobuf bounds the recursion."""
    yield depth, graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from all_graphs(inner, depth + 1)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield these nodes, and those of the graphs within them."""
    for node in nodes:
        yield node
        for graph in inner_graphs(node):
            yield from all_nodes(graph.node)


def stored_names(graph: GraphProto) -> list[str]:
    """List the names of a graph's initialisers."""
    return [x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))]


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield each tensor that a model holds, in any graph, function or attribute."""
    nodes = list(all_nodes(x for holder in (model.graph, *model.functions) for x in holder.node))
    attributes = [x for node in nodes for x in node.attribute]
    attributes += [x for function in model.functions for x in function.attribute_proto]
    sparse = [x.sparse_tensor for x in attributes if x.HasField("sparse_tensor")]
    for graph in (model.graph, *(graph for node in nodes for graph in inner_graphs(node))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def reads(node: NodeProto) -> list[str]:
    """List a node's inputs, and the names that the graphs within it take from outside."""
    names = [name for name in node.input if name]
    for graph in inner_graphs(node):
        own = {info.name for info in graph.input}.union(stored_names(graph))
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for name in used_in(graph) if name not in own]
    return names


def used_in(graph: GraphProto) -> list[str]:
    """List the names that a graph's nodes read, and those of its outputs."""
    return [*(name for node in graph.node for name in reads(node)), *(x.name for x in graph.output)]


def _producers(graph: GraphProto, given: Sequence[str]) -> dict[str, int | None]:
    """Map each tensor to the index of the node that makes it, or to ``None`` if it is given."""
    if "" in given:
        raise InvalidModelError("the model has an input or an initialiser without a name")
    producers: dict[str, int | None] = {}
    made = [(name, i) for i, node in enumerate(graph.node) for name in node.output if name]
    for name, producer in [*((name, None) for name in given), *made]:
        if name in producers:
            raise InvalidModelError(f"the model defines tensor '{text(name)}' twice")
        producers[name] = producer
    return producers


def sort(graph: GraphProto, given: Sequence[str], outside: Container[str]) -> list[int]:
    """Order the nodes so that each follows its inputs, keeping the file's order where possible."""
    producers = _producers(graph, given)
    for name in used_in(graph):
        if name not in producers and name not in outside:
            raise InvalidModelError(f"the model uses tensor '{text(name)}', which nothing defines")
    waiting = [set(map(producers.get, reads(node))) - {None} for node in graph.node]
    readers = defaultdict(list)
    for index, needs in enumerate(waiting):
        for producer in needs:
            readers[producer].append(index)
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
