"""YOLOv8n, a detector, with seeded weights."""

from __future__ import annotations

import numpy as np

from benchmarks.zoo.network import Network

_SIZE = 640
_STRIDES = (8, 16, 32)
_CLASSES = 80
_BINS = 16


def yolov8n() -> bytes:
    """Return a file that maps a 640 x 640 image to a box and 80 scores for each of 8,400 cells."""
    net = Network(_SIZE)
    _detect(net, _neck(net, *_backbone(net)))
    return net.finish("yolov8n", [1, 4 + _CLASSES, sum((_SIZE // s) ** 2 for s in _STRIDES)])


def _backbone(net: Network) -> list[str]:
    """Return the features at each of the three strides."""
    x, stages = _conv(net, "image", 16, 3, 2), []
    for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1)):
        x = _c2f(net, _conv(net, x, width, 3, 2), width, depth, shortcut=True)
        stages.append(x)
    return [*stages[1:3], _sppf(net, x)]


def _neck(net: Network, fine: str, middle: str, coarse: str) -> list[str]:
    middle = _c2f(net, net.concat([_upsample(net, coarse), middle]), 128)
    fine = _c2f(net, net.concat([_upsample(net, middle), fine]), 64)
    middle = _c2f(net, net.concat([_conv(net, fine, 64, 3, 2), middle]), 128)
    coarse = _c2f(net, net.concat([_conv(net, middle, 128, 3, 2), coarse]), 256)
    return [fine, middle, coarse]


def _detect(net: Network, levels: list[str]) -> None:
    widths = 4 * _BINS, _CLASSES
    maps = [net.concat([_branch(net, x, width) for width in widths]) for x in levels]
    cells = net.concat([net.reshape(x, 1, sum(widths), -1) for x in maps], axis=2)
    bins, logits = net.split(cells, widths)
    net.concat([_boxes(net, _distances(net, bins)), net.node("Sigmoid", logits)])


def _branch(net: Network, x: str, width: int) -> str:
    return net.conv(_conv(net, _conv(net, x, width, 3), width, 3), width)


def _distances(net: Network, bins: str) -> str:
    """Each side's distance from its cell is the mean of a distribution over 16 bins."""
    x = net.node("Transpose", net.reshape(bins, 1, 4, _BINS, -1), perm=[0, 2, 1, 3])
    ramp = net.stored(np.arange(_BINS, dtype=np.float32).reshape(1, _BINS, 1, 1))
    x = net.node("Conv", net.node("Softmax", x, axis=1), ramp, kernel_shape=[1, 1])
    return net.reshape(x, 1, 4, -1)


def _boxes(net: Network, distances: str) -> str:
    """Return each box's centre, width and height in pixels."""
    grids = [np.indices([_SIZE // stride] * 2)[::-1].reshape(1, 2, -1) for stride in _STRIDES]
    centres = np.concatenate(grids, axis=2) + 0.5
    strides = np.repeat(_STRIDES, [grid.shape[2] for grid in grids])[None]
    before, after = (
        net.node("Slice", distances, *(net.constant([n]) for n in (start, start + 2, 1)))
        for start in (0, 2)
    )
    low = net.node("Sub", net.constant(centres, np.float32), before)
    high = net.node("Add", net.constant(centres, np.float32), after)
    middle = net.node("Div", net.node("Add", low, high), net.constant(2, np.float32))
    boxes = net.concat([middle, net.node("Sub", high, low)])
    return net.node("Mul", boxes, net.constant(strides, np.float32))


def _c2f(net: Network, x: str, width: int, depth: int = 1, *, shortcut: bool = False) -> str:
    half = width // 2
    parts = net.split(_conv(net, x, width), [half, half])
    for _ in range(depth):
        y = _conv(net, _conv(net, parts[-1], half, 3), half, 3)
        parts.append(net.node("Add", parts[-1], y) if shortcut else y)
    return _conv(net, net.concat(parts), width)


def _sppf(net: Network, x: str) -> str:
    window = {"ceil_mode": 0, "kernel_shape": [5, 5], "pads": [2] * 4, "strides": [1, 1]}
    parts = [_conv(net, x, net.channels[x] // 2)]
    for _ in range(3):
        parts.append(net.node("MaxPool", parts[-1], **window))
    return _conv(net, net.concat(parts), net.channels[x])


def _upsample(net: Network, x: str) -> str:
    return net.node(
        "Resize",
        x,
        "",
        net.constant([1, 1, 2, 2], np.float32),
        coordinate_transformation_mode="asymmetric",
        cubic_coeff_a=-0.75,
        mode="nearest",
        nearest_mode="floor",
    )


def _conv(net: Network, x: str, filters: int, kernel: int = 1, stride: int = 1) -> str:
    """Add a convolution and its SiLU."""
    y = net.conv(x, filters, kernel, stride, gain=1.55)
    return net.node("Mul", y, net.node("Sigmoid", y))
