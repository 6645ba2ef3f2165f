"""ViT-Small with patches of 16, a vision transformer, with seeded weights."""

from __future__ import annotations

import math

import numpy as np

from benchmarks.zoo.network import Network

_SIZE, _PATCH = 224, 16
_TOKENS = (_SIZE // _PATCH) ** 2 + 1
_WIDTH, _HEADS, _LAYERS = 384, 6, 12


def vit_small() -> bytes:
    """Return a file that maps a 224 x 224 image to 1,000 logits."""
    net = Network(_SIZE)
    x = _embed(net)
    for _ in range(_LAYERS):
        x = net.node("Add", x, _attention(net, _normalise(net, x)))
        x = net.node("Add", x, _feed_forward(net, _normalise(net, x)))
    class_token = net.node("Gather", _normalise(net, x), net.constant(0), axis=1)
    net.channels[class_token] = _WIDTH
    net.gemm(class_token, 1000)
    return net.finish("vit_small", [1, 1000])


def _embed(net: Network) -> str:
    x = net.reshape(net.conv("image", _WIDTH, _PATCH, _PATCH, padded=False), 1, _WIDTH, -1)
    patches = net.node("Transpose", x, perm=[0, 2, 1])
    x = net.node("Concat", net.weight([1, 1, _WIDTH], 0.2), patches, axis=1)
    return net.node("Add", x, net.weight([1, _TOKENS, _WIDTH], 0.2))


def _attention(net: Network, x: str) -> str:
    depth = _WIDTH // _HEADS
    x = net.reshape(_linear(net, x, _WIDTH, 3 * _WIDTH), 1, _TOKENS, 3, _HEADS, depth)
    parts = net.split(net.node("Transpose", x, perm=[2, 0, 3, 1, 4]), [1, 1, 1], axis=0)
    queries, keys, values = (net.node("Squeeze", part, net.constant([0])) for part in parts)
    keys = net.node("Transpose", keys, perm=[0, 1, 3, 2])
    # The exporter gives each side the square root of the scale.
    scaled = (net.node("Mul", side, _scalar(net, depth**-0.25)) for side in (queries, keys))
    weights = net.node("Softmax", net.node("MatMul", *scaled), axis=-1)
    x = net.node("Transpose", net.node("MatMul", weights, values), perm=[0, 2, 1, 3])
    return _linear(net, net.reshape(x, 1, _TOKENS, _WIDTH), _WIDTH, _WIDTH)


def _feed_forward(net: Network, x: str) -> str:
    return _linear(net, _gelu(net, _linear(net, x, _WIDTH, 4 * _WIDTH)), 4 * _WIDTH, _WIDTH)


def _gelu(net: Network, x: str) -> str:
    erf = net.node("Erf", net.node("Div", x, _scalar(net, math.sqrt(2))))
    doubled = net.node("Mul", x, net.node("Add", erf, _scalar(net, 1)))
    return net.node("Mul", doubled, _scalar(net, 0.5))


def _linear(net: Network, x: str, depth: int, features: int) -> str:
    product = net.node("MatMul", x, net.weight([depth, features], depth**-0.5))
    return net.node("Add", net.weight([features], 0.1), product)


def _normalise(net: Network, x: str) -> str:
    scale, bias = net.weight([_WIDTH], 0.1, mean=1), net.weight([_WIDTH], 0.1)
    return net.node("LayerNormalization", x, scale, bias, axis=-1, epsilon=1e-6)


def _scalar(net: Network, value: float) -> str:
    return net.constant(value, np.float32)
