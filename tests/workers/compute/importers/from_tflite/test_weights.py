"""TFLite's sparse, 4-bit and blockwise weights."""

import numpy as np
import pytest

from tests.support.real_models import LiteRT
from tests.support.tflite_files import Writer, given, one_operator, pack, result, stored
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.comparing import check, refusal
from tests.workers.compute.importers.from_tflite.programs import nibbles, sparse
from tests.workers.compute.models import Core, integers, noise
from trilane.runtime.errors import InvalidModelError

TESTED = ["DENSIFY"]


@pytest.mark.parametrize(
    ("block", "index_type", "densify"),
    [
        (None, np.uint16, True),
        ((2, 4), np.uint8, True),
        ((3, 1), np.int32, True),
        (None, np.int32, False),
        ((1, 4), np.int32, False),
    ],
)
def test_sparse_weights(block, index_type, densify):
    core = check(programs.pruned(block, index_type, densify=densify), [noise(3, 16)])
    assert "Linear" in core.operators()


@pytest.mark.parametrize(("dtype", "quant"), [(np.float16, None), (np.int8, (0.1, 0))])
def test_sparse_weights_are_dequantised(dtype, quant):
    w = Writer()
    weights = w.DENSIFY(sparse((noise(4, 8) * 9).clip(0).astype(dtype), quant=quant))
    check(w.build(w.ADD(w.input(noise(8)), w.DEQUANTIZE(weights, to=[result()]))), w.inputs)


def test_sparse_indices_stay_within_their_tensor_and_its_size_within_a_budget():
    def model(shape):
        weights = sparse(np.eye(4, dtype="f"))
        weights.fields["shape"] = shape
        return pack(one_operator("DENSIFY", [weights])[0])

    assert "bad indices" in refusal(model([4, 3]), InvalidModelError)
    assert "many times the file's size" in refusal(model([4, 2**30]))


@pytest.mark.parametrize(
    ("name", "table", "shape", "axis"),
    [
        ("FULLY_CONNECTED", "FullyConnected", (5, 4), 0),
        ("CONV_2D", "Conv2D", (5, 3, 3, 4), 0),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 3, 4), 3),
    ],
)
def test_4_bit_weights_reach_the_integer_kernels(name, table, shape, axis):
    scales = np.linspace(0.02, 0.05, shape[axis])
    bias = stored((noise(shape[axis]) * 300).astype(np.int32), (scales * 0.03, 0))
    x = given(integers(np.int8, 2, 6, 7, 4), (0.03, 9))
    operands = [x, nibbles(*shape, quant=(scales, 0), axis=axis), bias]
    fields = {"strideH": 1, "strideW": 2} if len(shape) == 4 else {}
    model, inputs = one_operator(name, operands, [result(np.int8, (0.05, -3))], table, **fields)
    core, (expected,) = Core(pack(model)), LiteRT(pack(model)).run(*inputs)
    assert np.abs(core.run(*inputs)[0].astype(int) - expected).max() <= 1 < np.std(expected)
    assert {"IntegerMatMul", "IntegerConv", "DepthwiseConv"} & set(core.operators())


@pytest.mark.parametrize("scales", [0.1, [0.1, 0.2, 0.3]])
def test_a_4_bit_table_and_4_bit_weights_for_floats(scales):
    w = Writer()
    table, weights = (nibbles(3, 32, quant=(scales, 0)) for _ in range(2))
    rows = w.EMBEDDING_LOOKUP(w.input(np.int32([2, 0])), table, to=[result()])
    fields = {"options": "FullyConnected", "asymmetricQuantizeInputs": True}
    y = w.FULLY_CONNECTED(w.input(noise(2, 32)), weights, None, **fields)
    assert "BlockwiseMatMul" in check(w.build(rows, y), w.inputs).operators()


@pytest.mark.parametrize("asymmetric", [False, True])
def test_8_bit_weights_for_floats_are_multiplied_as_integers(asymmetric):
    w, x = Writer(), noise(2, 3, 40) + np.float32([[0], [5], [-2]])
    x[1, 1] = 0
    weights = stored(integers(np.int8, 7, 40).clip(-127), (np.linspace(0.01, 0.02, 7), 0))
    fields = {"asymmetricQuantizeInputs": asymmetric, "keepNumDims": True}
    y = w.FULLY_CONNECTED(w.input(x), weights, noise(7), options="FullyConnected", **fields)
    assert "IntegerMatMul" in check(w.build(y), [x]).operators()


def test_blockwise_weights():
    core = check(programs.blockwise(), [noise(3, 64)], reference=False)
    assert "BlockwiseMatMul" in core.operators()
