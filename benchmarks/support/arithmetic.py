"""Counts the multiply-adds of a model's convolutions and matrix products, as its file states them.

Trilane has no part in the count: the shapes come from the engine of the file's format.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import tflite
from ai_edge_litert.interpreter import Interpreter

from benchmarks.support.rivals import is_tflite
from benchmarks.zoo import Inputs
from tests.support import real_models

_ONNX_PRODUCTS = {"Conv": "float32", "Gemm": "float32", "MatMul": "float32"}
_ONNX_PRODUCTS |= {"ConvInteger": "int8", "MatMulInteger": "int8"}


class Arithmetic(NamedTuple):
    multiply_adds: int
    kind: str  # "float32" or "int8", whichever most of them are


def count_arithmetic(source: bytes, inputs: Inputs) -> Arithmetic:
    totals: Counter[str] = Counter()
    for count, kind in _of_tflite(source) if is_tflite(source) else _of_onnx(source, inputs):
        totals[kind] += count
    return Arithmetic(totals.total(), max(totals, key=totals.__getitem__))


def _of_onnx(source: bytes, inputs: Inputs) -> Iterator[Arithmetic]:
    model = onnx.load_from_string(source)
    products = [node for node in model.graph.node if node.op_type in _ONNX_PRODUCTS]
    names = {name for node in products for name in (*node.input[:2], node.output[0])}
    shapes = _shapes_in_a_run(model, sorted(names), inputs)
    for node in products:
        left, right, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type.startswith("Conv"):
            depth = math.prod(right[1:])
        else:
            transposed = any(item.name == "transA" and item.i for item in node.attribute)
            depth = left[0 if transposed else -1]
        yield Arithmetic(math.prod(result) * depth, _ONNX_PRODUCTS[node.op_type])


def _shapes_in_a_run(
    model: onnx.ModelProto, names: list[str], inputs: Inputs
) -> dict[str, list[int]]:
    """A run also settles the shapes that a graph computes, where shape inference gives up."""
    probes = [f"shape of {name}" for name in names]
    for name, probe in zip(names, probes, strict=True):
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [probe]))
        model.graph.output.append(onnx.ValueInfoProto(name=probe))
    session = real_models.onnxruntime_session(model.SerializeToString(), optimise=False)
    shapes = session.run(probes, inputs)
    return {name: shape.tolist() for name, shape in zip(names, shapes, strict=True)}


def _of_tflite(source: bytes) -> Iterator[Arithmetic]:
    interpreter = Interpreter(model_content=source)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    sizes = {index: math.prod(tensor["shape"].tolist()) for index, tensor in tensors.items()}
    model = tflite.Model.GetRootAs(source)
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        operands, result = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
        match tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()):
            case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED":
                weights = operands[1:2]
            case "UNIDIRECTIONAL_SEQUENCE_LSTM":
                weights = [index for index in operands[1:9] if index >= 0]
            case _:
                continue
        # Each weight is used once for each pixel, row or time step of the result.
        positions = math.prod(tensors[result]["shape"][:-1].tolist())
        integer = np.issubdtype(tensors[weights[0]]["dtype"], np.integer)
        count = positions * sum(sizes[index] for index in weights)
        yield Arithmetic(count, "int8" if integer else "float32")
