"""Real network architectures as ONNX files, for a demo that downloads nothing.

The weights are seeded noise, scaled so that activations keep their size from layer to layer. The
answers mean nothing, but the work is that of the trained network.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trilane.runtime.tensors import Array

_CLASSES = 1000


def resnet18(
    *, batch: int = 1, size: int = 224, weights: Mapping[str, Array] | None = None
) -> bytes:
    """Return a ResNet-18 from "image", of shape (batch, 3, size, size), to "logits".

    ``weights`` replaces the noise with real weights, which go by torchvision's names.
    """
    return _ResNet(weights).build("resnet18", _ResNet.basic_block, (2, 2, 2, 2), batch, size)


def resnet50(*, batch: int = 1, size: int = 224) -> bytes:
    """Return a ResNet-50 from "image", of shape (batch, 3, size, size), to "logits"."""
    return _ResNet(None).build("resnet50", _ResNet.bottleneck, (3, 4, 6, 3), batch, size)


class _ResNet:
    """Builds one network. Its methods add nodes, and pass tensors around by name."""

    def __init__(self, weights: Mapping[str, Array] | None) -> None:
        self._weights = weights
        self._random = np.random.default_rng(0)
        self._nodes: list[NodeProto] = []
        self._tensors: list[TensorProto] = []
        self._channels = {"image": 3}

    def build(
        self,
        name: str,
        block: Callable[[_ResNet, str, str, int, int], str],
        depths: Sequence[int],
        batch: int,
        size: int,
    ) -> bytes:
        x = self._relu(self._conv_norm("image", "conv1", "bn1", 64, kernel=7, stride=2))
        x = self._node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(depths):
            for index in range(depth):
                prefix, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
                x = self._join(block(self, x, prefix, 64 << stage, stride), x, prefix, stride)
        self._classify(x)
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch, 3, size, size])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, _CLASSES])
        graph = helper.make_graph(self._nodes, name, [image], [logits], self._tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())

    def basic_block(self, x: str, prefix: str, width: int, stride: int) -> str:
        x = self._relu(self._conv_norm(x, f"{prefix}.conv1", f"{prefix}.bn1", width, 3, stride))
        return self._conv_norm(x, f"{prefix}.conv2", f"{prefix}.bn2", width, 3, gain=0.3)

    def bottleneck(self, x: str, prefix: str, width: int, stride: int) -> str:
        x = self._relu(self._conv_norm(x, f"{prefix}.conv1", f"{prefix}.bn1", width, 1))
        x = self._relu(self._conv_norm(x, f"{prefix}.conv2", f"{prefix}.bn2", width, 3, stride))
        return self._conv_norm(x, f"{prefix}.conv3", f"{prefix}.bn3", 4 * width, 1, gain=0.3)

    def _join(self, branch: str, shortcut: str, prefix: str, stride: int) -> str:
        """Add a block's shortcut to its branch, projecting the shortcut if their shapes differ."""
        channels = self._channels[branch]
        if stride > 1 or channels != self._channels[shortcut]:
            names = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
            shortcut = self._conv_norm(shortcut, *names, channels, 1, stride, gain=0.7)
        return self._relu(self._node("Add", f"{prefix}.add", [branch, shortcut]))

    def _classify(self, x: str) -> None:
        x = self._node("Flatten", "flatten", [self._node("GlobalAveragePool", "avgpool", [x])])
        features = self._channels[x]
        weights = self._weight("fc.weight", (_CLASSES, features), 0, math.sqrt(1 / features))
        bias = self._weight("fc.bias", (_CLASSES,), 0, 0.1)
        self._node("Gemm", "logits", [x, weights, bias], transB=1)

    def _conv_norm(
        self,
        x: str,
        conv: str,
        norm: str,
        filters: int,
        kernel: int,
        stride: int = 1,
        gain: float = 1,
    ) -> str:
        shape = (filters, self._channels[x], kernel, kernel)
        weights = self._weight(f"{conv}.weight", shape, 0, math.sqrt(2 / math.prod(shape[1:])))
        x = self._node("Conv", conv, [x, weights], strides=[stride] * 2, pads=[kernel // 2] * 4)
        self._channels[x] = filters
        means = {"weight": gain, "bias": 0, "running_mean": 0, "running_var": 1}
        statistics = [self._weight(f"{norm}.{key}", (filters,), means[key], 0.05) for key in means]
        return self._node("BatchNormalization", norm, [x, *statistics])

    def _relu(self, x: str) -> str:
        return self._node("Relu", f"{x}.relu", [x])

    def _node(self, op_type: str, name: str, inputs: Sequence[str], **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self._channels[name] = self._channels[inputs[0]]
        return name

    def _weight(self, name: str, shape: tuple[int, ...], mean: float, deviation: float) -> str:
        if self._weights is not None:
            array: Array = np.asarray(self._weights[name], np.float32)
        else:
            uniform = self._random.random(shape, np.float32) - 0.5
            array = uniform * (deviation * math.sqrt(12)) + mean
        self._tensors.append(numpy_helper.from_array(array, name))
        return name
