"""Operators that compute on floats and plain integers."""

import numpy as np

from tests.support.tflite_files import given, result
from tests.workers.compute.importers.from_tflite.cases.base import (
    POSITIVE,
    ROW,
    SAME,
    SHAPE,
    VALID,
    WHOLE,
    WINDOW,
    X,
    case,
)
from tests.workers.compute.models import noise


def elementwise_cases():
    unary = ["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX"]
    for name in [*unary, "NEG", "RELU", "RELU6", "RELU_N1_TO_1", "ROUND", "SIN", "SQUARE", "TANH"]:
        yield case(name, given(X.array * 3))
    for name in ("LOG", "SQRT", "RSQRT"):
        yield case(name, POSITIVE)
    for name in ("ADD", "SUB", "MUL", "DIV"):
        yield case(name, ROW, X, options=name.title(), fusedActivationFunction=3)
        yield case(
            name,
            WHOLE,
            [3, -2, 5, 7],
            to=[result(np.int32)],
            options=name.title(),
            fusedActivationFunction=1,
        )
    yield case("FLOOR_DIV", X, ROW)
    yield case("FLOOR_DIV", WHOLE, [3, -2, 5, 7], to=[result(np.int32)])
    for name in ("MAXIMUM", "MINIMUM", "POW", "PRELU", "SQUARED_DIFFERENCE"):
        yield case(name, POSITIVE if name == "POW" else X, ROW)
    for name in ("LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL", "GREATER_EQUAL", "GREATER"):
        yield case(name, WHOLE, WHOLE.array[1], to=[result(bool)])
    for name in ("LOGICAL_AND", "LOGICAL_OR"):
        yield case(name, given(X.array > 0), given(ROW.array > 0), to=[result(bool)])
    yield case("LOGICAL_NOT", given(X.array > 0), to=[result(bool)])
    yield case("RELU_0_TO_1", X)
    yield case("SIGN", given(X.array.round()))
    yield case("ADD_N", X, POSITIVE, X)
    yield case("FLOOR_MOD", X, ROW)
    yield case("FLOOR_MOD", WHOLE, [3, -2, 5, 7], to=[result(np.int32)])
    yield case("BITWISE_XOR", WHOLE, [3, -2, 5, 7], to=[result(np.int32)])
    yield case("RIGHT_SHIFT", WHOLE, [3, -2, 0, 40], to=[result(np.int32)])
    yield case("ATAN2", X, given(noise(*SHAPE, seed=1)))
    edges = np.float32([-np.inf, -1, -0.0, 0, 1, np.inf])
    yield case("ATAN2", *map(given, np.meshgrid(edges, edges)))
    for x in (X, WHOLE):
        bounds = [-50, -0.5, 0, 0, 1, 70]
        yield case("BUCKETIZE", x, to=[result(np.int32)], options="Bucketize", boundaries=bounds)


def float_cases():
    for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
        yield case(name, X, [1, -1, 3], options="Reducer", keepDims=name < "REDUCE_MIN")
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        yield case(name, X, options="Pool2D", filterHeight=3, filterWidth=2, padding=SAME, **WINDOW)
        yield case(name, X, options="Pool2D", filterHeight=1, filterWidth=2, strideH=4, strideW=5)
    for name, table in (
        ("RESIZE_BILINEAR", "ResizeBilinear"),
        ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    ):
        for fields in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            yield case(name, X, [11, 4], options=table, **fields)
            yield case(name, given(noise(1, 14, 26, 1)), [46, 22], options=table, **fields)
    for padding in (SAME, VALID):
        dilated = {"padding": padding, "dilationWFactor": 2, **WINDOW}
        yield case("CONV_2D", X, noise(6, 3, 2, 4), noise(6), options="Conv2D", **dilated)
        yield case("CONV_2D", X, given(noise(6, 2, 2, 2)), noise(6), options="Conv2D", **dilated)
        yield case(
            "DEPTHWISE_CONV_2D",
            X,
            noise(1, 3, 2, 8),
            noise(8),
            options="DepthwiseConv2D",
            depthMultiplier=2,
            **dilated,
        )
        size = [2, 12, 7, 3] if padding == SAME else [2, 13, 8, 3]
        yield case(
            "TRANSPOSE_CONV",
            size,
            noise(3, 3, 2, 4),
            X,
            noise(3),
            options="TransposeConv",
            padding=padding,
            **WINDOW,
        )
    for keep in (False, True):
        yield case(
            "FULLY_CONNECTED", X, noise(5, 4), noise(5), options="FullyConnected", keepNumDims=keep
        )
    yield case(
        "BATCH_MATMUL", X, given(noise(6, 5, 7)), options="BatchMatMul", adjX=True, adjY=True
    )
    yield case("ARG_MAX", X, 2, to=[result(np.int32)], options="ArgMax", outputType=2)
    yield case("ARG_MIN", X, [-1], to=[result(np.int64)], options="ArgMin", outputType=4)
    yield case("CAST", given(X.array * 9), to=[result(np.int32)])
    yield case("DEQUANTIZE", given(X.array.astype(np.float16)))
    yield case("FAKE_QUANT", X, options="FakeQuant", min=-1.3, max=0.9, numBits=5)
    yield case("GELU", X, options="Gelu", approximate=True)
    yield case("GELU", X, options="Gelu")
    yield case("LEAKY_RELU", X, options="LeakyRelu", alpha=0.3)
    yield case("L2_NORMALIZATION", X, options="L2Norm")
    yield case("L2_NORMALIZATION", given(X.array * 1e-8), options="L2Norm")
    yield case(
        "LOCAL_RESPONSE_NORMALIZATION",
        X,
        options="LocalResponseNormalization",
        radius=1,
        bias=2,
        alpha=0.3,
        beta=0.7,
    )
    yield case("SOFTMAX", X, options="Softmax", beta=0.4)
    yield case("SELECT", given([True, False]), X, POSITIVE)
    yield case("SELECT_V2", given(ROW.array > 0), X, ROW)
    for kind in (1, 2):
        yield case(
            "LSH_PROJECTION",
            noise(3, 5),
            WHOLE,
            noise(3),
            to=[result(np.int32)],
            options="LSHProjection",
            type=kind,
        )
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        yield case(name, given(X.array > 0), [0, -1], to=[result(bool)], options="Reducer")
    yield case("MEAN", WHOLE, [0], to=[result(np.int32)], options="Reducer")
    yield case("SUM", X, given(np.int32([1, -1])), options="Reducer")
    for exclusive, reverse in ((False, False), (True, False), (True, True)):
        yield case("CUMSUM", X, -2, options="Cumsum", exclusive=exclusive, reverse=reverse)
    yield case("RANGE", *(given(np.int32(n)) for n in (9, -4, -3)), to=[result(np.int32)])
    yield case("RANGE", *(given(np.float32(n)) for n in (0.5, 4, 0.75)))


def volume_cases():
    x = given(noise(2, 3, 4, 5, 2))
    window = {"options": "Conv3D", "strideD": 2, "strideH": 1, "strideW": 2}
    for padding, size in ((SAME, [2, 6, 4, 9, 3]), (VALID, [2, 6, 6, 11, 3])):
        window |= {"padding": padding, "fusedActivationFunction": 2 * padding}
        yield case("CONV_3D", x, noise(2, 2, 3, 2, 3), noise(3), dilationHFactor=2, **window)
        yield case("CONV_3D_TRANSPOSE", size, noise(2, 3, 3, 3, 2), x, noise(3), **window)
        asked = given(np.int32([2, 12, 7, 3] if padding == SAME else [2, 13, 8, 3]))
        operands = asked, noise(3, 3, 2, 4), X, noise(3)
        yield case("TRANSPOSE_CONV", *operands, options="TransposeConv", padding=padding, **WINDOW)


def ignored_tanh_cases():
    window = WINDOW | {"fusedActivationFunction": 4}
    yield case("MUL", X, ROW, options="Mul", fusedActivationFunction=4)
    yield case("CONV_2D", X, noise(3, 2, 2, 4), noise(3), options="Conv2D", **window)
    yield case("MAX_POOL_2D", X, options="Pool2D", filterHeight=2, filterWidth=2, **window)


CASES = [*elementwise_cases(), *float_cases(), *volume_cases(), *ignored_tanh_cases()]
