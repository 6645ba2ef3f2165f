"""Operators on quantised tensors, or with quantised weights."""

import numpy as np

from tests.support.tflite_files import given, result, stored
from tests.workers.compute.importers.from_tflite.cases.base import (
    SHAPE,
    WINDOW,
    X,
    case,
)
from tests.workers.compute.models import integers, noise


def quantised_cases(dtype):
    limits = np.iinfo(dtype)
    unit = 2.0 ** (8 - limits.bits)
    middle = 0 if dtype == np.int16 else limits.min + 128
    shift = 0 if dtype == np.int16 else 9
    own = (0.03 * unit, middle + shift)
    x, other = (
        given(integers(dtype, *SHAPE), own),
        given(integers(dtype, *SHAPE, seed=1), (0.02 * unit, middle)),
    )
    same, wide = [result(dtype, own)], [result(dtype, (0.07 * unit, middle - shift))]

    def weighted(*shape, axis=0):
        """uint8 has one scale and a zero point, and the others a scale for each channel."""
        scales = 0.004 if dtype == np.uint8 else np.linspace(0.002, 0.005, shape[axis])
        kind, zero = (np.uint8, 120) if dtype == np.uint8 else (np.int8, 0)
        bias = (noise(shape[axis]) * 3000).astype(np.int64 if dtype == np.int16 else np.int32)
        weights = integers(kind, *shape).clip(-127)
        return stored(weights, (scales, zero), axis), stored(bias, (np.multiply(scales, own[0]), 0))

    yield case("CONV_2D", x, *weighted(6, 3, 2, 4), to=wide, options="Conv2D", strideH=2, strideW=1)
    yield case(
        "DEPTHWISE_CONV_2D",
        x,
        *weighted(1, 3, 3, 4, axis=3),
        to=wide,
        options="DepthwiseConv2D",
        depthMultiplier=1,
        **WINDOW,
    )
    yield case(
        "FULLY_CONNECTED",
        x,
        *weighted(5, 28),
        to=wide,
        options="FullyConnected",
        fusedActivationFunction=1,
    )
    weights, bias = weighted(3, 3, 2, 4)
    yield case(
        "TRANSPOSE_CONV",
        [2, 12, 7, 3],
        weights,
        x,
        bias,
        to=wide,
        options="TransposeConv",
        strideH=2,
        strideW=1,
    )
    for name in ("ADD", "SUB", "MUL"):
        yield case(
            name,
            x,
            other,
            to=wide,
            options=name.title(),
            **({} if name == "MUL" else {"potScaleInt16": False}),
        )
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield case(
            name, x, to=same, options="Pool2D", filterHeight=2, filterWidth=2, strideH=1, strideW=2
        )
    # These ignore that the scales differ.
    yield case("MAXIMUM", x, other, to=wide)
    yield case("SELECT_V2", given(X.array > 0), x, other, to=wide)
    yield case("MAX_POOL_2D", x, to=wide, options="Pool2D", filterHeight=2, filterWidth=2, **WINDOW)
    if dtype != np.uint8:
        yield case("NEG", x, to=wide)
        yield case("FLOOR_MOD", x, stored(dtype([7, -9, 20, 3]), own), to=wide)
        yield case("FLOOR_DIV", x, stored(dtype([7, -9, 20, 3]), own), to=wide)
    yield case("MEAN", x, [1, 2], to=wide, options="Reducer", keepDims=True)
    yield case("RELU", x, to=wide)
    yield case("LEAKY_RELU", x, to=wide, options="LeakyRelu", alpha=0.2)
    yield case("PAD", x, [[0, 0], [1, 2], [0, 3], [0, 0]], to=same)
    yield case("PAD", x, [[0, 0], [1, 2], [0, 3], [0, 0]], to=wide)
    yield case("RESIZE_NEAREST_NEIGHBOR", x, [9, 9], to=same, options="ResizeNearestNeighbor")
    yield case("TRANSPOSE", x, [3, 0, 2, 1], to=same)
    yield case(
        "CONCATENATION", x, given(other.array, own), to=same, options="Concatenation", axis=1
    )
    yield case("QUANTIZE", X, to=same)
    yield case("QUANTIZE", x, to=[result(np.int8, (0.05, -3))])
    yield case("DEQUANTIZE", x)
    if dtype != np.int16:  # LiteRT approximates these by tables, or in fixed point, at 16 bits.
        yield case("RESIZE_BILINEAR", x, [9, 12], to=same, options="ResizeBilinear")
        yield case("LOGISTIC", x, to=[result(dtype, (1 / 256, limits.min))])
        yield case(
            "SOFTMAX", x, to=[result(dtype, (1 / 256, limits.min))], options="Softmax", beta=1
        )
        yield case("TANH", x, to=[result(dtype, (1 / 128, middle))])
        yield case("L2_NORMALIZATION", x, to=[result(dtype, (1 / 128, middle))], options="L2Norm")
        yield case("HARD_SWISH", x, to=wide)
        yield case("PRELU", x, stored(other.array[0, 0, 0], other.quant), to=wide)
        yield case("ARG_MAX", x, 3, to=[result(np.int64)], options="ArgMax", outputType=4)
    if dtype == np.int8:
        yield case(
            "BATCH_MATMUL", x, other, to=[result(dtype, (0.2, 0))], options="BatchMatMul", adjY=True
        )
        yield case("SQUARED_DIFFERENCE", x, other, to=[result(dtype, (0.2, -128))])
        yield case("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 2]], to=same)
        yield case("RELU_0_TO_1", x, to=[result(dtype, (1 / 256, -128))])
        yield case("TOPK_V2", x, 3, to=[*same, result(np.int32)])
        yield case("GATHER_ND", x, given(np.int32([[1, 5], [0, 2]])), to=same)


def hybrid_cases():
    def weights(*shape, scales, axis=0):
        quant = np.linspace(0.01, 0.02, scales), 0
        return stored(integers(np.int8, *shape).clip(-127), quant, axis)

    x = given(X.array + 0.7)
    for scales in (1, 6):
        yield case(
            "CONV_2D", x, weights(6, 3, 2, 4, scales=scales), noise(6), options="Conv2D", **WINDOW
        )
    yield case(
        "DEPTHWISE_CONV_2D",
        x,
        weights(1, 3, 2, 4, scales=4, axis=3),
        noise(4),
        options="DepthwiseConv2D",
        depthMultiplier=1,
        **WINDOW,
    )
    for asymmetric in (False, True):
        yield case(
            "FULLY_CONNECTED",
            x,
            weights(5, 28, scales=1),
            None,
            options="FullyConnected",
            asymmetricQuantizeInputs=asymmetric,
        )
        yield case(
            "FULLY_CONNECTED",
            given(x.array / 20),
            weights(5, 28, scales=1),
            noise(5),
            options="FullyConnected",
            asymmetricQuantizeInputs=asymmetric,
            fusedActivationFunction=4,
        )


CASES = [each for dtype in (np.uint8, np.int8, np.int16) for each in quantised_cases(dtype)]
CASES += hybrid_cases()
