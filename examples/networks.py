"""Two trained networks for the examples, as graphs on weights from the Hugging Face hub.

Both take one RGB picture, normalised with ImageNet's mean and standard deviation.
"""

from __future__ import annotations

import itertools
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

from trilane import Graph, Tensor

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_WIDTH, _HEADS, _LAYERS = 256, 8, 6
"""Of DETR's transformer."""


def resnet18() -> Graph:
    """A classifier, which gives the scores of ImageNet's 1000 classes."""
    net = _Network("timm/resnet18.a1_in1k")
    features = net.resnet(net.graph.input("image", (1, 224, 224, 3)))
    net.graph.output("scores", net.graph.softmax(net.dense(net.graph.mean(features, [1, 2]), "fc")))
    return net.graph


def detr(size: int) -> Graph:
    """A detector, which gives 100 guesses, each with a box and the scores of COCO's classes.

    A box is its centre's x and y, its width and its height, as fractions of the picture.
    """
    net = _Network("facebook/detr-resnet-50")
    graph, queries = net.graph, net.weights["model.query_position_embeddings.weight"]
    features = net.resnet(
        graph.input("image", (1, size, size, 3)), "model.backbone.conv_encoder.model."
    )
    x = net.dense(graph.reshape(features, [-1, 2048]), "model.input_projection")
    places = _positions(-(-size // 32))
    for layer in (f"model.encoder.layers.{number}" for number in range(_LAYERS)):
        x = net.feed_forward(net.attend(x, x + places, x + places, x, f"{layer}.self_attn"), layer)
    y = graph.constant(np.zeros_like(queries))
    for layer in (f"model.decoder.layers.{number}" for number in range(_LAYERS)):
        y = net.attend(y, y + queries, y + queries, y, f"{layer}.self_attn")
        y = net.feed_forward(
            net.attend(y, y + queries, x + places, x, f"{layer}.encoder_attn"), layer
        )
    box = y = net.normalise(y, "model.decoder.layernorm")
    for number, activation in enumerate([graph.relu, graph.relu, graph.logistic]):
        box = activation(net.dense(box, f"bbox_predictor.layers.{number}"))
    graph.output("boxes", box)
    scores = graph.softmax(net.dense(y, "class_labels_classifier"))
    graph.output("scores", graph.slice(scores, [0], [-1], axes=[1]))  # The last class is "nothing".
    return graph


def imagenet_labels() -> dict[int, str]:
    return _labels("microsoft/resnet-50")


def coco_labels() -> dict[int, str]:
    return _labels("facebook/detr-resnet-50")


def _labels(repository: str) -> dict[int, str]:
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    return {int(number): label for number, label in config["id2label"].items()}


def _positions(side: int) -> NDArray[np.float32]:
    """Encode the row and the column of each place in a square as sines and cosines."""
    rates = 10000 ** -np.linspace(0, 1, _WIDTH // 4, endpoint=False)
    angles = np.outer(np.arange(1, side + 1) / side * 2 * np.pi, rates)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(side, -1)
    return np.float32([[*row, *column] for row in waves for column in waves])


class _Network:
    """Adds layers to a graph, with the weights that have those layers' names."""

    def __init__(self, repository: str) -> None:
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.graph = Graph()

    def conv(self, x: Tensor, name: str, norm: str, stride: int = 1) -> Tensor:
        weights, kernel = self.weights, self.weights[f"{name}.weight"].transpose(0, 2, 3, 1)
        margin = (kernel.shape[1] // 2,) * 2
        y = self.graph.conv(x, kernel, stride=stride, padding=(margin, margin))
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        # The compiler folds this, and a sum and an activation after it, into the convolution.
        return y * scale + (weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale)

    def resnet(self, x: Tensor, prefix: str = "") -> Tensor:
        x = self.graph.relu(self.conv(x, f"{prefix}conv1", f"{prefix}bn1", stride=2))
        x = self.graph.max_pool(x, 3, stride=2, padding=((1, 1), (1, 1)))
        for stage, index in itertools.product((1, 2, 3, 4), range(6)):
            if f"{(block := f'{prefix}layer{stage}.{index}')}.conv1.weight" in self.weights:
                x = self.block(x, block, stride=2 if stage > 1 and index == 0 else 1)
        return x

    def block(self, x: Tensor, name: str, stride: int) -> Tensor:
        """A residual block, of two convolutions or of three. The last but one has the stride."""
        y, last = x, 3 if f"{name}.conv3.weight" in self.weights else 2
        for n in range(1, last + 1):
            y = self.conv(y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == last - 1 else 1)
            y = self.graph.relu(y) if n < last else y
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.graph.relu(y + x)

    def dense(self, x: Tensor, name: str) -> Tensor:
        matrix, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.graph.fully_connected(x, matrix.reshape(len(bias), -1), bias)

    def normalise(self, x: Tensor, name: str) -> Tensor:
        x -= self.graph.mean(x, [1], keep_axes=True)
        x /= self.graph.sqrt(self.graph.mean(x * x, [1], keep_axes=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor, name: str) -> Tensor:
        graph, depth = self.graph, _WIDTH // _HEADS

        def heads(rows: Tensor, part: str, order: tuple[int, ...] = (1, 0, 2)) -> Tensor:
            projected = self.dense(rows, f"{name}.{part}_proj")
            return graph.transpose(graph.reshape(projected, [-1, _HEADS, depth]), order)

        shares = graph.softmax(heads(query, "q") @ heads(key, "k", (1, 2, 0)) * depth**-0.5)
        y = graph.reshape(graph.transpose(shares @ heads(value, "v"), (1, 0, 2)), [-1, _WIDTH])
        return self.normalise(x + self.dense(y, f"{name}.out_proj"), f"{name}_layer_norm")

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        y = self.dense(self.graph.relu(self.dense(x, f"{name}.fc1")), f"{name}.fc2")
        return self.normalise(x + y, f"{name}.final_layer_norm")
