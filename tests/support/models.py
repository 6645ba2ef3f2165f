"""Small ONNX models with a known answer or a chosen duration."""

import functools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

X = np.arange(4, dtype=np.float32)
BEYOND_THE_CORE = "ai.onnx.ml"
"""A domain whose operators, such as Binarizer and Normalizer, only onnxruntime runs."""


def tensor(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def build(nodes, inputs, outputs, **constants):
    initialisers = [numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initialisers)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def add(amount=1, shape=(4,), dtype=np.float32):
    """y = x + amount"""
    return build(
        [helper.make_node("Add", ["x", "amount"], ["y"])],
        [tensor("x", dtype, shape)],
        [tensor("y", dtype, shape)],
        amount=np.asarray(amount, dtype),
    )


def sum_and_difference():
    return build(
        [
            helper.make_node("Add", ["a", "b"], ["sum"]),
            helper.make_node("Sub", ["a", "b"], ["difference"]),
        ],
        [tensor("a", np.float32, ["n"]), tensor("b", np.float32, ["n"])],
        [tensor("sum", np.float32, ["n"]), tensor("difference", np.float32, ["n"])],
    )


def repeat():
    """x expanded to the shape that the second input holds, so nobody knows the size beforehand."""
    return build(
        [helper.make_node("Expand", ["x", "shape"], ["y"])],
        [tensor("x", np.float32, [1]), tensor("shape", np.int64, [2])],
        [tensor("y", np.float32, [None, None])],
    )


@functools.cache
def work(products=200):
    """A chain of matrix products, as large as the input says. See ``job_of``."""
    nodes = [helper.make_node("Expand", ["x", "shape"], ["m0"])]
    for i in range(products):
        nodes.append(helper.make_node("MatMul", [f"m{i}", "m0"], [f"p{i}"]))
        nodes.append(helper.make_node("Tanh", [f"p{i}"], [f"m{i + 1}"]))
    nodes.append(helper.make_node("ReduceMean", [f"m{products}"], ["y"], axes=[0], keepdims=0))
    return build(
        nodes,
        [
            tensor("x", np.float32, [None]),
            helper.make_tensor_value_info("shape", TensorProto.INT64, [2]),
        ],
        [tensor("y", np.float32, [None])],
    )


def job_of(size, seed=0):
    """Inputs for ``work``, whose time grows with the cube of ``size``."""
    x = np.random.default_rng(seed).random(size, np.float32) * (4 / size)
    return x, np.array([size, size])


QUICK = job_of(4)
FINITE = job_of(384)
"""A good part of a second, in steps of about a millisecond."""
ENDLESS = job_of(3072)
"""Minutes, in products of about a second each: it ends only when it is stopped."""
