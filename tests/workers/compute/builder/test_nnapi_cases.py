"""Android's conformance cases, each built as a ``Graph`` and compiled from its bytes."""

import json

import numpy as np
import pytest

from tests.support.real_models import SHARED_DATA, shared_file
from tests.workers.compute.models import Core
from trilane import Graph, Op

CASES = sorted(path.stem for path in (SHARED_DATA / "nnapi").glob("*.json"))
TYPES = {"FLOAT32": np.float32, "INT32": np.int32, "QUANT8_ASYMM": np.uint8}
ACTIVATIONS = {0: None, 1: "relu", 2: "relu1", 3: "relu6", 4: "tanh", 6: "sigmoid"}


def dtype_of(operand):
    return TYPES[operand["type"].removeprefix("TENSOR_")]


def quant_of(operand):
    """A bias's scale is implied, and index tensors carry one that means nothing."""
    quantised = dtype_of(operand) == np.uint8 and operand["scale"]
    return (operand["scale"], operand["zero_point"]) if quantised else None


def window(scalars, trailing):
    """The padding and the stride, and the scalars after them. Width comes first here."""
    if len(scalars) == 3 + trailing:
        padding, rest = {1: "same", 2: "valid"}[scalars[0]], scalars[1:]
    else:
        padding, rest = (scalars[2:4], scalars[0:2]), scalars[4:]
    return {"padding": padding, "stride": rest[1::-1], "activation": ACTIVATIONS[rest[-1]]}, rest[
        2:
    ]


def recurrent(graph, name, x):
    """The results in Android's order."""
    if name == "RNN":
        return graph.rnn(*x[:5], activation=ACTIVATIONS[x[5]])[::-1]
    if name == "SVDF":
        return graph.svdf(*x[:5], rank=x[5], activation=ACTIVATIONS[x[6]])[::-1]
    y, state, cell = graph.lstm(
        x[0],
        x[1:5],
        x[5:9],
        x[12:16],
        x[18],
        x[19],
        peepholes=x[9:12] if x[10] else None,
        projection=x[16],
        projection_bias=x[17],
        activation=ACTIVATIONS[x[20]],
        cell_clip=x[21],
        projection_clip=x[22],
    )
    return None, state, cell, y


def translate(graph, name, x, result):
    quant = quant_of(result)
    calls = {
        "CAST": lambda: graph.cast(x[0], dtype_of(result)),
        "CONCATENATION": lambda: graph.concatenation(x[:-1], x[-1], quant=quant),
        "DEPTH_TO_SPACE": lambda: graph.depth_to_space(*x),
        "DEQUANTIZE": lambda: graph.dequantize(*x),
        "EMBEDDING_LOOKUP": lambda: graph.lookup(*x),
        "GATHER": lambda: graph.gather(x[0], x[2], x[1]),
        "HASHTABLE_LOOKUP": lambda: graph.lookup(x[0], x[2], keys=x[1]),
        "LSH_PROJECTION": lambda: graph.lsh_projection(x[1], x[0], x[2], sparse=x[3] == 1),
        "RESHAPE": lambda: graph.reshape(*x),
        "RESIZE_BILINEAR": lambda: graph.resize_bilinear(x[0], [x[2], x[1]]),
        "SOFTMAX": lambda: graph.softmax(x[0], beta=x[1], quant=quant),
        "SPACE_TO_DEPTH": lambda: graph.space_to_depth(*x),
        "SPLIT": lambda: graph.split(x[0], x[2], x[1]),
        "LOCAL_RESPONSE_NORMALIZATION": lambda: graph.local_response_normalization(
            x[0], x[1], bias=x[2], alpha=x[3], beta=x[4]
        ),
    }
    if name in calls:
        return calls[name]()
    if name in ("RNN", "SVDF", "LSTM"):
        return recurrent(graph, name, x)
    op = Op[name.removesuffix("_2D")]
    if "CONV" in name:
        return graph.apply(op, *x[:3], **window(x[3:], 1 + ("DEPTH" in name))[0], quant=quant)
    if "POOL" in name:
        options, (width, height, _) = window(x[1:], 3)
        return graph.apply(op, x[0], (height, width), **options, quant=quant)
    if name in ("ADD", "MUL", "FULLY_CONNECTED"):
        return graph.apply(op, *x[:-1], activation=ACTIVATIONS[x[-1]], quant=quant)
    return graph.apply(op, *x, quant=quant)


def build(case, example):
    """The graph, and its inputs. Scalars are options here, so those that are inputs are fixed."""
    graph, values, inputs = Graph(), {}, []
    given = dict(zip(case["inputs"], example["inputs"], strict=True))
    for index, operand in enumerate(case["operands"]):
        data = given.get(index, operand.get("value"))
        if data is None or not len(data):
            values[index] = None
        elif not operand["type"].startswith("TENSOR") or not operand["shape"]:
            values[index] = data[0]
        else:
            array, quant = (
                np.array(data, dtype_of(operand)).reshape(operand["shape"]),
                quant_of(operand),
            )
            if index in given:
                values[index] = graph.input(str(index), array.shape, array.dtype, quant=quant)
                inputs.append(array)
            else:
                values[index] = graph.constant(array, quant=quant)
    for operation in case["operations"]:
        operands = [values[index] for index in operation["inputs"]]
        results = translate(
            graph, operation["op"], operands, case["operands"][operation["outputs"][0]]
        )
        results = results if isinstance(results, tuple) else [results]
        values.update(zip(operation["outputs"], results, strict=True))
    for index in case["outputs"]:
        if index not in case["ignored"]:
            graph.output(str(index), values[index])
    return graph, inputs


def test_all_the_cases_are_there():
    shared_file("nnapi")
    assert len(CASES) == 196


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = json.loads(shared_file(f"nnapi/{name}.json").read_text())
    for example in case["examples"]:
        graph, inputs = build(case, example)
        core, expected = Core(graph), dict(zip(case["outputs"], example["outputs"], strict=True))
        for spec, result in zip(core.signature.outputs, core.run(*inputs), strict=True):
            operand = case["operands"][int(spec.name)]
            wanted = np.array(expected[int(spec.name)], dtype_of(operand)).reshape(operand["shape"])
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype == np.float32:
                np.testing.assert_allclose(result, wanted, rtol=5 * 2**-23, atol=1e-5)
            else:
                steps = 1 if spec.quant and "LOOKUP" not in case["operations"][0]["op"] else 0
                np.testing.assert_allclose(result.astype(int), wanted, rtol=0, atol=steps)
