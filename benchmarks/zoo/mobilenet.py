"""MobileNetV3-Large, a classifier, with seeded weights."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.zoo.network import Network


class _Block(NamedTuple):
    kernel: int
    expanded: int
    filters: int
    squeezed: int  # 0 where the block has no squeeze-and-excite
    activation: str
    stride: int


_BLOCKS = (
    _Block(3, 16, 16, 0, "Relu", 1),
    _Block(3, 64, 24, 0, "Relu", 2),
    _Block(3, 72, 24, 0, "Relu", 1),
    _Block(5, 72, 40, 24, "Relu", 2),
    _Block(5, 120, 40, 32, "Relu", 1),
    _Block(5, 120, 40, 32, "Relu", 1),
    _Block(3, 240, 80, 0, "HardSwish", 2),
    _Block(3, 200, 80, 0, "HardSwish", 1),
    _Block(3, 184, 80, 0, "HardSwish", 1),
    _Block(3, 184, 80, 0, "HardSwish", 1),
    _Block(3, 480, 112, 120, "HardSwish", 1),
    _Block(3, 672, 112, 168, "HardSwish", 1),
    _Block(5, 672, 160, 168, "HardSwish", 2),
    _Block(5, 960, 160, 240, "HardSwish", 1),
    _Block(5, 960, 160, 240, "HardSwish", 1),
)


def mobilenet_v3_large() -> bytes:
    """Return a file that maps a 224 x 224 image to 1,000 logits."""
    net = Network(224)
    x = net.node("HardSwish", net.conv("image", 16, 3, 2))
    for block in _BLOCKS:
        x = _inverted_residual(net, x, block)
    x = net.node("GlobalAveragePool", net.node("HardSwish", net.conv(x, 960)))
    x = net.node("HardSwish", net.gemm(net.node("Flatten", x, axis=1), 1280))
    net.gemm(x, 1000)
    return net.finish("mobilenet_v3_large", [1, 1000])


def _inverted_residual(net: Network, x: str, block: _Block) -> str:
    y = x
    if block.expanded != net.channels[x]:
        y = net.node(block.activation, net.conv(y, block.expanded))
    y = net.conv(y, block.expanded, block.kernel, block.stride, groups=block.expanded)
    y = net.node(block.activation, y)
    if block.squeezed:
        y = _squeeze_and_excite(net, y, block.squeezed)
    gain = 2 if block.squeezed else 1  # the gate halves the activations
    if block.stride == 1 and block.filters == net.channels[x]:
        return net.node("Add", net.conv(y, block.filters, gain=gain / 2), x)
    return net.conv(y, block.filters, gain=gain)


def _squeeze_and_excite(net: Network, x: str, squeezed: int) -> str:
    y = net.node("Relu", net.conv(net.node("GlobalAveragePool", x), squeezed))
    gate = net.node("HardSigmoid", net.conv(y, net.channels[x]), alpha=1 / 6)
    return net.node("Mul", gate, x)
