"""The onnx package's light models, with weights like those of trained ones.

In the package each large weight is one repeated number, made by a ConstantOfShape. The small ones
are trained, but suit only the lost large ones, so they are replaced too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from benchmarks.zoo.network import noise


def with_random_weights(path: Path) -> bytes:
    """Return the file with seeded weights, which are stored and are not listed as inputs."""
    model = onnx.load(path)
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name for tensor in graph.initializer}
    shapes = _weight_shapes(graph)
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {name: node for node in nodes for name in node.input}
    inputs = [info for info in graph.input if info.name not in stored]
    kept = [t for t in graph.initializer if t.name in readers and t.name not in shapes]
    for field, items in ((graph.node, nodes), (graph.input, inputs), (graph.initializer, kept)):
        del field[:]
        field.extend(items)
    for name, shape in shapes.items():
        if name in readers:
            values = noise(random, shape, *_mean_and_spread(name, shape, readers))
            graph.initializer.append(numpy_helper.from_array(values, name))
    model.ir_version = max(model.ir_version, 4)  # before it, every initialiser had to be an input
    return bytes(model.SerializeToString())


def _weight_shapes(graph: GraphProto) -> dict[str, list[int]]:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {name: list(t.dims) for name, t in stored.items() if t.data_type == TensorProto.FLOAT}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = numpy_helper.to_array(stored[node.input[0]]).tolist()
    return shapes


def _mean_and_spread(
    name: str, shape: Sequence[int], readers: dict[str, NodeProto]
) -> tuple[float, float]:
    """Choose by a weight's use, so that activations keep their size from layer to layer."""
    while (reader := readers[name]).op_type in ("Reshape", "Unsqueeze"):
        name = reader.output[0]
    match reader.op_type, list(reader.input).index(name):
        case "Conv", 1:
            return 0, math.sqrt(2 / math.prod(shape[1:]))
        case "Gemm", 1:  # all of these are transposed
            return 0, math.sqrt(2 / shape[-1])
        case "BatchNormalization", 1 if readers[reader.output[0]].op_type == "Sum":
            return 0.3, 0.05  # or each residual block would double the variance
        case ("BatchNormalization", 1 | 4) | ("Mul", _):  # a scale or a variance
            return 1, 0.1
        case _:  # a bias or a mean
            return 0, 0.1
