"""Convolutions and pools against onnxruntime."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_onnxruntime
from trilane.runtime.errors import NotSupportedError

CONVOLUTIONS = {
    "stem": ((1, 3, 70, 61), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "one channel": ((3, 1, 28, 28), (8, 1, 5, 5), {"auto_pad": "SAME_UPPER"}),
    "one filter": ((2, 5, 9, 9), (1, 5, 3, 3), {}),
    "pointwise": ((2, 24, 50, 60), (40, 24, 1, 1), {}),
    "pointwise, strided": ((2, 8, 9, 10), (4, 8, 1, 1), {"strides": [2, 3]}),
    "pointwise, padded": ((1, 8, 5, 5), (4, 8, 1, 1), {"pads": [2, 0, 1, 3]}),
    "only padding in a tile": ((1, 64, 2, 300), (4, 64, 3, 3), {"pads": [9, 0, 9, 0]}),
    "same lower": ((1, 4, 9, 8), (6, 4, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "valid": ((1, 4, 9, 8), (6, 4, 3, 2), {"auto_pad": "VALID", "strides": [2, 2]}),
    "dilated": ((1, 40, 30, 31), (33, 40, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    "grouped": ((2, 12, 11, 9), (18, 4, 3, 3), {"group": 3, "pads": [1, 0, 0, 1]}),
    "depthwise": ((2, 16, 90, 70), (16, 1, 3, 3), {"group": 16, "pads": [1, 1, 1, 1]}),
    "depthwise, strided": ((1, 8, 15, 14), (8, 1, 5, 5), {"group": 8, "strides": [2, 2]}),
    "depthwise, dilated": ((1, 8, 15, 14), (8, 1, 3, 3), {"group": 8, "dilations": [2, 2]}),
    "depthwise, multiplied": ((1, 4, 8, 8), (12, 1, 3, 3), {"group": 4}),
    "1-d": ((2, 6, 5000), (7, 6, 5), {"strides": [2], "pads": [1, 2]}),
    "1-d depthwise": ((2, 60, 3001), (60, 1, 3), {"group": 60, "pads": [1, 1]}),
    "3-d": ((2, 3, 6, 7, 8), (4, 3, 2, 3, 3), {"strides": [1, 2, 1], "pads": [1, 0, 1, 0, 1, 1]}),
    "3-d depthwise": ((1, 3, 6, 7, 8), (3, 1, 2, 3, 3), {"group": 3}),
    "many small images": ((70, 8, 4, 4), (8, 8, 3, 3), {"pads": [1, 1, 1, 1]}),
    "deep, few pixels": ((1, 256, 7, 7), (256, 256, 3, 3), {"strides": [2, 2]}),
    "kernel as large as the image": ((2, 4, 5, 5), (3, 4, 5, 5), {}),
}

WINOGRAD = {
    "whole blocks": ((1, 32, 56, 56), {"pads": [1, 1, 1, 1]}),
    "ragged blocks": ((2, 33, 45, 38), {"pads": [1, 1, 1, 1]}),
    "small": ((5, 64, 7, 7), {"auto_pad": "SAME_LOWER"}),
    "unpadded": ((1, 32, 15, 18), {}),
    "uneven padding": ((1, 32, 13, 13), {"pads": [0, 3, 7, 1]}),
    "wide": ((1, 32, 3, 600), {"pads": [1, 1, 1, 1]}),
    "many images": ((19, 32, 12, 12), {"pads": [1, 1, 1, 1]}),
    "deep": ((1, 256, 14, 14), {"pads": [1, 1, 1, 1]}),
}

STEMS = [
    ((1, 3, 224, 224), (7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((3, 3, 21, 30), (7, 7), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((2, 3, 67, 67), (11, 11), {"strides": [4, 4], "pads": [2, 2, 2, 2]}),
    ((40, 8, 6, 7), (5, 5), {"pads": [2, 0, 1, 4]}),
    ((1, 16, 9, 700), (3, 3), {"strides": [2, 1]}),
    ((1, 40, 2, 9), (2, 1), {"strides": [1, 3]}),
]

POOLS = [
    ((2, 5, 13, 12), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 64, 112, 40), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 3, 13, 12), {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1}),
    ((1, 3, 6, 5), {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    ((1, 3, 8, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    ((1, 3, 9, 8), {"kernel_shape": [2, 4], "auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ((1, 3, 9, 8), {"kernel_shape": [2, 4], "auto_pad": "SAME_LOWER"}),
    ((1, 3, 11, 11), {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [1, 1, 0, 1]}),
    ((1, 3, 2, 2), {"kernel_shape": [5, 5], "pads": [2, 2, 2, 2]}),
    ((1, 3, 7, 7), {"kernel_shape": [1, 1], "strides": [2, 2]}),
    ((2, 4, 30), {"kernel_shape": [4], "strides": [3], "pads": [2, 1]}),
    ((1, 2, 5, 6, 7), {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2]}),
]


@pytest.mark.parametrize(("shape", "kernel", "attributes"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolution(shape, kernel, attributes):
    b = Builder()
    y = b.Conv(b.input("x", shape), noise(*kernel), noise(kernel[0]), **attributes)
    check(b.build(y), noise(*shape))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("shape", "attributes"), WINOGRAD.values(), ids=WINOGRAD)
def test_winograd(shape, attributes, dynamic):
    b, channels = Builder(), shape[1]
    x = b.input("x", (None, channels, None, None) if dynamic else shape)
    first, second = (
        b.Conv(x, noise(filters, channels, 3, 3), noise(filters), **attributes)
        for filters in (channels, 40)
    )
    residual = b.Conv(x, noise(40, channels, 3, 3, seed=1), **attributes)
    core = check(b.build(first, b.Relu(b.Add(second, residual))), noise(*shape))
    assert core.operators().count("WinogradConv") == 3


@pytest.mark.parametrize(
    ("taps", "dilation"),
    [(2, 1), (3, 1), (3, 12), (4, 2), (5, 6), (6, 1), (7, 3), (11, 5), (13, 1)],
)
def test_winograd_along_one_axis(taps, dilation):
    b, half = Builder(), taps * dilation // 2
    x = b.input("x", (None, 72, None))
    y = b.Conv(x, noise(100, 72, taps), noise(100), dilations=[dilation], pads=[half, half + 1])
    core = Core(model := b.build(b.LeakyRelu(y)))
    assert "WinogradConv" in core.operators()
    for shape in [(1, 72, 1), (3, 72, 50), (2, 72, 3001)]:
        assert_close(core.run(noise(*shape)), run_onnxruntime(model, noise(*shape)), 1e-5)


@pytest.mark.parametrize(("shape", "kernel", "attributes"), STEMS)
def test_first_layers_of_any_size(shape, kernel, attributes):
    b = Builder()
    x = b.input("x", (None, shape[1], None, None))
    y = b.Conv(x, noise(32, shape[1], *kernel), noise(32), **attributes)
    assert "Relu" not in check(b.build(b.Relu(y)), noise(*shape)).operators()


@pytest.mark.parametrize(
    ("op_type", "mode"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
@pytest.mark.parametrize(("shape", "attributes"), POOLS)
def test_pool(op_type, mode, shape, attributes):
    b = Builder(opset=19)
    y = getattr(b, op_type)(b.input("x", shape), **attributes, **mode)
    check(b.build(y), noise(*shape) - np.float32(2))


@pytest.mark.parametrize(
    "attributes", [{"auto_pad": "SAME_UPPER"}, {"ceil_mode": 1, "count_include_pad": 1}]
)
def test_dilated_averages_whose_meaning_is_disputed_are_refused(attributes):
    b = Builder(opset=19)
    y = b.AveragePool(b.input("x", (1, 1, 12)), kernel_shape=[2], dilations=[2], **attributes)
    with pytest.raises(NotSupportedError, match="AveragePool with attributes"):
        Core(b.build(y))
