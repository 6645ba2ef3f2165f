"""Builds an ONNX file with seeded weights, in the spelling of PyTorch's exporter for opset 17."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trilane.runtime.tensors import Array


def noise(random: np.random.Generator, shape: Sequence[int], mean: float, spread: float) -> Array:
    """Return uniform float32 noise with that mean, and ``spread`` as its standard deviation."""
    values = random.random(shape, np.float32)
    values -= 0.5
    values *= spread * math.sqrt(12)
    values += mean
    return values


class Network:
    """A graph whose one input is "image". Each method adds to it, and returns a tensor's name."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._random = np.random.default_rng(0)
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []
        self.channels = {"image": 3}

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add an operator. Its output is taken to have as many channels as its first input."""
        name = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self.channels[name] = self.channels.get(inputs[0], 0) if inputs else 0
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def stored(self, array: Array) -> str:
        name = f"weight_{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, shape: Sequence[int], spread: float, mean: float = 0) -> str:
        return self.stored(noise(self._random, shape, mean, spread))

    def conv(
        self,
        x: str,
        filters: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        padded: bool = True,
        gain: float = math.sqrt(2),
    ) -> str:
        """Add a convolution with a bias, as one is once its batch normalisation is folded in."""
        shape = (filters, self.channels[x] // groups, kernel, kernel)
        y = self.node(
            "Conv",
            x,
            self.weight(shape, gain / math.sqrt(math.prod(shape[1:]))),
            self.weight([filters], 0.2),
            dilations=[1, 1],
            group=groups,
            kernel_shape=[kernel] * 2,
            pads=[kernel // 2 if padded else 0] * 4,
            strides=[stride] * 2,
        )
        self.channels[y] = filters
        return y

    def gemm(self, x: str, features: int) -> str:
        """Add a ``Linear`` layer whose input is a matrix."""
        depth = self.channels[x]
        weights, bias = self.weight([features, depth], depth**-0.5), self.weight([features], 0.1)
        y = self.node("Gemm", x, weights, bias, alpha=1.0, beta=1.0, transB=1)
        self.channels[y] = features
        return y

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.constant(shape), allowzero=0)

    def concat(self, parts: Sequence[str], axis: int = 1) -> str:
        y = self.node("Concat", *parts, axis=axis)
        if axis == 1:
            self.channels[y] = sum(self.channels[part] for part in parts)
        return y

    def split(self, x: str, sizes: Sequence[int], axis: int = 1) -> list[str]:
        inputs, name = [x, self.constant(sizes)], f"Split_{len(self._nodes)}"
        parts = [f"{name}.{index}" for index in range(len(sizes))]
        self._nodes.append(helper.make_node("Split", inputs, parts, name, axis=axis))
        if axis == 1:
            self.channels.update(zip(parts, sizes, strict=True))
        return parts

    def finish(self, name: str, output_shape: Sequence[int]) -> bytes:
        """Return the file. Its one output, named "output", is that of the last node."""
        self._nodes[-1].output[0] = "output"
        image_shape = [1, 3, self._size, self._size]
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, image_shape)
        output = helper.make_tensor_value_info("output", TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self._nodes, name, [image], [output], self._weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())
