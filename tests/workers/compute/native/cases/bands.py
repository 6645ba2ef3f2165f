"""Chains of image layers, which the compiler is made to run in bands of a few rows."""

import math

import numpy as np

from tests.workers.compute.native.cases.base import case
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.native.lowering import bands
from trilane.workers.compute.native.lowering.families import winograd
from trilane.workers.compute.ops.arithmetic.activations import Clamp
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Mul
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.pool import MaxPool
from trilane.workers.compute.ops.structure.movement import Concat, Transpose


def _window(draw, x, *, keeps_size=False):
    """Give a kernel and its attributes. No row of the result lies wholly in the padding."""
    kernel = tuple(min(draw.choice([1, 2, 3, 3, 5]), size) for size in x.shape[1:3])
    dilations = (draw.number(1, 2) if x.shape[1] > 9 else 1, 1)
    if keeps_size:
        return kernel, {"auto_pad": "SAME_LOWER", "dilations": dilations}
    pads = tuple(draw.number(0, taps - 1) for taps in kernel * 2)
    strides = (draw.choice([1, 1, 2, 3]) if x.shape[1] > 9 else 1, draw.number(1, 2))
    return kernel, {"pads": pads, "strides": strides, "dilations": dilations}


def _convolution(draw, x, *, keeps_size=False):
    """Weights of -1, 0 and 1, and a bounded result, keep every sum exact through any depth."""
    (kernel, attributes), channels = _window(draw, x, keeps_size=keeps_size), x.shape[3]
    filters = channels if keeps_size else draw.width(2)
    groups, shape = draw.choice([(1, (channels, filters)), (channels, (1, channels))])
    weights = draw.rng.integers(-1, 2, (*kernel, *shape))
    if x.dtype == np.float32:
        y = draw.emit(Conv(group=groups, **attributes), x, constant(weights, x.dtype), None)
        return draw.emit(Clamp(-9.0, 9.0), draw.emit(Add(), y, x) if keeps_size else y)
    zeros = draw.constant((), x.dtype), constant(0, np.int8)
    y = draw.emit(IntegerConv(group=groups, **attributes), x, constant(weights, np.int8), *zeros)
    y = draw.emit(Mul(), draw.emit(Cast("float32"), y), constant(1 / 8, np.float32))
    return draw.emit(Quantise.saturating(x.dtype, 100), y)


def _pool(draw, x):
    kernel, attributes = _window(draw, x)
    attributes["dilations"] = ()
    return draw.emit(MaxPool(kernel_shape=kernel, ceil_mode=draw.number(0, 1), **attributes), x)


def _residual(draw, x):
    return _convolution(draw, x, keeps_size=True)


def _branches(draw, x):
    return draw.emit(Concat(-1), _residual(draw, _residual(draw, x)), x)


@case("Banded", 4, {"floats": np.float32, "bytes": np.uint8})
def chain_of_layers(draw, dtype):
    shape = (1, draw.number(12, 40), draw.number(3, 12), draw.choice([3, draw.width(1)]))
    if draw.chance():
        images = [draw.input(shape, dtype)]
    else:
        planar = draw.input((1, shape[3], *shape[1:3]), dtype)
        images = [draw.emit(Transpose((0, 2, 3, 1)), planar)]
    for _ in range(draw.number(2, 4)):
        layer = draw.choice([_convolution, _convolution, _pool, _residual, _branches])
        images.append(layer(draw, images[-1]))
    largest = max(math.prod(x.shape) * x.dtype.itemsize for x in images)
    band_bytes = largest // draw.number(1, min(x.shape[1] for x in images)) + 1
    draw.patches += [
        (winograd, "choose_side", lambda _: 0),
        (bands, "_LARGE_BYTES", 0),
        (bands, "_BAND_BYTES", band_bytes),
        (bands, "_WEIGHT_BYTES", math.inf),
    ]
    draw.expect(images[-1])
    if len(images) > 3 and draw.chance():  # A result that is also an output must stay whole.
        draw.expect(images[-2])
