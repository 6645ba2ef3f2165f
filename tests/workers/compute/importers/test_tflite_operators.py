"""Each TFLite operator, in floats and quantised, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.support.real_models import LiteRT
from tests.support.tflite_files import given, one_operator, pack, result, stored, variable
from tests.workers.compute.models import Core, assert_close, integers, noise, run_unoptimised
from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_tflite.model import supported_operators

SHAPE = (2, 6, 7, 4)
X, ROW, POSITIVE = given(noise(*SHAPE)), given(noise(4, seed=1)), given(abs(noise(*SHAPE)) + 0.1)
WHOLE = given(integers(np.int8, 3, 4).astype(np.int32))
WINDOW = {"strideH": 2, "strideW": 1, "fusedActivationFunction": 2}
SAME, VALID = 0, 1


def case(name, *operands, to=None, options=None, **fields):
    return pytest.param(name, operands, to, options, fields, id=name)


def lstm_operands(x, *, coupled=False, peepholes=False, projection=False):
    """Five units, over four features, for a batch of two."""
    outputs, seeds = 3 if projection else 5, iter(range(100))

    def by_gate(count, *shape, wanted=True):
        parts = [noise(*shape, seed=next(seeds)) / 2 if wanted else None for _ in range(count)]
        return [None, *parts[1:]] if coupled else parts

    operands = [x, *by_gate(4, 5, 4), *by_gate(4, 5, outputs), *by_gate(3, 5, wanted=peepholes)]
    operands += [*by_gate(4, 5), *([noise(3, 5), noise(3)] if projection else [None, None])]
    return [*operands, variable(2, outputs), variable(2, 5)]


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


def moving_cases():
    yield case("RESHAPE", X, [4, -1])
    yield case("RESHAPE", X, options="Reshape", newShape=[-1, 2, 2])
    yield case("SQUEEZE", given(noise(1, 3, 1)), options="Squeeze", squeezeDims=[-1])
    yield case("SQUEEZE", given(noise(1, 3, 1)), options="Squeeze")
    yield case("EXPAND_DIMS", X, -1)
    yield case("TILE", X, [1, 2, 1, 3])
    yield case("BROADCAST_TO", ROW, [3, 4])
    yield case("FILL", [2, 3], given(np.float32(7)))
    yield case("SHAPE", X, to=[result(np.int32)], options="Shape", outType=2)
    yield case("TRANSPOSE", X, [3, 0, -2, 1])
    yield case("DEPTH_TO_SPACE", X, options="DepthToSpace", blockSize=2)
    yield case("SPACE_TO_DEPTH", given(noise(1, 4, 6, 3)), options="SpaceToDepth", blockSize=2)
    yield case("CONCATENATION", X, POSITIVE, options="Concatenation", axis=-2)
    yield case("PACK", X, POSITIVE, options="Pack", valuesCount=2, axis=-1)
    yield case("UNPACK", X, to=[result()] * 4, options="Unpack", num=4, axis=3)
    yield case("SPLIT", 1, X, to=[result()] * 3, options="Split", numSplits=3)
    yield case("SPLIT_V", X, [2, -1, 1], 2, to=[result()] * 3, options="SplitV", numSplits=3)
    yield case("GATHER_ND", X, given(np.int32([[1, 5], [0, 2], [1, 0]])))
    yield case("GATHER", X, given(np.int32([[5, 0]])), options="Gather", axis=1)
    yield case("EMBEDDING_LOOKUP", given(np.int32([2, 0])), noise(3, 4))
    yield case(
        "EMBEDDING_LOOKUP", given(np.int32([2, 0])), stored(integers(np.int8, 3, 4), (0.1, 0))
    )
    yield case(
        "HASHTABLE_LOOKUP",
        given(np.int32([9, 4, -1])),
        [-1, 3, 9],
        noise(3, 4),
        to=[result(), result(np.uint8)],
    )
    yield case("PAD", X, [[0, 0], [1, 2], [0, 3], [0, 0]])
    yield case("PADV2", X, [[0, 1], [1, 2], [0, 0], [2, 0]], np.float32([2.5]))
    for mode in (0, 1):
        yield case(
            "MIRROR_PAD", X, [[0, 0], [1, 2], [3, 0], [0, 0]], options="MirrorPad", mode=mode
        )
    yield case("SLICE", X, given(np.int32([0, 1, 2, 3])), [1, -1, 3, -1])
    bounds = [1, -1, 1, 0], [2, 1, 6, 3], [1, -2, 2, 1]
    for masks in (
        {},
        {"beginMask": 6, "endMask": 10},
        {"shrinkAxisMask": 5},
        {"ellipsisMask": 1},
        {"newAxisMask": 2, "shrinkAxisMask": 1},
    ):
        yield case("STRIDED_SLICE", X, *bounds, options="StridedSlice", **masks)
        computed = [given(np.int32(bound)) for bound in bounds[:2]]
        yield case("STRIDED_SLICE", X, *computed, bounds[2], options="StridedSlice", **masks)
    for fields in (
        {},
        {"coupled": True, "peepholes": True},
        {"peepholes": True, "projection": True},
    ):
        for major in (False, True):
            x = given(noise(6, 2, 4) if major else noise(2, 6, 4))
            yield case(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                *lstm_operands(x, **fields),
                options="UnidirectionalSequenceLSTM",
                fusedActivationFunction=4,
                cellClip=0.6,
                projClip=0.9,
                timeMajor=major,
            )
    yield case(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        given(noise(2, 6, 4)),
        noise(5, 4),
        noise(5, 5),
        noise(5),
        variable(2, 5),
        options="SequenceRNN",
        fusedActivationFunction=4,
    )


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
    yield case("MEAN", x, [1, 2], to=wide, options="Reducer", keepDims=True)
    yield case("RELU", x, to=wide)
    yield case("LEAKY_RELU", x, to=wide, options="LeakyRelu", alpha=0.2)
    yield case("PAD", x, [[0, 0], [1, 2], [0, 3], [0, 0]], to=same)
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


CASES = [*elementwise_cases(), *float_cases(), *moving_cases(), *hybrid_cases()]
CASES += [each for dtype in (np.uint8, np.int8, np.int16) for each in quantised_cases(dtype)]

STEPWISE = [
    case(
        "LSTM",
        *lstm_operands(given(noise(2, 4)), peepholes=True, projection=True),
        options="LSTM",
        fusedActivationFunction=4,
    ),
    case(
        "RNN",
        given(noise(2, 4)),
        noise(5, 4),
        noise(5, 5),
        noise(5),
        variable(2, 5),
        options="RNN",
        fusedActivationFunction=4,
    ),
    case(
        "SVDF",
        given(noise(2, 4)),
        noise(6, 4),
        noise(6, 3),
        noise(3),
        variable(2, 18),
        options="SVDF",
        rank=2,
    ),
]
FIELDS = ("name", "operands", "to", "options", "fields")


@pytest.mark.parametrize(FIELDS, CASES)
def test_operator(name, operands, to, options, fields):
    model, inputs = one_operator(name, operands, to, options, **fields)
    reference = name != "LOCAL_RESPONSE_NORMALIZATION"  # whose window there lacks its last channel
    core, expected = Core(pack(model)), LiteRT(pack(model), reference=reference).run(*inputs)
    for results in (core.run(*inputs), run_unoptimised(pack(model), *inputs)):
        if core.signature.outputs[0].quant:
            assert (results[0].shape, results[0].dtype) == (expected[0].shape, expected[0].dtype)
            assert np.abs(results[0].astype(int) - expected[0]).max() <= 1
            assert len(np.unique(expected[0])) > 3
        else:
            assert_close(results, expected, 1e-5)


@pytest.mark.parametrize(FIELDS, STEPWISE)
def test_a_single_step_takes_and_returns_its_state(name, operands, to, options, fields):
    model, (x,) = one_operator(name, operands, to, options, **fields)
    core, theirs = Core(pack(model)), LiteRT(pack(model))
    states = [np.zeros(spec.shape, spec.dtype) for spec in core.signature.inputs[1:]]
    for step in range(5):
        y, *states = core.run(x + step / 3, *states)
        assert_close([y], theirs.run(x + step / 3, fresh=step == 0), 1e-5)


def test_every_operator_has_a_case():
    assert {each.values[0] for each in CASES + STEPWISE} == supported_operators()


def refusal(model):
    with pytest.raises(NotSupportedError) as caught:
        Core(pack(model))
    return str(caught.value)


def test_an_option_that_is_not_implemented_is_refused():
    model, _ = one_operator("GATHER", [X, [[0], [1]]], options="Gather", axis=1, batchDims=1)
    assert "GATHER with option BatchDims (node 'result2')" in refusal(model)
    model, _ = one_operator("ADD", [X, X], options="Add", fusedActivationFunction=5)
    assert "ADD with fused activation 5" in refusal(model)


def test_one_message_names_every_unsupported_operator():
    model, _ = one_operator("UNIQUE", [ROW], [result(), result(), result()])
    graph, custom = model.subgraphs[0], schema.OperatorCodeT(32, "Detect", 1, 32)
    model.operatorCodes.append(custom)
    graph.operators = [schema.OperatorT(0, [0], [1, 2]), schema.OperatorT(1, [1], [3])]
    assert "UNIQUE (node 'result1'); custom operator 'Detect' (node 'result3')" in refusal(model)


def test_an_operator_that_is_numbered_only_in_the_new_field():
    model, (x,) = one_operator("NEG", [ROW])
    model.operatorCodes[0].deprecatedBuiltinCode = 0
    assert (Core(pack(model)).run(x)[0] == -x).all()
