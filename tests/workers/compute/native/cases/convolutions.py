"""Convolutions of floats and of bytes, and pools."""

import math

import numpy as np

from tests.workers.compute.native.cases.base import by_name, case
from tests.workers.compute.native.cases.products import (
    BYTE_PAIRS,
    draw_byte_weights,
    draw_zero_points,
)
from tests.workers.compute.native.support.drawing import EPSILON
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.native.lowering.families import winograd, winograd_lines
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.integers import IntegerConv
from trilane.workers.compute.ops.layers.pool import AveragePool, MaxPool, SumPool

_WINOGRAD_ERRORS = {(3, 4): 0, (3, 6): 16, (5, 6): 16}
"""By taps and side, in roundings of the largest sum of the products' sizes. The transforms of the
small square only add and halve, which is exact here."""


def _window(draw, kernel, longest, *, pools=False):
    """Give the attributes of a window, and the spatial sizes of an input that it fits."""
    rank = len(kernel)
    strides, dilations = (draw.numbers(rank, 1, draw.choice([1, most])) for most in (3, 2))
    attributes, pads = {"strides": strides, "dilations": dilations}, (0,) * 2 * rank
    if draw.chance(0.2):
        attributes["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER"])
    elif draw.chance(0.8):
        pads = attributes["pads"] = tuple(draw.number(0, taps - pools) for taps in kernel * 2)
    least = [
        max((taps - 1) * dilation + 1 - sum(pads[axis::rank]), 1)
        for axis, (taps, dilation) in enumerate(zip(kernel, dilations, strict=True))
    ]
    return attributes, [draw.dim(size + draw.number(0, longest)) for size in least]


def _image(draw, sizes, channels, dtype=np.float32):
    return draw.input((*draw.dims(1, 1, 2), *sizes, draw.dim(channels)), dtype)


def _dense_geometry(draw, rank):
    """Give the attributes, the input's spatial sizes and the shape of the weights."""
    kernel = draw.numbers(rank, 1, draw.choice([1, 3, 3, 6 - rank]))
    attributes, sizes = _window(draw, kernel, {1: 40, 2: 9, 3: 3}[rank])
    groups = attributes["group"] = draw.choice([1, 1, 2, 3])
    depth = max(draw.width(2), 1 + (groups > 1))
    return attributes, sizes, (*kernel, depth, groups * draw.width())


def _depthwise_geometry(draw):
    rank = draw.choice([1, 2, 2])
    kernel = (*draw.numbers(rank - 1, 1, 4), draw.choice([1, 2, 3, 3, 3, 5, 7, 9, 11]))
    attributes, sizes = _window(draw, kernel, 20)
    groups = attributes["group"] = max(draw.width(3), 2)
    return attributes, sizes, (*kernel, 1, groups * draw.choice([1, 1, 1, 2]))


def _convolve_floats(draw, attributes, sizes, shape):
    x = _image(draw, sizes, shape[-2] * attributes["group"])
    bias = draw.choice([draw.constant, draw.constant, draw.input, lambda _: None])(shape[-1:])
    return draw.emit(Conv(**attributes), x, draw.constant(shape), bias)


def _convolve_bytes(draw, types, attributes, sizes, shape):
    op, x = (
        IntegerConv(**attributes),
        _image(draw, sizes, shape[-2] * attributes["group"], types[0]),
    )
    weights = draw_byte_weights(draw, shape, types[1])
    zeros = draw_zero_points(draw, types, shape[-1])
    steps = [
        draw.reference(stored).astype(np.int64) - draw.reference(zero)
        for stored, zero in zip((x, weights), zeros, strict=True)
    ]
    y = draw.emit(op, x, weights, *zeros)
    expect_with_epilogue(draw, y, oracle=_convolve_plainly(op, *steps))


def _convolve_plainly(op, x, weights):
    """The definition, in int64."""
    axes = op.axes(x.shape, weights.shape[:-2])
    x = np.pad(x, [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)])
    total = 0
    for tap in np.ndindex(weights.shape[:-2]):
        met = x
        for number, (axis, place) in enumerate(zip(axes, tap, strict=True), 1):
            met = met.take(place * axis.dilation + np.arange(axis.outputs) * axis.stride, number)
        rows = met.reshape(*met.shape[:-1], op.group, -1)
        filters = weights[tap].reshape(rows.shape[-1], op.group, -1)
        total = total + np.einsum("...gc,cgf->...gf", rows, filters)
    return total.reshape(*total.shape[:-2], -1)


def _use_winograd(draw, side):
    """Overrule the estimate of which is faster. A side of 0 stands for direct convolution."""
    draw.patches.append((winograd, "choose_side", lambda _: side))
    draw.patches.append((winograd_lines, "_pays", lambda _: bool(side)))


@case("Layer", 2, {f"{rank}d": rank for rank in (1, 2, 3)})
def convolution(draw, rank):
    _use_winograd(draw, 0)
    expect_with_epilogue(draw, _convolve_floats(draw, *_dense_geometry(draw, rank)))


@case("Layer", 1, BYTE_PAIRS, multiplies_bytes=True)
def integer_convolution(draw, types):
    _convolve_bytes(draw, types, *_dense_geometry(draw, draw.choice([1, 2, 2, 3])))


@case("Sliding", 4)
def depthwise_convolution(draw):
    expect_with_epilogue(draw, _convolve_floats(draw, *_depthwise_geometry(draw)))


@case("Sliding")
def depthwise_convolution_with_two_rewrites(draw):
    """Its channels have to be repeated, and its bias has to be split off since it is an input."""
    channels = draw.width(1) + 1
    x, weights = _image(draw, (5, 5), channels), draw.constant((3, 3, 1, 2 * channels))
    draw.expect(draw.emit(Conv(group=channels), x, weights, draw.input([2 * channels])))


@case("Sliding", 1, BYTE_PAIRS)
def integer_depthwise_convolution(draw, types):
    _convolve_bytes(draw, types, *_depthwise_geometry(draw))


@case(
    "WinogradLayer",
    1,
    {f"{taps}x{taps}-in-{side}": (taps, side) for taps, side in _WINOGRAD_ERRORS},
)
def winograd_convolution(draw, form, more_filters=0):
    taps, side = form
    _use_winograd(draw, side)
    pads = draw.numbers(4, 0, taps - 1)
    shape = taps, taps, draw.width(2), draw.width(4) + more_filters
    sizes = [draw.dim(max(draw.number(1, 15), taps - sum(pads[axis::2]))) for axis in (0, 1)]
    y = _convolve_floats(draw, {"pads": pads, "group": 1}, sizes, shape)
    _expect_within(draw, y, _WINOGRAD_ERRORS[form])


def _expect_within(draw, y, roundings):
    x, weights, _ = (value and abs(draw.reference(value)) for value in y.node.inputs)
    sums = draw.emit(y.node.op, draw.constant((), data=x), draw.constant((), data=weights))
    expect_with_epilogue(draw, y, roundings * EPSILON * draw.reference(sums).max())


@case("WinogradLayer", 2)
def winograd_convolution_of_several_panels(draw):
    winograd_convolution(draw, (3, 6), more_filters=128)


@case("WinogradLine", 1, {f"{taps}-taps": taps for taps in (2, 3, 5, 7, 9, 11)})
def winograd_line(draw, taps, more_filters=0):
    _use_winograd(draw, True)
    dilation = draw.choice([1, 1, 2, 3, 5])
    reach = (taps - 1) * dilation
    pads = draw.numbers(2, 0, reach)
    size = draw.dim(max(draw.number(1, 70), reach + 1 - sum(pads)))
    attributes = {"pads": pads, "dilations": (dilation,), "group": 1}
    shape = taps, draw.width(2), draw.width(4) + more_filters
    _expect_within(draw, _convolve_floats(draw, attributes, [size], shape), 16)


@case("WinogradLine", 2)
def winograd_line_of_several_panels(draw):
    winograd_line(draw, 8, more_filters=128)


@case("Layer", 3)
def transposed_convolution(draw):
    """The compiler leaves it to numpy if the strides far exceed the kernel, so these do not."""
    _use_winograd(draw, 0)
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2])
    kernel, reach = draw.numbers(rank, 1, 6 - rank), draw.number(1, 2)
    dilations = (*[1] * (rank - 1), reach if rank < 3 else 1)
    strides = tuple(draw.choice([n for n in (1, 2, 3, 4) if taps % n == 0]) for taps in kernel)
    strides = (*strides[:-1], draw.number(1, kernel[-1]))
    sizes = draw.dims(rank, 1, 11 - 2 * rank)
    spans = zip(sizes, strides, kernel, dilations, strict=True)
    whole = [(size - 1) * stride + (taps - 1) * gap + 1 for size, stride, taps, gap in spans]
    attributes = draw.choice(
        [
            {"pads": tuple(draw.number(0, min((size - 1) // 2, 4)) for size in whole * 2)},
            {"auto_pad": draw.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])},
        ]
    )
    attributes["output_padding"] = tuple(draw.number(0, stride - 1) for stride in strides)
    op = ConvTranspose(strides=strides, dilations=dilations, group=groups, **attributes)
    channels, filters = groups * max(draw.width(1), groups), draw.width(1)
    x, weights = _image(draw, sizes, channels), draw.constant((*kernel, channels, filters))
    bias = draw.constant([groups * filters]) if draw.chance() else None
    draw.expect(draw.emit(op, x, weights, bias))


def _pool_of(draw, kind, dtype=np.float32):
    rank = draw.choice([1, 2, 2])
    kernel = (*draw.numbers(rank - 1, 1, 4), draw.choice([1, 2, 2, 3, 3, 5, 8, 13]))
    attributes, sizes = _window(draw, kernel, 20, pools=True)
    attributes |= {"kernel_shape": kernel, "ceil_mode": draw.number(0, 1)}
    if kind is AveragePool and not (attributes["ceil_mode"] and max(attributes["dilations"]) > 1):
        attributes["count_include_pad"] = draw.number(0, 1)
    return draw.emit(kind(**attributes), _image(draw, sizes, draw.width(3), dtype))


@case("Sliding", 2, by_name(MaxPool, SumPool, AveragePool))
def pool(draw, kind):
    y = _pool_of(draw, kind)
    if draw.chance(0.3):
        draw.arrays[0] = draw.sprinkled(draw.arrays[0])
    # The sums are exact. The reference divides once for each axis, and the kernel once in all.
    error = 4 * EPSILON * abs(draw.reference(y)) if kind is AveragePool else None
    expect_with_epilogue(draw, y, error)


@case("Sliding", 1, {"int8": np.int8, "uint8": np.uint8})
def byte_pool(draw, dtype):
    expect_with_epilogue(draw, _pool_of(draw, MaxPool, dtype))


@case("Sliding")
def integer_depthwise_convolution_at_its_limit(draw):
    """The kernel sums in float32, and these are the largest sums that it is trusted with."""
    kernel, channels = (43, 6), draw.width(1) + 1
    shape, (full, zero) = (1, 43, 9, channels), draw.choice([(255, 0), (0, 255)])
    x = draw.input(shape, data=np.full(shape, full, np.uint8))
    weights = draw.constant((), data=np.full((*kernel, 1, channels), 255, np.uint8))
    zeros = [draw.constant((), data=np.uint8(number)) for number in (zero, 0)]
    exact = np.full((1, 1, 4, channels), math.prod(kernel) * 255 * (full - zero))
    draw.expect(draw.emit(IntegerConv(group=channels), x, weights, *zeros), oracle=exact)


@case("Reducing")
def pool_of_the_whole_image(draw):
    sizes = draw.numbers(2, 1, 9)
    y = draw.emit(AveragePool(kernel_shape=sizes), _image(draw, sizes, draw.width()))
    draw.expect(y, 4 * EPSILON * abs(draw.reference(y)))
