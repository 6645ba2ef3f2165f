"""What onnxruntime's quantisers emit, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.workers.compute.models import (
    Builder,
    Core,
    assert_close,
    check,
    integers,
    noise,
    run_onnxruntime,
    run_unoptimised,
)
from trilane.runtime.errors import InvalidDataError, InvalidModelError, NotSupportedError
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.ops.structure.views import View

MICROSOFT = {"domain": "com.microsoft"}
BYTES = [np.uint8, np.int8]
NIBBLES = [ml_dtypes.uint4, ml_dtypes.int4]


def build(b, *outputs):
    """Integers of 4 bits need a newer format than the builder's."""
    model = b.proto(*outputs)
    model.ir_version = 10
    return model.SerializeToString()


def check_native(b, y, *inputs):
    core = check(build(b, *([y] if isinstance(y, str) else y)), *inputs)
    assert_native(core)
    return core


def assert_native(core):
    """Only arithmetic on sizes may be left to numpy."""
    program = read_image(core.image)
    for step in program.steps:
        result = program.dtypes[step.outputs[0]]
        assert isinstance(step.op, Native | View) or result in (np.int64, bool)


def check_steps(b, y, *inputs):
    """A few results may lie halfway between two steps, and be rounded the other way."""
    model = build(b, y)
    core, (expected,) = Core(model), run_onnxruntime(model, *inputs)
    assert_native(core)
    assert len(np.unique(expected)) > 5, "the results are saturated"
    for (result,) in (core.run(*inputs), run_unoptimised(model, *inputs)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        errors = abs(result.astype(int) - expected)
        assert errors.max() <= 1 and errors.mean() < 0.02


def scales(*shape):
    return np.asarray((abs(noise(*shape)) + 0.5) / 50)


def weights(dtype, *shape):
    """onnxruntime saturates on larger ones, on some processors."""
    return integers(np.int8, *shape) // 2 if dtype == np.int8 else integers(dtype, *shape)


def nibbles(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def affine(dtype, scale, offset=3):
    return np.float32(scale), dtype(offset + 128 * (dtype == np.uint8))


def by_bits(b, x, depth, columns, bits=4, size=32, zeros=None, more=(), dtype=np.float32, **others):
    blocks = -(-depth // size)
    zeros = {
        None: "",
        "packed": integers(np.uint8, columns, -(-blocks * bits // 8)),
        "flat": integers(np.uint8, columns * -(-blocks * bits // 8)),
        "floats": (noise(columns, blocks) + 2 ** (bits - 1)).astype(dtype),
    }[zeros]
    packed = integers(np.uint8, columns, blocks, size * bits // 8)
    operands = x, packed, scales(columns, blocks).astype(dtype), zeros, *more
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    return b.MatMulNBits(*operands, **attributes, **others, **MICROSOFT)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "size", "depth", "zeros"),
    [
        (4, 32, 96, None),
        (4, 16, 80, "packed"),
        (4, 128, 300, "flat"),
        (4, 256, 256, "packed"),
        (4, 32, 40, "floats"),
        (8, 32, 96, "packed"),
        (8, 64, 70, None),
        (2, 32, 160, "packed"),
        (2, 16, 128, None),
        (4, 512, 512, None),
    ],
)
def test_a_product_with_weights_of_a_few_bits(bits, size, depth, zeros, level):
    if size > 256:
        pytest.importorskip("onnxruntime", "1.32")  # An earlier one refuses such blocks.
    b = Builder()
    x = b.input("x", (2, "rows", depth))
    y = by_bits(b, x, depth, 37, bits, size, zeros, ("", noise(37)), accuracy_level=level)
    core = check_native(b, y, noise(2, 9, depth))
    assert core.operators()[-1] == "BlockwiseMatMul"
    for rows in (1, 0):
        x = noise(2, rows, depth)
        assert_close(core.run(x), run_onnxruntime(build(b, y), x))


def test_weights_of_4_bits_stay_packed():
    b = Builder()
    core = check_native(b, by_bits(b, b.input("x", (1024,)), 1024, 1024), noise(1024))
    assert len(core.image) < 0.7 * 1024 * 1024


def test_rows_of_weights_may_name_their_blocks():
    b, groups = Builder(), np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    x = b.input("x", (3, 96))
    results = [by_bits(b, x, 96, 20, zeros=zeros, more=[groups]) for zeros in (None, "floats")]
    check_native(b, results, noise(3, 96))
    with pytest.raises(NotSupportedError, match="g_idx with packed zero points"):
        Core(build(b, by_bits(b, x, 96, 20, zeros="packed", more=[groups])))


def test_weights_of_4_bits_multiply_float16():
    b, x = Builder(), noise(3, 64).astype(np.float16)
    model = b.build(by_bits(b, b.input("x", x.shape, x.dtype), 64, 20, dtype=x.dtype))
    assert_close(Core(model).run(x), run_onnxruntime(model, x), 1e-3)


def test_weights_of_4_bits_may_be_inputs():
    b, inputs = Builder(), [noise(3, 64), integers(np.uint8, 5, 2, 16), scales(5, 2)]
    names = [b.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(inputs)]
    check(b.build(b.MatMulNBits(*names, K=64, N=5, block_size=32, **MICROSOFT)), *inputs)


def test_sizes_that_do_not_fit_weights_of_4_bits_are_explained():
    b = Builder()
    y = by_bits(b, b.input("x", (1, None)), 40, 8)
    with pytest.raises(InvalidDataError, match="cannot multiply"):
        Core(b.build(y)).run(noise(1, 64))
    next(each for each in b.nodes[0].attribute if each.name == "N").i = 9
    with pytest.raises(InvalidModelError, match="MatMulNBits"):
        Core(b.build(y))


@pytest.mark.parametrize("kind", [0, 1])
def test_the_codes_of_bitsandbytes(kind):
    b, attributes = Builder(), {"K": 27, "N": 15, "block_size": 16, "quant_type": kind}
    operands = b.input("x", (3, 27)), integers(np.uint8, 203), scales(26)
    check_native(b, b.MatMulBnb4(*operands, **attributes, **MICROSOFT), noise(3, 27))


@pytest.mark.parametrize("dtype", NIBBLES + BYTES)
@pytest.mark.parametrize(("zeros", "transposed"), [(True, 0), (False, 0), (True, 1)])
def test_blocks_that_are_dequantised_for_a_product_stay_packed(dtype, zeros, transposed):
    b, order = Builder(21), slice(None, None, -1 if transposed else 1)
    shape, blocks = (75, 21)[order], (3, 21)[order]
    operands = nibbles(dtype, *shape), scales(*blocks), *[nibbles(dtype, *blocks)] * zeros
    real = b.DequantizeLinear(*operands, axis=transposed, block_size=32)
    y = b.Gemm(b.input("x", (5, 75)), real, transB=transposed)
    assert "BlockwiseMatMul" in check_native(b, y, noise(5, 75)).operators()


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("dtype", [*NIBBLES, np.uint16, np.int8])
def test_quantising_saturates_to_the_type(dtype, domain):
    b, parameters = Builder(21), (scales(7) * 5, np.arange(7).astype(dtype))
    stored = b.QuantizeLinear(b.input("x", (9, 7)), *parameters, domain=domain)
    check_native(b, b.DequantizeLinear(stored, *parameters, domain=domain), noise(9, 7) * 9)


def test_4_bits_are_read_however_they_are_stored_but_never_leave_the_model():
    b, numbers = Builder(21), [-8, 7, -1, 0, 3]
    b.tensors.append(onnx.helper.make_tensor("listed", onnx.TensorProto.INT4, [5], numbers))
    zero = b.Cast("listed", to=onnx.TensorProto.INT8)
    y = b.QuantizeLinear(b.input("x", (9, 5)), scales(5), zero)
    check(build(b, y), noise(9, 5))
    with pytest.raises(NotSupportedError, match="4 bits"):
        Core(build(b, b.CastLike("x", "listed")))


@pytest.mark.parametrize(
    ("parameters", "attributes"),
    [
        ((), {}),
        ((200,), {"axis": 0}),
        ((64,), {}),
        ((200, 2), {"block_size": 32}),
        ((7, 64), {"axis": 0, "block_size": 32}),
    ],
)
@pytest.mark.parametrize("axis", [0, -1])
def test_a_table_stays_quantised(parameters, attributes, axis):
    b, ids = Builder(21), np.array([[3, -1, 50], [0, 33, -64]])
    operands = integers(np.int8, 200, 64), scales(*parameters), integers(np.int8, *parameters)
    table = b.DequantizeLinear(*operands, **attributes)
    y = b.Gather(table, b.input("ids", (2, None), ids.dtype), axis=axis)
    core = check_native(b, y, ids)
    assert axis or sum(x.nbytes for x in read_image(core.image).constants.values()) < 2 * 200 * 64


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "axes"),
    [
        (np.uint8, 4, (0, 2)),
        (np.uint8, 2, (0, -1)),
        (np.uint8, 8, (0, 2)),
        (ml_dtypes.int4, 4, (0, 2)),
        (ml_dtypes.uint4, 4, (2, 2)),
        (ml_dtypes.int4, 4, (2, 0)),
    ],
)
def test_gathering_from_blocks(dtype, bits, axes, zeros):
    b, ids, shape = Builder(21), np.int32([[3, -1, 20], [0, 99, -100]]), [21, 3, 48]
    blocks = [-(-n // 16) if axis == axes[1] % 3 else n for axis, n in enumerate(shape)]

    def stored(*sizes):
        if dtype != np.uint8:
            return nibbles(dtype, *sizes)
        return integers(dtype, *sizes[:-1], -(-sizes[-1] * bits // 8))

    operands = stored(*shape), b.input("ids", (2, None), ids.dtype), scales(*blocks)
    attributes = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, "bits": bits}
    y = b.GatherBlockQuantized(*operands, *[stored(*blocks)] * zeros, **attributes, **MICROSOFT)
    check_native(b, y, ids)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("columns", [(), (19,)])
def test_dynamically_quantised_products(dtype, columns):
    b, zero = Builder(), weights(dtype, *columns)
    x, matrix, scale = b.input("x", (2, None, 40)), weights(dtype, 40, 19), scales(*columns)
    stored, step, middle = b.DynamicQuantizeLinear(x, outputs=3)
    results = [
        b.DynamicQuantizeMatMul(x, matrix, scale, zero, noise(19), **MICROSOFT),
        b.DynamicQuantizeMatMul(x, matrix, scale, **MICROSOFT),
        b.MatMulIntegerToFloat(stored, matrix, step, scale, middle, zero, noise(19), **MICROSOFT),
    ]
    check_native(b, results, noise(2, 5, 40))


def test_a_product_of_two_quantised_tensors():
    b, shapes = Builder(), [(2, 3, 5, 40), (2, 3, 40, 7)]
    (x, x_scale, x_zero), (y, y_scale, y_zero) = (
        b.DynamicQuantizeLinear(b.input(f"x{i}", shape), outputs=3)
        for i, shape in enumerate(shapes)
    )
    y = b.MatMulIntegerToFloat(x, y, x_scale, y_scale, x_zero, y_zero, **MICROSOFT)
    check_native(b, y, *(noise(*shape) for shape in shapes))


def test_a_product_of_16_bits():
    b, x = Builder(), integers(np.int16, 3, 9) // 8
    y = b.MatMulInteger16(b.input("x", x.shape, x.dtype), integers(np.int16, 9, 4), **MICROSOFT)
    check(b.build(y), x)


@pytest.mark.parametrize(
    ("dtype", "direction", "gates", "batch"),
    [
        (np.int8, "bidirectional", (), 1),
        (np.uint8, "forward", (36,), 3),
        (np.int8, "reverse", (36,), 2),
    ],
)
def test_a_dynamically_quantised_lstm(dtype, direction, gates, batch):
    b, ways = Builder(), 1 + (direction == "bidirectional")
    parameters = scales(ways, *gates) / 4, np.full((ways, *gates), 128 * (dtype == np.uint8), dtype)
    results = b.DynamicQuantizeLSTM(
        b.input("x", (None, batch, 16)),
        *(weights(dtype, ways, rows, 36) for rows in (16, 9)),
        *(noise(ways, 72), "", b.input("state", (ways, batch, 9)), "", ""),
        *parameters * 2,
        **{"hidden_size": 9, "direction": direction, "outputs": 3, **MICROSOFT},
    )
    core = check_native(b, results, noise(6, batch, 16), noise(ways, batch, 9))
    assert "IntegerMatMul" in core.operators()


@pytest.mark.parametrize(("dtype", "columns", "causal"), [(np.int8, (), 0), (np.uint8, (48,), 1)])
def test_quantised_attention(dtype, columns, causal):
    b, lengths = Builder(), np.int32([5, 3])
    x, step, middle = b.DynamicQuantizeLinear(b.input("x", (2, None, 16)), outputs=3)
    operands = x, weights(dtype, 16, 48), noise(48), step, scales(*columns) / 4
    others = b.input("lengths", (2,), lengths.dtype), middle, weights(dtype, *columns)
    y = b.QAttention(*operands, *others, num_heads=2, unidirectional=causal, **MICROSOFT)
    check(b.build(y), noise(2, 5, 16), lengths)


@pytest.mark.parametrize("segments", [True, False])
def test_quantised_embeddings(segments):
    b, ids = Builder(), np.int32([[1, 0, 1], [1, 1, 0]])
    x = b.input("ids", (2, None), ids.dtype)
    parts = [
        (integers(np.uint8, *shape, seed=i), *affine(np.uint8, 0.01 * (i + 1), i))
        for i, shape in enumerate([(30, 16), (8, 16), (2, 16), (16,), (16,)])
    ]
    parts[2] = parts[2] if segments else ("", "", "")
    stored, steps, zeros = zip(*parts, strict=True)
    operands = x, x * segments, *stored, x, *steps, *zeros
    check(b.build(*b.QEmbedLayerNormalization(*operands, outputs=2, **MICROSOFT)), ids)


_WINDOW = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("name", "step", "attributes"),
    [
        ("Sigmoid", 0.009, {}),
        ("LeakyRelu", 0.027, {"alpha": 0.3}),
        ("Softmax", 0.0079, {"opset": 13, "axis": 1}),
        ("Softmax", 0.0009, {"opset": 11, "axis": 2}),
        ("GlobalAveragePool", 0.0071, {}),
        ("GlobalAveragePool", 0.0071, {"channels_last": 1}),
        ("AveragePool", 0.0171, _WINDOW),
        ("AveragePool", 0.0171, {**_WINDOW, "count_include_pad": 1, "channels_last": 1}),
        ("AveragePool", 0.0171, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ],
)
def test_a_function_of_bytes(name, step, attributes, dtype):
    b, x = Builder(), integers(dtype, 2, 6, 7, 9)
    low = -100 if name == "Softmax" else -2
    operands = b.input("x", x.shape, dtype), *affine(dtype, 0.02), *affine(dtype, step, low)
    check_steps(b, getattr(b, f"QLinear{name}")(*operands, **attributes, **MICROSOFT), x)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("name", ["Add", "Mul", "Where", "Concat"])
def test_a_function_of_two_tensors_of_bytes(name, dtype):
    b, inputs = Builder(), [integers(dtype, 5, 30), integers(dtype, 1, 30, seed=1)]
    first, second = (
        (b.input(f"x{i}", x.shape, dtype), *affine(dtype, 0.013 + i / 97, i * 9))
        for i, x in enumerate(inputs)
    )
    result = affine(dtype, 0.0291, -5)
    operands = {
        "Concat": (*result, *first, *second),
        "Where": (noise(5, 1) > 0, *first, *second, *result),
    }
    attributes = {"axis": 0} if name == "Concat" else {}
    given = operands.get(name, (*first, *second, *result))
    check_steps(b, getattr(b, f"QLinear{name}")(*given, **attributes, **MICROSOFT), *inputs)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("columns", "transposed"), [((), 0), ((11,), 1)])
def test_a_quantised_gemm(dtype, columns, transposed):
    b, order = Builder(), slice(None, None, -1 if transposed else 1)
    x, matrix = integers(dtype, *(9, 20)[order]), weights(np.int8, *(20, 11)[order])
    left = b.input("x", x.shape, dtype), *affine(dtype, 0.02)
    operands = *left, matrix, scales(*columns), np.zeros(columns, np.int8)
    operands += (integers(np.int16, 11).astype(np.int32),)
    attributes = {"alpha": 0.5, "transA": transposed, "transB": transposed, **MICROSOFT}
    check_native(b, b.QGemm(*operands, **attributes), x)
    check_steps(b, b.QGemm(*operands, *affine(dtype, 0.11), **attributes), x)


@pytest.mark.parametrize("last", [0, 1])
def test_a_convolution_and_a_pool_with_channels_last(last):
    b, x = Builder(), integers(np.uint8, 1, 8, 8, 8)
    filters = weights(np.int8, 5, 8, 3, 2), scales(5), np.zeros(5, np.int8)
    operands = b.input("x", x.shape, x.dtype), *affine(np.uint8, 0.02), *filters
    y = b.QLinearConv(*operands, *affine(np.uint8, 0.2), **_WINDOW, channels_last=last, **MICROSOFT)
    check_steps(b, b.NhwcMaxPool(y, **_WINDOW, **MICROSOFT), x)


@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
@pytest.mark.parametrize("zeros", [(), (35,)])
def test_a_nan_is_quantised_to_the_lowest_number(dtype, zeros):
    b, x = Builder(21), np.resize(np.float32([np.nan, np.inf, -np.inf, 1e30, 1]), (2, 35))
    y = b.QuantizeLinear(b.input("x", x.shape), scales(*zeros), np.full(zeros, 3, dtype))
    check(b.build(y), x)


@pytest.mark.parametrize("dtype", BYTES)
def test_interpolating_bytes(dtype):
    b, x = Builder(), integers(dtype, 1, 3, 9, 8)
    y = b.Resize(b.input("x", x.shape, dtype), "", np.float32([1, 1, 2, 0.5]), mode="linear")
    check_native(b, y, x)


@pytest.mark.parametrize("dtype", BYTES)
def test_a_quantised_silu_is_one_table(dtype):
    b, x = Builder(), np.arange(256).astype(dtype).reshape(8, 32)
    given, gate, result = (
        affine(dtype, 0.05),
        affine(dtype, 1 / 256, -128),
        affine(dtype, 0.03, -99),
    )
    gates = b.QLinearSigmoid(b.input("x", (None, 32), dtype), *given, *gate, **MICROSOFT)
    y = b.QLinearMul("x", *given, gates, *gate, *result, **MICROSOFT)
    check_steps(b, y, x)
    assert Core(b.build(y)).operators() == ["MapBytes"]
    for other in (x[3], x[3:4, None, :1], b.Gather("x", np.arange(8)[::-1])):  # These need more.
        check_steps(
            b, b.QLinearAdd(other, *affine(dtype, 0.011), gates, *gate, *result, **MICROSOFT), x
        )
