"""Operators with many attributes, in seeded random combinations, against onnxruntime."""

import random

import numpy as np
import pytest

from tests.support.models import BEYOND_THE_CORE
from tests.workers.compute.models import (
    Builder,
    Core,
    assert_close,
    check,
    integers,
    noise,
    run_onnxruntime,
)
from trilane.runtime.errors import InvalidDataError, NotSupportedError


@pytest.mark.parametrize("seed", range(120))
def test_resize(seed):
    pick, b = random.Random(seed).choice, Builder(opset=19)
    shape = (1, 2, pick([1, 4, 7]), pick([5, 8]))
    places = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ]
    options = {
        "mode": pick(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": pick(places),
    }
    if options["mode"] == "nearest":
        options["nearest_mode"] = pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    elif options["mode"] == "cubic":
        options |= {"exclude_outside": pick([0, 1]), "cubic_coeff_a": pick([-0.5, -0.75])}
    by_scales = np.float32([1, 1, pick([1, 2, 2.5]), pick([0.5, 0.75, 2, 3])])
    target = pick([(by_scales,), ("", [1, 2, pick([2, 8, 11]), pick([1, 2, 16])])])
    x = b.input("x", pick([shape, (None,) * 4]))
    check(b.build(b.Resize(x, "", *target, **options)), noise(*shape))


@pytest.mark.parametrize("seed", range(80))
def test_conv_transpose(seed):
    pick, b = random.Random(seed).choice, Builder()
    rank, groups = pick([1, 2, 2, 3]), pick([1, 2])
    shape, kernel, strides = (
        [pick(sizes) for _ in range(rank)] for sizes in ([3, 4], [3, 4], [1, 2, 3])
    )
    options = pick(
        [
            {"pads": [pick([0, 1, 2]) for _ in range(2 * rank)]},
            {"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])},
            {
                "output_padding": [stride - 1 for stride in strides],
                "dilations": [pick([1, 2])] * rank,
            },
            {
                "output_shape": [
                    size * stride - pick([0, 1])
                    for size, stride in zip(shape, strides, strict=True)
                ]
            },
        ]
    )
    x, weights = b.input("x", (2, 4, *shape)), noise(4, 3, *kernel)
    y = b.ConvTranspose(x, weights, noise(3 * groups), strides=strides, group=groups, **options)
    check(b.build(y), noise(2, 4, *shape))


@pytest.mark.parametrize("seed", range(90))
def test_recurrent(seed):
    pick, b = random.Random(seed).choice, Builder()
    kind, gates, functions = [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)][seed % 3]
    direction = pick(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    options = pick(
        [
            {},
            {"clip": 0.7},
            {
                "activations": ["HardSigmoid", "Tanh", "Relu"][:functions] * ways,
                "activation_alpha": [0.3] * ways,
                "activation_beta": [0.4] * ways,
            },
        ]
    )
    if kind == "GRU":
        options["linear_before_reset"] = pick([0, 1])
    weights = [noise(ways, gates * 3, size, seed=seed) / 2 for size in (4, 3)]
    others = [noise(ways, gates * 6), np.int32([5, 2]), noise(ways, 2, 3)]
    others += [noise(ways, 2, 3, seed=1), noise(ways, 9)] if kind == "LSTM" else []
    results = getattr(b, kind)(
        b.input("x", (None, None, 4)),
        *weights,
        *(pick(["", other]) for other in others),
        hidden_size=3,
        direction=direction,
        outputs=2 + (kind == "LSTM"),
        **options,
    )
    check(b.build(*results), noise(5, 2, 4))


@pytest.mark.parametrize("depth", [3, 4000])
@pytest.mark.parametrize("constant", [False, True])
def test_integer_products_are_exact_past_what_float32_holds(depth, constant):
    b, x = Builder(), integers(np.uint8, 5, depth) | 128
    weights, zeros = integers(np.uint8, depth, 64, seed=1) | 128, integers(np.uint8, 64) // 64
    operand = weights if constant else b.input("w", weights.shape, np.uint8)
    y = b.MatMulInteger(b.input("x", x.shape, np.uint8), operand, np.uint8(3), zeros)
    (result,) = Core(b.build(y)).run(*([x] if constant else [weights, x]))
    assert (result == (x.astype(int) - 3) @ (weights.astype(int) - zeros)).all()


@pytest.mark.parametrize("channels", [3, 32, 128])
def test_integer_convolution_is_exact(channels):
    b, x = Builder(), integers(np.uint8, 1, channels, 22, 22)
    weights = integers(np.uint8, 32, channels, 3, 3, seed=1)
    y = b.ConvInteger(
        b.input("x", x.shape, np.uint8), weights, np.uint8(9), np.uint8(128), pads=[1] * 4
    )
    assert (Core(b.build(y)).run(x)[0] == run_onnxruntime(b.build(y), x)[0]).all()


@pytest.mark.parametrize("weight", [1, 127])
def test_a_product_of_dequantised_bytes_may_exceed_int32(weight):
    b, x = Builder(), np.full((1, 70_000), 255, np.uint8)
    weights = b.DequantizeLinear(np.full((70_000, 2), weight, np.int8), 1.0)
    core = Core(b.build(b.MatMul(b.DequantizeLinear(b.input("x", x.shape, x.dtype), 1.0), weights)))
    assert_close(core.run(x), [np.full((1, 2), 70_000 * 255 * weight, np.float32)], 1e-3)
    assert ("IntegerMatMul" in core.operators()) == (weight == 1)


def test_a_zero_point_whose_size_only_a_run_tells():
    b, x = Builder(), integers(np.uint8, 1, 3, 4, 4)
    image, zero = b.input("x", x.shape, x.dtype), b.input("zero", ("n",), x.dtype)
    check(b.build(b.ConvInteger(image, integers(np.uint8, 2, 3, 1, 1), zero)), x, np.uint8([9]))


def test_float16_is_quantised_in_float32():
    b, x = Builder(opset=21), (noise(200) * 9).astype(np.float16)
    model = b.build(
        b.QuantizeLinear(b.input("x", x.shape, x.dtype), np.float16(0.0013), np.int16(0))
    )
    assert (Core(model).run(x)[0] == run_onnxruntime(model, x)[0]).all()


def test_quantised_convolution_by_channel():
    b, x = Builder(), integers(np.int8, 2, 4, 9, 9)
    weights = (
        integers(np.int8, 6, 2, 3, 3),
        np.linspace(0.01, 0.02, 6, dtype="f"),
        np.zeros(6, "i1"),
    )
    operands = b.input("x", x.shape, np.int8), 0.1, np.int8(-5), *weights, 0.5, np.int8(7)
    model = b.build(b.QLinearConv(*operands, np.int32(noise(6) * 999), group=2, pads=[1] * 4))
    gaps = Core(model).run(x)[0].astype(int) - run_onnxruntime(model, x)[0]
    assert np.abs(gaps).max() <= 1 and np.count_nonzero(gaps) < gaps.size / 100


@pytest.mark.parametrize("seed", range(10))
def test_suppression_gives_as_many_boxes_as_the_data_has(seed):
    b, inputs = Builder(), [np.abs(noise(2, 40, 4, seed=seed)), noise(2, 3, 40, seed=seed)]
    boxes, scores = b.input("boxes", (2, None, 4)), b.input("scores", (2, 3, None))
    limits = [seed * 2], np.float32([0.2]), np.float32([seed / 4])
    chosen = b.NonMaxSuppression(boxes, scores, *limits, center_point_box=seed % 2)
    check(b.build(chosen, b.GatherND(scores, chosen)), *inputs)


def test_only_the_branch_that_is_taken_runs():
    """Each would fail on the other's input. They differ in rank, and one has a branch within."""
    b = Builder()
    x = b.input("x", (None,))

    def square(b):
        matrix = b.Reshape(x, [2, 2])
        positive = b.Greater(b.ReduceSum(matrix, keepdims=0), 0.0)
        return b.branches(
            positive, lambda b: b.MatMul(matrix, noise(2, 5)), lambda b: b.Neg(matrix)
        )

    y = b.branches(b.Equal(b.Size(x), 4), square, lambda b: b.Gather(x, [5]))
    model = b.build(b.Add(y, 1.0))
    core = check(model, noise(6))
    for values in ([1, 2, 3, 4], [-1, -2, -3, -4], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4]):
        values = np.float32(values)
        np.testing.assert_allclose(core.run(values)[0], run_onnxruntime(model, values)[0], 1e-6)
    with pytest.raises(InvalidDataError, match="index 5"):
        core.run(noise(3))


def test_a_condition_that_is_known_leaves_one_branch():
    b = Builder()
    x = b.input("x", (3,))
    y = b.branches(b.Equal(b.Size(x), 3), lambda b: b.Neg(x), lambda b: b.Abs(x))
    assert check(b.build(y), noise(3)).operators() == ["Neg"]


def test_what_is_unsupported_in_either_branch_is_named():
    b = Builder()
    x = b.input("x", (3, 3))
    y = b.branches(
        b.input("c", (), bool),
        lambda b: b.Scaler(x, domain=BEYOND_THE_CORE),
        lambda b: b.Binarizer(x, domain=BEYOND_THE_CORE),
    )
    with pytest.raises(NotSupportedError, match=r"Scaler .*'scaler0'\); Binarizer .*'binarizer2'"):
        Core(b.build(y))


def test_float16_is_widened_once_and_fuses():
    b, x = Builder(), noise(1, 8, 9, 9).astype(np.float16)
    y = b.input("x", x.shape, np.float16)
    for seed in range(2):
        y = b.Relu(b.Conv(y, noise(8, 8, 3, 3, seed=seed).astype(np.float16)))
    core = Core(b.build(y))
    assert sorted(core.operators()) == ["Cast", "Conv", "Conv", "Transpose", "Transpose"]
    np.testing.assert_allclose(core.run(x)[0], run_onnxruntime(b.build(y), x)[0], 1e-3, 1e-3)
